"""The functions behind `shardwise train`. They take the commands' options, and return what those print."""

from shardwise.calibration.results import ProbeResult, Profile
from shardwise.calibration.rows import Comparison
from shardwise.train.commands import compare, estimate
from shardwise.train.profiling import profile
from shardwise.train.running import run
from shardwise.train.searching import plan
from shardwise.training.estimate import Estimate
from shardwise.training.plan import Plan
from shardwise.training.run import Run, Step

__all__ = [
    "Comparison",
    "Estimate",
    "Plan",
    "ProbeResult",
    "Profile",
    "Run",
    "Step",
    "compare",
    "estimate",
    "plan",
    "profile",
    "run",
]
