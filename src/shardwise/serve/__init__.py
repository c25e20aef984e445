"""The functions behind `shardwise serve`. They take the commands' options, and return what those print."""

from shardwise.calibration.rows import Comparison
from shardwise.serve.cast import CastResult, simulate_cast
from shardwise.serve.commands import compare, simulate
from shardwise.serve.planning import plan
from shardwise.serving.planning.result import Plan
from shardwise.serving.simulate import Simulation

__all__ = ["CastResult", "Comparison", "Plan", "Simulation", "compare", "plan", "simulate", "simulate_cast"]
