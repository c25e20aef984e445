"""Lower bounds on a grid's step under each way to save memory, for which none of those ways is priced."""

import math
from collections.abc import Sequence

from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.offload import copy_s
from shardwise.training.cost.step import with_overheads_s
from shardwise.training.search.bounds import Hiding, Upkeep, Work, work_of
from shardwise.training.search.memory_options import Family
from shardwise.training.search.space import Pairing
from shardwise.training.search.stage_bounds import Pace, Stages, pace_for


class Config:
    """A priced parallel config, with one way to pair its passes.

    Such a config is a layout whose layers are fixed: its tp, cp, ep, etp, their switches and the micro-batch.
    """

    def __init__(self, costs: LayerCosts, pairing: Pairing, hiding: Hiding, work: Work | None = None) -> None:
        self.costs, self.hiding = costs, hiding
        self.pairing: Pairing = pairing
        self.work = work or work_of(costs, hiding)


class SavingBounds:
    """For a step in which each replica has so many `sequences`, and runs the config's costs `count` times.

    One sequence takes a `main` layer `window_s` at most. `waited` is as in `least_step_s`.
    """

    def __init__(
        self,
        cost_model: CostModel,
        config: Config,
        main: Sequence[int],
        pp: int,
        sequences: int,
        count: float,
        window_s: float,
        waited: float = 0.0,
    ) -> None:
        self.cost_model, self.config, self._main, self.pp = cost_model, config, main, pp
        self.sequences, self._count, self._window_s, self._waited = sequences, count, window_s, waited

    def pace(self, upkeep: Upkeep) -> Pace:
        """With nothing recomputed or offloaded."""
        costs, hiding, work = self.config.costs, self.config.hiding, self.config.work
        return pace_for(self.cost_model, costs, self._main, work, upkeep, hiding, self.pp, self._count)

    def least_s(self, stages: Stages, pace: Pace, family: Family, selective_s: float) -> float:
        """For those of the family that keep what the `stages` do, and take `Lean.selective_s`, or more.

        It is infinite if the stages cannot hold the layers.
        """
        fewest, most = family.redone
        if not stages.holds(most):
            return math.inf
        cost_model, sequences = self.cost_model, self.sequences
        if sent_bytes := stages.kept.sent:
            wait_s = cost_model.exposed_s(2 * copy_s(cost_model, sent_bytes), self._window_s)
            pace = pace.slowed(sequences * wait_s, 0.0)
        if selective_s:  # under DualPipeV, recompute may hide traffic
            more_s = sequences * selective_s * (1 - self.config.hiding.v_share)
            pace = pace.slowed(more_s, stages.layers / self.pp)
        costs = self.config.costs
        return least_step_s(cost_model, stages, pace, costs, fewest, most, self._count, self._waited)


def least_step_s(
    cost_model: CostModel,
    stages: Stages,
    pace: Pace,
    costs: LayerCosts,
    fewest: int,
    most: int,
    count: float,
    waited: float,
) -> float:
    """Where each stage recomputes from `fewest` to `most` layers in full.

    Unequal lengths add to the bubble so many micro-batches of the busiest stage as are `waited`.
    """
    mean_s = pace.mean_s
    if len(stages.pipeline.stages) == 1 and stages.kept.kinds:
        _, redo_s = stages.pooled(costs, 0)
        mean_s = pace.mean_with(count * redo_s) if fewest == 1 or redo_s == math.inf else mean_s
    busiest_s = stages.busiest_s(pace, fewest, most)
    wait_s = waited * max(pace.stage_s, pace.passes_share * busiest_s) if waited else 0
    return with_overheads_s(cost_model, max(mean_s, busiest_s) + wait_s)
