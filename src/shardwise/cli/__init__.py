"""The `shardwise` command: parse, call, print."""

from shardwise.cli.app import main

__all__ = ["main"]
