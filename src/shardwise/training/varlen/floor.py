"""A lower bound on a grid's step in the search, for which its own knots need not be priced."""

from collections.abc import Callable

from shardwise.models.architecture import Model
from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.step import with_overheads_s
from shardwise.training.varlen.knots import Mix, Mixes

WAITED = 0.7  # the share of a long micro-batch's delay that is exposed; other work fills the rest


class Floor:
    """`sequence_s` gives the least that a sequence of some length takes, at any micro-batch and cp."""

    def __init__(self, mixes: Mixes, sequence_s: Callable[[int], float]) -> None:
        self._mixes, self._sequence_s = mixes, sequence_s
        self._knots_s: dict[int, float] = {}

    def step_s(self, cost_model: CostModel, grid: Layout, size: int, shortest_s: float = 0) -> float:
        """The busiest stage's work and waits with such micro-batches. Each takes `shortest_s` or more.

        The wait takes off less of the mean's time than the work adds. So the sum only grows with the time at
        any knot, and floors under those times give a floor under the step.
        """
        job, pp, share = cost_model.job, grid.pp, size / grid.cp
        count = job.global_batch // (size * grid.dp)
        mix, times_s = self._mixes.at(size * grid.dp, pp, grid.length_multiple), []
        for knot in mix.knots:
            if knot not in self._knots_s:
                self._knots_s[knot] = self._sequence_s(knot)
            times_s.append(max(self._knots_s[knot], shortest_s / share))
        mean_s, first_s, leading_s = mixed_s(mix, times_s)
        whole_s = count * mean_s
        if job.variable_seq_lengths:
            whole_s += WAITED * min(min(pp - 1, count) * (first_s - mean_s), count * (leading_s - mean_s))
        return with_overheads_s(cost_model, whole_s * share * _busiest_share(job.model, pp))


def _busiest_share(model: Model, pp: int) -> float:
    """The least share of a micro-batch's time that the busiest stage has.

    Some stage has `most` layers. If the embedding or the head takes longer than those, its stage has more.
    """
    layers = len(model.layers)
    most = -(-layers // pp)
    return max(1 / pp, most / (layers + 2 * most) if len(model.layer_counts) == 1 else 0.0)


def mixed_s(mix: Mix, times_s: list[float]) -> tuple[float, float, float]:
    """From the time at each knot: that of the mean micro-batch, of the first, and of the first of a round."""
    mean_s = first_s = leading_s = 0.0
    for at, time_s in enumerate(times_s):
        mean_s += mix.of_all[at] * time_s
        first_s += mix.of_first[at] * time_s
        leading_s += mix.of_leading[at] * time_s
    return mean_s, first_s, leading_s
