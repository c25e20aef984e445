"""Reads a launch script or a flag list without running it."""

from shardwise.formats.shell import restart
from shardwise.formats.shell.launch import Launch, Unknown, read_launch
from shardwise.formats.shell.start import Start

__all__ = ["Launch", "Start", "Unknown", "read_launch", "restart"]
