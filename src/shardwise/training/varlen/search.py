"""Finding the fastest layouts for sequences of variable length.

Replaying every layout at every length would take too long. So the search prices a few lengths, called knots,
and interpolates between them. It gives a layout the memory of the longest sequence and the time of its mean
micro-batch, plus a term for the bubble that unequal micro-batches add. The finalists are then priced in full.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import islice, tee
from typing import NamedTuple

from shardwise.costs.constants import Constants
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import LAYER_COST, Scope, filled
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.step import StepTiming, step_for, with_overheads_s
from shardwise.training.pipeline.replay import steady_work_s
from shardwise.training.search.best_first import Search, shape
from shardwise.training.search.bounds import Hiding, Waits, busiest_stage_s, work_s
from shardwise.training.search.configs import HUGE, ConfigSearch
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.partitioner import StagePartitioner
from shardwise.training.search.queue import ROUNDING, Node, best_first
from shardwise.training.search.saving_bounds import Config
from shardwise.training.search.space import Space
from shardwise.training.varlen.cost import varlen_model_for
from shardwise.training.varlen.floor import WAITED, Floor, mixed_s
from shardwise.training.varlen.knots import Mix, mixes_for
from shardwise.training.varlen.mean import mean_costs

_MEAN_COST = Scope("grid", plus=LAYER_COST.names)
_WHOLE_SEQUENCES = Scope(plus=LAYER_COST.names, less=("micro_batch", "cp", "cp_mode"))
_FINALISTS = 32  # at most, beyond those that are asked for
_SLACK = 1.15  # how far the search's time may overstate the full price
_SKETCH_SLACK = 1.06  # and how far a replay may, whose times are interpolated between the knots


class _Priced(NamedTuple):
    costs: LayerCosts
    waits: Waits


class VarlenSearch(Search):
    def __init__(self, space: Space, constants: Constants) -> None:
        super().__init__(space, constants, seq_len=max(1, int(space.job.mean_len)))
        self._lengths = varlen_model_for(space.job, constants)
        self._mixes = mixes_for(space.job)
        self._floor = _WHOLE_SEQUENCES.memoize(self._floor_for)
        self._priced = _MEAN_COST.memoize(self._price)
        self._at_knots = self._lengths.costs
        self._tables = LAYER_COST.memoize(self._table)
        self._sketches_s: dict[Layout, float] = {}
        self._least_times_s: dict[Layout, float] = {}

    def restart(self, limit: MemoryLimit, below_s: float = math.inf, savers: bool = True) -> None:
        super().restart(limit, _SLACK * below_s, savers)

    def best(self, top: int, finalists: int = _FINALISTS) -> list[tuple[float, Layout]]:
        """Take finalists in the search's order, until the rest cannot be among the fastest."""
        taken: list[Node] = []
        self._finalists, found = tee(self._finalists)
        for guess_s, layout in islice(found, 2 * top + finalists):
            if len(_leaders(taken, top, guess_s / _SLACK)) == top:
                break
            taken.append(self._sketched(layout))
        return sorted(map(self._polished, _leaders(taken, top)), key=lambda each: each[0])

    def share_prices(self, other: ConfigSearch) -> None:
        super().share_prices(other)
        if isinstance(other, VarlenSearch):
            self._at_knots, self._tables, self._floor = other._at_knots, other._tables, other._floor

    def costs(self, layout: Layout) -> LayerCosts:
        return self._priced(layout).costs

    def step(self, layout: Layout) -> StepTiming:
        return self._lengths.step(layout, self.state(layout))

    def is_faster(self, layout: Layout, below_s: float) -> bool:
        return bool(_leaders([self._sketched(layout)], 1, below_s))

    def _judged(self) -> Iterator[tuple[float, Layout]]:
        yield from self.fastest()

    def _family(self, layout: Layout) -> Hashable:
        """Unequal micro-batches slow each schedule differently, so each gets a finalist of its own."""
        return shape(layout), layout.schedule

    def _sketched(self, layout: Layout) -> Node:
        """Its own lengths are priced only if its time between the knots comes to the front."""
        if layout not in self._sketches_s:
            self._sketches_s[layout] = self._lengths.sketched_s(
                layout, self.state(layout), self._mix(layout).knots
            )
        return self._sketches_s[layout] / _SKETCH_SLACK, layout, lambda own: iter([self._finalist(own)])

    def _finalist(self, layout: Layout) -> Node:
        """Its kinds of step are replayed only if its floor comes to the front."""
        if layout not in self._least_times_s:
            self._least_times_s[layout] = ROUNDING * self._lengths.least_time_s(layout, self.state(layout))
        return self._least_times_s[layout], layout, self._timed

    def _timed(self, layout: Layout) -> Iterator[Node]:
        yield self.step(layout).time_s(), layout, None

    def _polished(self, timed: tuple[float, Layout]) -> tuple[float, Layout]:
        """The mean micro-batch can misjudge a split, so the framework's own is priced in full too."""
        _, layout = timed
        partitioner = self.partitioner(layout, self.costs(layout))
        others = [layout, partitioner.polished(layout)[1]]
        for split in partitioner.splits(layout)[:1]:
            if partitioner.fits(own := layout.but(stage_layers=split)):
                others.append(own)
        return _leaders(list(map(self._finalist, others)), 1)[0]

    def _price(self, layout: Layout) -> _Priced:
        """With one chunk a stage, the longest micro-batch fills and drains the pipeline.

        With many, each round of micro-batches moves at the pace of its longest.
        """
        job, mix = self.space.job, self._mix(layout)
        table, waits = self._tables(layout, mix.knots), Waits()
        if layout.pp > 1 and job.variable_seq_lengths:
            mean_s, first_s, leading_s = mixed_s(mix, [each.whole.work_s for each in table])
            plain = (layout.pp - 1) * (first_s / mean_s - 1)
            waits = Waits(WAITED * plain, WAITED * job.micro_batches(layout) * (leading_s / mean_s - 1))
        return _Priced(mean_costs(table, mix.of_all, table[-1]), waits)

    def _table(self, layout: Layout, knots: Sequence[int]) -> list[LayerCosts]:
        return [self._at_knots(layout, knot) for knot in knots]

    def _sizes(self, layout: Layout) -> LayerCosts:
        return self._at_knots(layout, self._mixes.knots(layout.length_multiple)[-1])

    def _mix(self, layout: Layout) -> Mix:
        return self._mixes.at(layout.micro_batch * layout.dp, layout.pp, layout.length_multiple)

    def _shortest(self, layout: Layout) -> LayerCosts:
        return self._at_knots(layout, self._mixes.knots(layout.length_multiple)[0])

    def _unequal_s(self, grid: Layout, sizes: Sequence[int], hiding: Hiding) -> list[float]:
        floor = self._floor(grid, hiding.v_share, hiding.paired_share)
        return [floor.step_s(self.cost_model, grid, size) for size in sizes]

    def _grid(self, config: Config, grid: Layout) -> Node:
        """Each grid has its own mix of lengths. Until its turn comes, only the shortest knot is priced.

        No kernel or collective takes less time for more tokens, so no other knot is quicker. That rules out
        most grids whose micro-batches are so short that the host sets their pace.
        """
        floor = self._floor(grid, config.hiding.v_share, config.hiding.paired_share)
        least_s = floor.step_s(self.cost_model, grid, grid.micro_batch, config.work.whole_s)
        return least_s, grid, partial(self._mixed, config)

    def _mixed(self, config: Config, grid: Layout) -> Iterator[Node]:
        costs = self.costs(grid)
        config = Config(costs, config.pairing, config.hiding)
        wait_s = self._waits(grid).least * busiest_stage_s(costs, config.work, grid.pp)
        count = self.space.job.micro_batches(grid)
        passes_s = self._passes_s(config, grid, count, count % grid.pp == 0)
        least_s = with_overheads_s(self.cost_model, passes_s + wait_s)
        yield least_s, grid, partial(self._attempts, config)

    def _floor_for(self, layout: Layout, v_share: float, paired_share: float) -> Floor:
        """A sequence takes least in a huge micro-batch without cp."""
        huge, hiding = filled(layout).but(micro_batch=HUGE), Hiding(v_share, paired_share)
        return Floor(self._mixes, lambda knot: work_s(self._at_knots(huge, knot).whole, hiding) / HUGE)

    def _waits(self, layout: Layout) -> Waits:
        return self._priced(layout).waits

    def _bound_s(self, step: StepTiming) -> float:
        wait_s = self._waits(step.layout).at(step.layout.vpp) * max(steady_work_s(step.layout, step.timings))
        return (
            step.least_time_s()
            + with_overheads_s(self.cost_model, wait_s)
            - with_overheads_s(self.cost_model, 0)
        )

    def _timing(self, partitioner: StagePartitioner, layout: Layout) -> Node:
        """The finalists are replayed with their real lengths, so none is replayed here."""
        return (
            self._bound_s(step_for(self.cost_model, layout, partitioner.costs, partitioner.state)),
            layout,
            None,
        )


def _leaders(finalists: Sequence[Node], top: int, below_s: float = math.inf) -> list[tuple[float, Layout]]:
    """The fastest of each shape, by their full prices."""
    return list(islice(best_first(finalists, shape, below_s), top))
