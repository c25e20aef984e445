"""Finding the fastest layouts that fit: the last steps, after `configs`, `micro_batches` and `attempts`.

Shardings and graph modes would multiply the layouts many times over, so each is chosen late. Until then a
node stands for all of them, with the time of the fastest and the memory of the leanest.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import islice, tee

from shardwise.costs.constants import Constants
from shardwise.training.config import rules
from shardwise.training.config.features import with_features
from shardwise.training.config.layout import Layout
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.memory import GIB
from shardwise.training.cost.step import StepTiming, step_for, with_overheads_s
from shardwise.training.search import bounds, split_bounds
from shardwise.training.search.attempts import Attempt, AttemptSearch
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.partitioner import StagePartitioner
from shardwise.training.search.queue import ROUNDING, Node, best_first
from shardwise.training.search.savings import Saving
from shardwise.training.search.shardings import Group
from shardwise.training.search.space import Space, pairing_of

FINALISTS = 5


def shape(layout: Layout) -> Hashable:
    """The parallel sizes and the micro-batch. A search reports only the best layout of each such shape."""
    return layout.tp, layout.pp, layout.cp, layout.ep, layout.etp, layout.micro_batch


class Search(AttemptSearch):
    def __init__(self, space: Space, constants: Constants, seq_len: int = 0) -> None:
        """Layers are priced at `seq_len`, if that is given. Until a `restart`, a layout need only fit."""
        super().__init__(space, constants, seq_len)
        self._plain_s: dict[MemoryLimit, float] = {}  # the least time without savers, where that is known
        self.restart(MemoryLimit(space.job.cluster.device.capacity_gib * GIB))

    def restart(self, limit: MemoryLimit, below_s: float = math.inf, savers: bool = True) -> None:
        """Begin again, for layouts within this limit that take less than `below_s`. Prices are kept.

        Without `savers`, it leaves out those of `Space.savers`.
        """
        plain = not savers or below_s > self._plain_s.get(limit, 0)
        self._start(limit, below_s, savers, plain)
        self._finalists = self._judged()

    def best(self, top: int, finalists: int = FINALISTS) -> list[tuple[float, Layout]]:
        """The `top` fastest layouts, after a local search over the split of at least so many `finalists`."""
        self._finalists, found = tee(self._finalists)  # a later call goes on from where this one ends
        return sorted(islice(found, max(top, finalists)), key=lambda each: each[0])[:top]

    def fastest(self) -> Iterator[tuple[float, Layout]]:
        """The best layout of each shape with its step time, fastest first."""
        return best_first(self.roots(), self._family, self.below_s)

    def step(self, layout: Layout) -> StepTiming:
        """A whole layout's step, as `estimate` prices it."""
        return step_for(self.cost_model, layout, self.costs(layout), self.state(layout))

    def is_faster(self, layout: Layout, below_s: float) -> bool:
        """Whether a whole layout's `step` takes less than that."""
        step = self.step(layout)
        return step.least_time_s() * ROUNDING < below_s and step.time_s() < below_s

    def _judged(self) -> Iterator[tuple[float, Layout]]:
        """What `best` chooses from, in the order that the search finds it."""
        for time_s, layout in self.fastest():
            if self._left_out:
                self._plain_s.setdefault(self.limit, time_s)
            yield self.partitioner(layout, self.costs(layout)).polished(layout)

    def _family(self, layout: Layout) -> Hashable:
        """The key by which `fastest` groups layouts. It yields only the best of each group."""
        return shape(layout)

    def _splits(
        self, attempt: Attempt, partitioner: StagePartitioner, rest_s: float, unsplit: Layout
    ) -> Iterator[Node]:
        costs, group = partitioner.costs, attempt.group
        further = partial(self._states, partitioner, group, attempt.saving)
        for split in partitioner.splits(unsplit):
            layout = unsplit.but(stage_layers=split)
            passes_s = split_bounds.pipeline_s(
                self.cost_model, partitioner.least_recompute(layout), costs, attempt.config.hiding
            )
            yield with_overheads_s(self.cost_model, passes_s + rest_s), layout, further

    def _states(
        self, leanest: StagePartitioner, group: Group, saving: Saving, split: Layout
    ) -> Iterator[Node]:
        """In a pipeline, no sharding fits where the leanest does not, or needs less recompute."""
        job, fitted = self.space.job, [leanest.least_recompute(split)]
        unfitted = job.framework.takes_features or split.pp == 1
        if not (unfitted or (fitted := self._fitted_lean(leanest, saving, split))):
            return
        layouts, state = [split.but(**member.option) for member in group.members], leanest.state
        if not split.dp_overlap:
            layouts = [each for each in layouts if not any(rules.state_violations(job, each))]
        further = partial(self._sharded, leanest, saving, layouts, fitted)
        if unfitted:
            yield from further(split)
        elif layouts:
            state = state if split.dp_overlap else bounds.leanest_state(list(map(self.state, layouts)))
            steps = (step_for(self.cost_model, each, leanest.costs, state) for each in fitted)
            yield min(map(self._bound_s, steps)), split, further

    def _fitted_lean(self, leanest: StagePartitioner, saving: Saving, split: Layout) -> list[Layout]:
        """The ways to finish a layout if its graphs took no memory."""
        if saving.graphs[-1] == split.cuda_graphs:
            return leanest.fitted(split)
        lean = split.but(cuda_graphs=saving.graphs[-1])
        return [each.but(cuda_graphs=split.cuda_graphs) for each in leanest.fitted(lean)]

    def _sharded(
        self,
        leanest: StagePartitioner,
        saving: Saving,
        layouts: Sequence[Layout],
        fitted: Sequence[Layout],
        _: Layout,
    ) -> Iterator[Node]:
        """Each sharding, bounded by its step as the leanest finishes the layout."""
        for layout in layouts:
            self.considered += 1
            state = self.state(layout)
            finished = (
                layout.but(stage_layers=each.stage_layers, recompute_layers=each.recompute_layers)
                for each in fitted
            )
            least_s = min(
                self._bound_s(step_for(self.cost_model, each, leanest.costs, state)) for each in finished
            )
            yield least_s, layout, partial(self._features, leanest, saving)

    def _features(self, leanest: StagePartitioner, saving: Saving, split: Layout) -> Iterator[Node]:
        """Features, slower graphs and other dispatchers, unless it fits with the least recompute."""
        partitioner = self._like(leanest, split, leanest.costs)
        plain = partitioner.fitted(split)
        yield from (self._timing(partitioner, layout) for layout in plain)
        if partitioner.least_recompute(split) in plain:
            return
        job, pins, others = self.space.job, self.space.pins, list(self.space.alternatives(split, saving))
        if job.framework.takes_features:
            others += [each for own in (split, *others) for each in with_features(job, own, pins)]
        elif others and self._fitted_lean(leanest.but(state=partitioner.state), saving, split) == plain:
            return
        for layout in others:
            self.considered += 1
            own = self._like(leanest, layout, self.costs(layout))
            least_s = split_bounds.pipeline_s(
                self.cost_model,
                own.least_recompute(layout),
                own.costs,
                self._hiding(layout, pairing_of(layout)),
            )
            yield with_overheads_s(self.cost_model, least_s), layout, partial(self._fit, own)

    def _like(self, leanest: StagePartitioner, layout: Layout, costs: LayerCosts) -> StagePartitioner:
        """A layout's own partitioner. It must recompute at least as much as the leanest."""
        return self.partitioner(layout, costs, None, leanest.least_recomputed)

    def _fit(self, partitioner: StagePartitioner, split: Layout) -> Iterator[Node]:
        return (self._timing(partitioner, layout) for layout in partitioner.fitted(split))

    def _bound_s(self, step: StepTiming) -> float:
        return step.least_time_s()

    def _timing(self, partitioner: StagePartitioner, layout: Layout) -> Node:
        step = step_for(self.cost_model, layout, partitioner.costs, partitioner.state)
        return step.least_time_s(), layout, partial(self._replay, partitioner)

    def _replay(self, partitioner: StagePartitioner, layout: Layout) -> Iterator[Node]:
        yield step_for(self.cost_model, layout, partitioner.costs, partitioner.state).time_s(), layout, None
