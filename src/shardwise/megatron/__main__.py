"""Runs a Megatron script as Python would, after the adaptor."""

import importlib
import runpy
import sys
from pathlib import Path

from shardwise.errors import InputError

_USAGE = "usage: torchrun [OPTIONS] -m shardwise.megatron SCRIPT [--variable-seq-lengths] [SCRIPT'S FLAGS]"


def _run(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        raise InputError(f"the script comes first; {_USAGE}")
    script = Path(words[0])
    if not script.is_file():
        raise InputError(f"{script}: no such file")
    sys.argv = words
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)  # a Megatron-LM checkout is imported from there
    importlib.import_module("shardwise.megatron.adaptor")
    runpy.run_path(words[0], run_name="__main__")


def _main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    try:
        _run(sys.argv[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    _main()
