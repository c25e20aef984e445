"""Megatron's and MindSpeed's command-line flags, in and out."""

from shardwise.formats.megatron.args import Args, megatron_args
from shardwise.formats.megatron.script import Script, read_script, script_from_flags

__all__ = ["Args", "Script", "megatron_args", "read_script", "script_from_flags"]
