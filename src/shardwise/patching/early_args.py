"""Reading a command line before the program's own parser exists."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any, NoReturn

from shardwise.errors import InputError


class EarlyParser(ArgumentParser):
    """Leaves `--help` and abbreviations to the program, and raises where argparse would exit."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def untyped(words: Sequence[str]) -> dict[str, Any]:
    """Flags of unknown type, each as True, a string or a list of strings."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = found[name.replace("-", "_")] = [value] if equals else []
        else:
            values.append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in found.items()}
