"""The training command of a flag list."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import InputError
from shardwise.files import read_text


@dataclass(frozen=True)
class Unknown:
    """A value that only running the script would give."""

    text: str


@dataclass(frozen=True)
class Launch:
    flags: tuple[tuple[str, tuple[str | Unknown, ...]], ...]
    nodes: int | Unknown | None
    devices_per_node: int | Unknown | None
    notes: tuple[str, ...]


def read_launch(path: Path) -> Launch:
    flags: list[tuple[str, list[str]]] = []
    for word in shlex.split(read_text(path).replace("\\\n", ""), comments=True):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags.append((name, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
    if not flags:
        raise InputError(f"{path}: found no training command.")
    return Launch(tuple((name, tuple(values)) for name, values in flags), None, None, ())
