"""Choosing between the compiled modules and the Python source that they were made from.

`hatch_build.py` keeps the compiled ones in a folder of their own, where only this finder looks. It gives all
of them or none, and none once their source has changed, so an edit is never hidden by an older build.
"""

import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

SWITCH = "SHARDWISE_COMPILED"  # 0 asks for pure Python; with 1, an install fails unless it compiles
PACKAGE = Path(__file__).parent
NATIVE = PACKAGE / "_native"
RECORD = NATIVE / f"record{EXTENSION_SUFFIXES[0]}.json"  # another version of Python does not find it


def file_of(module: str) -> str:
    return module + EXTENSION_SUFFIXES[0]


def checksum(sources: Iterable[str]) -> int:
    total = 0
    for name in sources:
        with suppress(FileNotFoundError), open(f"{PACKAGE}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            total = zlib.crc32(file.read() + b"\0", total)
    return total


@cache
def _record() -> dict[str, Any]:
    return json.loads(RECORD.read_bytes()) if RECORD.exists() else {}


@cache
def in_use() -> str:
    """As `--version` says it."""
    if not _record():
        return "pure Python"
    if os.environ.get(SWITCH) == "0":
        return f"pure Python, since {SWITCH} is 0"
    if checksum(_record()["sources"]) != _record()["checksum"]:
        return "pure Python, since the source has changed"
    return "compiled"


class CompiledFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _record().get("modules", ()) and in_use() == "compiled":
            return spec_from_file_location(name, NATIVE / file_of(name))
        return None
