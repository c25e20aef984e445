"""A file that the user gave, with the views of it that formats need in order to recognise it."""

import os
import re
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.files import MAX_YAML_BYTES, keyed, parse_yaml, read_json, read_yaml
from shardwise.formats.measurements.large_files import read_head
from shardwise.frozen import frozen

YAML_SUFFIXES = (".yaml", ".yml")


@frozen(slots=False)
class InputFile:
    """Each view is read on first use and then shared by all formats.

    A pipe can be read only once, so its `head` and `document` are empty. So are those of a file that cannot
    be read: reporting that is left to the reader.
    """

    path: Path

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_regular(self) -> bool:
        """False for a pipe, a folder, or a path that cannot be reached."""
        return os.path.isfile(self.path)  # noqa: PTH113  (Path.is_file raises for too long a name)

    @cached_property
    def head(self) -> str:
        """The first 32 MiB, decompressed, with bytes that are not UTF-8 replaced."""
        try:
            return read_head(self.path) if self.is_regular else ""
        except InputError:
            return ""

    @cached_property
    def text(self) -> str:
        """The whole text, decompressed, even of a pipe; empty for Parquet. Raises `InputError`."""
        from shardwise.formats.table import is_parquet, table_text

        return "" if is_parquet(self.path) else table_text(self.path)

    @cached_property
    def document(self) -> Mapping[str, Any]:
        """The mapping in a YAML or JSON file. Empty for any other file, and if the syntax is broken."""
        try:
            if self.is_regular and self.suffix in YAML_SUFFIXES:
                return read_yaml(self.path)
            return read_json(self.path) if re.match(r"\s*\{", self.head) else {}
        except InputError:
            return {}

    @cached_property
    def keys(self) -> frozenset[str]:
        """The top-level keys of `document`, in lower case and with underscores for dashes."""
        return frozenset(keyed(self.document))


@frozen(slots=False)
class TextInput(InputFile):
    """What has been read from a pipe, or was given in place of a file. `path` only names it."""

    content: str = field(default="", repr=False)

    @property
    def is_regular(self) -> bool:
        return False

    @cached_property
    def head(self) -> str:
        return self.content

    @cached_property
    def document(self) -> Mapping[str, Any]:
        """Empty unless it is a file of Shardwise's own. Raises `InputError` if that is broken."""
        return (
            parse_yaml(self.path, self.content) if "format_version" in self.content[:MAX_YAML_BYTES] else {}
        )
