"""The functions behind `shardwise train`. They take the commands' options, and return what those print."""

from shardwise.calibration.rows import Comparison
from shardwise.train.commands import compare, estimate, plan
from shardwise.training.estimate import Estimate
from shardwise.training.plan import Plan

__all__ = ["Comparison", "Estimate", "Plan", "compare", "estimate", "plan"]
