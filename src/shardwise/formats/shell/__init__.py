"""Reads a launch script or a flag list without running it."""

from shardwise.formats.shell.launch import Launch, Unknown, read_launch

__all__ = ["Launch", "Unknown", "read_launch"]
