"""Features that change another library's behaviour, through patches that can be undone."""

from shardwise.patching.feature import Feature
from shardwise.patching.feature_manager import FeatureManager
from shardwise.patching.patch_manager import PatchManager
from shardwise.patching.targets import PatchError

__all__ = ["Feature", "FeatureManager", "PatchError", "PatchManager"]
