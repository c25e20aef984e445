"""Lower bounds on a step under each schedule and vpp, once a saving is priced but no split is made."""

import math

from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.state_traffic import hiding_rounds
from shardwise.training.cost.step import with_overheads_s
from shardwise.training.search import bounds
from shardwise.training.search.bounds import Waits
from shardwise.training.search.partitioner import StagePartitioner
from shardwise.training.search.saving_bounds import Config
from shardwise.training.search.stage_bounds import Pace, Stages


class ScheduleBounds:
    """For a layout that is `saved`, but has no schedule yet. The `config` has the saving's costs and work.

    In each method, `sends_s` is what every stage loses to sending, for one micro-batch.
    """

    def __init__(
        self, partitioner: StagePartitioner, config: Config, pace: Pace, waits: Waits, saved: Layout
    ) -> None:
        cost_model, state = partitioner.cost_model, partitioner.state
        costs, pairing, work = config.costs, config.pairing, config.work
        self.partitioner, self.config, self.waits, self._pace = partitioner, config, waits, pace
        self._cost_model: CostModel = cost_model
        self._pp: int = saved.pp
        self.count: int = cost_model.job.micro_batches(saved)
        self._is_pinned = bool(partitioner.pinned_split)
        self._busiest_s = bounds.busiest_stage_s(costs, work, self._pp)
        self._update_s = bounds.update_s(cost_model, saved, costs, state)
        # Where the number of recomputed layers is open, each chunk that has a layer recomputes one at least.
        is_open = partitioner.may_recompute_some(saved)
        self._redo_s = min([kind.full_s for kind in costs.kinds]) if is_open else 0.0
        self._end_s = self._layer_s = self._traffic_s = 0.0
        if pairing != "dualpipev" and not self._is_pinned:
            self._end_s = max(work.last_s, costs.first.work_s)
            self._layer_s = work.lightest_s + self._redo_s
        if pairing == "none" and self._pp > 1:  # another may turn dp_overlap off, and so change the buckets
            self._traffic_s = bounds.state_traffic_s(costs, state) / self._pp

    def first_s(self, vpp: int, sends_s: float) -> float:
        """A quick bound, which knows nothing of memory."""
        mean_s, passes_s = self._mean_s(vpp, sends_s, 0.0, 0.0)
        # Every chunk of the two end stages has a layer, but for the first of all and the last.
        stage_s = max(self._busiest_s, self._end_s + (vpp - 1) * self._layer_s) + sends_s
        least_s = max(mean_s, self.count * stage_s + self._update_s)
        return with_overheads_s(self._cost_model, least_s + self.waits.at(vpp) * max(passes_s, stage_s))

    def least_s(
        self, layout: Layout, sends_s: float, stages: Stages, redone: tuple[int, int], redo_s: float
    ) -> float:
        """The `stages` are the schedule's. Together they recompute for `redo_s` or more a micro-batch."""
        costs, pairing, work = self.config.costs, self.config.pairing, self.config.work
        vpp, count, pace = layout.vpp, self.count, self._pace
        ramps = not (self._is_pinned or layout.splits_backward)
        filling_s = bounds.filling_s(costs, False, self.config.hiding.paired_share) if ramps else 0.0
        mean_s, passes_s = self._mean_s(vpp, sends_s, redo_s, bounds.ramp_s(filling_s, self._pp))
        busiest_s, filled_s = stages.busiest_s(pace, redone[0], redone[1]), count * self._busiest_s
        passes_s = max(passes_s, max(self._busiest_s, pace.passes_share * busiest_s) + sends_s)
        if ramps and pairing == "none":  # one of a stage's chunks may be an empty end
            each_s = max(1, vpp - 1) * self._redo_s
            filled_s = max(filled_s, bounds.filled_s(costs, work, self._pp, count, vpp > 1) + count * each_s)
        least_s = max(mean_s, max(busiest_s, filled_s + self._update_s) + count * sends_s)
        wait_s = self.waits.at(vpp) * passes_s if passes_s < math.inf else 0.0
        return with_overheads_s(self._cost_model, least_s + wait_s)

    def rest_s(self, sends_s: float) -> float:
        """The least that a step takes beside its passes."""
        return self.count * sends_s + self._update_s

    def _mean_s(self, vpp: int, sends_s: float, redo_s: float, ramp_s: float) -> tuple[float, float]:
        """The mean stage's step, and its passes of one micro-batch.

        The pace takes all the traffic of state to be hidden, but only the last round of passes can hide it.
        What is left may travel while the pipeline drains, so it is not added to the `ramp_s`.
        """
        pace, pp, count, more_s = self._pace, self._pp, self.count, sends_s
        if self._redo_s:
            chunks = 0 if self._is_pinned else pp * vpp - 2
            more_s += max(redo_s, chunks * self._redo_s) * (1 - self.config.hiding.v_share) / pp
        passes_s, rounds = pace.stage_s + more_s, hiding_rounds(pp, vpp, count)
        unhidden_s = self._cost_model.hideable * max(0.0, self._traffic_s - rounds * passes_s)
        return pace.mean_with(count * more_s) + max(unhidden_s, ramp_s), passes_s
