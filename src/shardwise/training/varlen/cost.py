"""The mean step of a job whose sequences differ in length."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

from shardwise.costs.constants import Constants
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import LAYER_COST
from shardwise.training.cost.cost_model import CostModel, cost_model_for
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.state import ModelState
from shardwise.training.cost.state_traffic import StateTimes
from shardwise.training.cost.step import StepTiming, step_for
from shardwise.training.pipeline.replay import Timings
from shardwise.training.varlen.batching import Batches, Floats, batches_of
from shardwise.training.varlen.knots import interpolation
from shardwise.training.varlen.mean import mean_costs
from shardwise.training.varlen.replay import Times, least_finishes_s, mean_finishes_s, times_of
from shardwise.training.vision.cost import layer_model_for

_STEPS_KEPT = 256


class _Mean(NamedTuple):
    """The step of the slowest replica's mean micro-batch."""

    step: StepTiming  # with the costs of the longest
    kinds: Batches
    costs: list[LayerCosts]  # at each length
    times: Times | None = None  # where its finish times are left to a replay


class VarlenModel:
    """Prices a job's layers at any sequence length, and caches each result for other layouts."""

    def __init__(self, cost_model: CostModel) -> None:
        self.cost_model = cost_model
        self.costs = LAYER_COST.memoize(layer_model_for(cost_model).costs)
        self._means = lru_cache(_STEPS_KEPT)(self._mean)
        self.step = lru_cache(_STEPS_KEPT)(self._step)

    def worst_costs(self, layout: Layout) -> LayerCosts:
        """The layer costs in a step that draws only the longest sequences."""
        job = self.cost_model.job
        return self.costs(layout, job.padded(job.lengths[-1][0], layout.length_multiple))

    def mix(self, layout: Layout) -> list[tuple[float, LayerCosts]]:
        """The slowest replica's micro-batches: each length's share of them, and its costs."""
        kinds = batches_of(self.cost_model.job, layout)
        shares = kinds.shares.tolist()
        return [(share, self.costs(layout, each)) for share, each in zip(shares, kinds.lengths, strict=True)]

    def least_time_s(self, layout: Layout, state: ModelState) -> float:
        """A lower bound on the time of `step`. No step gets shorter when one of its stages finishes later."""
        return _least_time_s(self._means(layout, state))

    def sketched_s(self, layout: Layout, state: ModelState, knots: Sequence[int]) -> float:
        """Nearly `least_time_s`, for which only the `knots` are priced. It is 0 if they are no fewer."""
        kinds = batches_of(self.cost_model.job, layout)
        if (shortest := kinds.lengths[-1]) < knots[0]:
            knots = (shortest, *knots)
        if len(kinds.lengths) <= len(knots):
            return 0
        weights = interpolation(tuple(kinds.lengths), tuple(knots))
        return _least_time_s(self._mean_of(layout, state, kinds, knots, weights), sketched=True)

    def _step(self, layout: Layout, state: ModelState) -> StepTiming:
        """The mean step, from the slowest replica's mean micro-batch and each stage's mean finish time."""
        step, kinds, costs, times = self._means(layout, state)
        step = step._replace(costs=mean_costs(costs, kinds.shares.tolist(), costs[0]))
        return step._replace(known_finishes_s=mean_finishes_s(layout, kinds, times)) if times else step

    def _mean(self, layout: Layout, state: ModelState) -> _Mean:
        kinds = batches_of(self.cost_model.job, layout)
        return self._mean_of(layout, state, kinds, kinds.lengths, None)

    def _mean_of(
        self, layout: Layout, state: ModelState, kinds: Batches, priced: Sequence[int], weights: Floats | None
    ) -> _Mean:
        """From the lengths that are `priced`: the kinds' own, or others on which those have `weights`."""
        costs = [self.costs(layout, each) for each in priced]
        steps = [step_for(self.cost_model, layout, each, state) for each in costs]
        if len(steps) == 1:
            return _Mean(steps[0], kinds, costs)

        times, shares = times_of(steps), kinds.shares if weights is None else kinds.shares @ weights
        work_s = (shares @ times.work_s).reshape(-1, len(layout.stage_layers)).tolist()
        states = shares @ [_state_row(step) for step in steps]
        step = StepTiming(
            self.cost_model,
            layout,
            costs[0],
            Timings(work_s, float(shares @ times.send_s)),
            list(starmap(StateTimes, states.reshape(layout.pp, -1).tolist())),
        )
        if self.cost_model.job.variable_seq_lengths and layout.pp > 1:
            return _Mean(
                step, kinds, costs, times if weights is None else Times(*(weights @ each for each in times))
            )
        finishes_s = shares @ [each.finishes_s() for each in steps]
        return _Mean(step._replace(known_finishes_s=finishes_s.tolist()), kinds, costs)


def _least_time_s(mean: _Mean, sketched: bool = False) -> float:
    step, kinds, _, times = mean
    if times:
        step = step._replace(known_finishes_s=least_finishes_s(step.layout, kinds, times, sketched))
    return step.time_s()


@lru_cache(maxsize=2)
def varlen_model_for(job: Job, constants: Constants) -> VarlenModel:
    """A job's searches and estimates share its prices."""
    return VarlenModel(cost_model_for(job, constants))


def _state_row(step: StepTiming) -> list[float]:
    row: list[float] = []
    for each in step.states:
        row += each.reduce_s, each.update_s, each.gather_s, each.offload_s
    return row
