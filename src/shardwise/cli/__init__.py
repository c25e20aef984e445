"""The `shardwise` command: parse, call, print.

A command imports what it calls in its own body, so that `--help` and completion load no engine.
"""

from shardwise.cli.app import main

__all__ = ["main"]
