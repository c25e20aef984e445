"""Importing this module patches Megatron for the features that the command line asks for.

The features' flags are taken out of `sys.argv`, so that a script's own parser does not refuse them.
"""

import sys
from collections.abc import Mapping
from typing import Any

from shardwise.megatron.lifecycle import Lifecycle
from shardwise.megatron.variable_lengths import VariableSeqLengths
from shardwise.patching.plugins import installed_features

__all__ = ["repatch"]

_lifecycle = Lifecycle([VariableSeqLengths(), *installed_features("shardwise.megatron.features")])
sys.argv[1:] = _lifecycle.start(sys.argv[1:])


def repatch(overrides: Mapping[str, Any]) -> None:
    """Changes arguments, such as `variable_seq_lengths`, for the patches and for configs made from now on."""
    _lifecycle.repatch(overrides)
