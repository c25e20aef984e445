"""Lower bounds on one grid's step at ever larger micro-batches, from the prices of a huge one.

None is quicker for each sequence than a huge one, and a larger keeps more and so must recompute more. So the
bound for each way to save memory only grows with the micro-batch. It is worked out anew only where it may be
the least.
"""

import math
from collections.abc import Sequence

from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.step import with_overheads_s
from shardwise.training.search.bounds import Upkeep
from shardwise.training.search.memory_bounds import Budget
from shardwise.training.search.memory_options import Family
from shardwise.training.search.saving_bounds import SavingBounds
from shardwise.training.search.stage_bounds import Pace, Stages, pipeline_for


class _Way:
    """A group of shardings with a family of savings."""

    def __init__(
        self, budget: Budget, pace: Pace, family: Family, traffic_s: float, once_s: float, known_s: float
    ) -> None:
        self.budget, self.pace, self.family = budget, pace, family
        # What the mean stage's state takes for each micro-batch, and once a step.
        self.traffic_s, self.once_s = traffic_s, once_s
        self.known_s = known_s  # a bound that holds from the last micro-batch on
        self.outgrown = 0  # how many of the family's quickest savings keep too much


class Ladder:
    """`vpp` and `level` are as in `pipeline_for`.

    The mean stage takes `smallest_s` or more for a micro-batch of any size.
    """

    def __init__(
        self, savings: SavingBounds, vpp: range, level: bool, layers: int, smallest_s: float
    ) -> None:
        self._savings, self._vpp, self._level = savings, vpp, level
        self._layers, self._smallest_s = layers, smallest_s
        self._ways: list[_Way] = []

    def add(self, budget: Budget, upkeep: Upkeep, costs: LayerCosts, families: Sequence[Family]) -> None:
        """A group of shardings, with the savings that may go with it."""
        savings, whole, shared = self._savings, costs.whole, costs.shared_parameters
        pace, pp = savings.pace(upkeep), savings.pp
        traffic_s, once_s = upkeep.traffic_s(whole, shared) / pp, upkeep.once_s(whole, shared) / pp
        mean_s = with_overheads_s(savings.cost_model, pace.mean_s)
        self._ways += [_Way(budget, pace, family, traffic_s, once_s, mean_s) for family in families]

    def climb(self, size: int, floor_s: float) -> float:
        """The bound for that micro-batch and all larger, if it is above `floor_s`. No smaller may follow."""
        savings, least_s = self._savings, math.inf
        pp, pairing = savings.pp, savings.config.pairing
        held = min(savings.sequences // size, 2 * pp)
        pipeline = pipeline_for(pp, self._vpp, pairing == "dualpipev", held, self._level)
        for way in self._ways:
            if way.known_s < least_s:
                stages = Stages(
                    pipeline, self._layers, way.budget, way.family.floor, size, pairing == "ep_overlap"
                )
                way.known_s = self._way_s(way, stages)
                if (least_s := min(least_s, way.known_s)) <= floor_s:
                    return floor_s
        return least_s

    def _way_s(self, way: _Way, stages: Stages) -> float:
        """With the room of the family's leanest saving, and the time of the quickest that may fit."""
        family = way.family
        leans, redone = family.quickest_first, family.redone[1]
        if stages.holds(redone):
            while way.outgrown < len(leans):
                lean = leans[way.outgrown]
                if stages.keeping(lean.kept).holds(redone):
                    return self._savings.least_s(stages, way.pace, family, lean.selective_s)
                way.outgrown += 1
        return math.inf

    def own_s(self, size: int) -> float:
        """The bound for the micro-batch of the last `climb` alone, with the costs that each one has."""
        savings, least_s = self._savings, math.inf
        count = savings.sequences // size
        for way in self._ways:
            fixed_s = count * max(way.traffic_s, self._smallest_s) + way.once_s
            least_s = min(least_s, max(way.known_s, with_overheads_s(savings.cost_model, fixed_s)))
        return least_s
