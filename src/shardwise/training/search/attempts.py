"""The middle steps of the search, where time meets memory: what to recompute and offload, and the schedule.

Most ways to save memory do not fit, or lose too much time. So each is first bounded unpriced.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from shardwise.costs.constants import Constants
from shardwise.training.config.features import with_features
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import Scope
from shardwise.training.cost.allocator import allocator_for
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.state import ModelState
from shardwise.training.search import bounds, memory_bounds, stage_bounds
from shardwise.training.search.bounds import Waits
from shardwise.training.search.checker import Option
from shardwise.training.search.memory_bounds import Activations
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.micro_batches import MicroBatchSearch
from shardwise.training.search.partitioner import StagePartitioner
from shardwise.training.search.queue import Node
from shardwise.training.search.saving_bounds import Config, SavingBounds, least_step_s
from shardwise.training.search.savings import Saving
from shardwise.training.search.schedule_bounds import ScheduleBounds
from shardwise.training.search.shardings import Group
from shardwise.training.search.space import Space
from shardwise.training.search.stage_bounds import ALL, Pace, Stages

# These affect only layer costs, so layouts that differ only in them can be dominated.
_RIVALS = Scope("layers", "experts", "grid", less=("cp_mode", "tp_overlap", "dispatcher"))


class Attempt(NamedTuple):
    """One way to make a grid fit."""

    config: Config
    group: Group
    saving: Saving


class _Priced(NamedTuple):
    """An attempt whose saving is priced, which all its schedules share."""

    attempt: Attempt
    schedules: ScheduleBounds
    budget: memory_bounds.Budget
    kept: Activations


class AttemptSearch(MicroBatchSearch):
    """`considered` counts the layouts that it judged singly, and not those that bounds pruned."""

    limit: MemoryLimit

    def __init__(self, space: Space, constants: Constants, seq_len: int = 0) -> None:
        super().__init__(space, constants, seq_len)
        self.considered = 0
        self._rivals: dict[Hashable, list[LayerCosts]] = {}

    def partitioner(
        self, layout: Layout, costs: LayerCosts, state: ModelState | None = None, least_recomputed: int = 1
    ) -> StagePartitioner:
        return StagePartitioner(
            self.cost_model,
            costs,
            state or self.state(layout),
            allocator_for(self.space.job, layout, self.cost_model.constants),
            self.limit,
            tuple(self.space.pins.get("stage_layers", ())),
            "recompute_layers" in self.space.pins,
            least_recomputed,
        )

    @abstractmethod
    def _splits(
        self, attempt: Attempt, partitioner: StagePartitioner, rest_s: float, unsplit: Layout
    ) -> Iterator[Node]:
        """The step after the schedule. `rest_s` is the least that a step takes beside its passes."""

    def _start(self, limit: MemoryLimit, below_s: float, savers: bool, plain: bool) -> None:
        """Layouts with one of `Space.savers` are looked at if `savers`, and all others if `plain`."""
        self.limit, self.below_s = limit, below_s
        self._left_out = () if savers else self.space.savers
        self._shardings.restart(limit, self._left_out)
        self._memory_options.restart(self._left_out, plain)

    def _attempts(self, config: Config, grid: Layout) -> Iterator[Node]:
        costs, count = config.costs, self.space.job.micro_batches(grid)
        paired, layers, times = config.pairing == "ep_overlap", self._layer_count, grid.micro_batch
        level, in_a_v = self._is_level(costs, 2 * grid.pp, costs.mean_layer_s), config.pairing == "dualpipev"
        vpp = self._chunks(config.pairing, grid, count)
        pipeline = stage_bounds.pipeline_for(grid.pp, vpp, in_a_v, min(count, 2 * grid.pp), level)
        waited, window_s = self._waits(grid).least, self._window_s(self._sizes(grid)) / times
        savings = SavingBounds(
            self.cost_model, config, self._main, grid.pp, count * times, count, window_s, waited
        )
        # A grid's schedule is one that waits for no send.
        sends_s = count * vpp.start * bounds.sends_s(self.cost_model, grid, costs)
        for group, families in self._memory_options.ways(grid, count, paired):
            budget, plain = self._budget(group, costs), None
            for family in families:
                floor = Stages(pipeline, layers, budget, family.floor, times, paired)
                if not floor.holds(family.redone[1]):
                    continue
                plain = plain or savings.pace(group.upkeep)
                if len(family.leans) > 1 and savings.least_s(floor, plain, family, 0.0) >= self.below_s:
                    continue
                for lean in family.leans:
                    self.considered += 1
                    stages = floor.keeping(lean.kept)
                    if (least_s := savings.least_s(stages, plain, family, lean.selective_s)) < self.below_s:
                        yield (
                            least_s + sends_s,
                            grid,
                            partial(self._saved, Attempt(config, group, lean.saving), stages),
                        )

    def _pace(
        self, config: Config, costs: LayerCosts, work: bounds.Work, group: Group, grid: Layout, count: int
    ) -> Pace:
        main, upkeep = self._main, group.upkeep
        return stage_bounds.pace_for(
            self.cost_model, costs, main, work, upkeep, config.hiding, grid.pp, count
        )

    def _is_dominated(self, grid: Layout, costs: LayerCosts) -> bool:
        """Memory features could make a dominated config win."""
        if self.space.job.framework.takes_features:
            return False
        rivals = self._rivals.setdefault(_RIVALS.key(grid), [])
        if any(each is costs for each in rivals):
            return False
        if bounds.dominated(costs, rivals):
            return True
        rivals.append(costs)
        return False

    def _saved(self, attempt: Attempt, lean: Stages, grid: Layout) -> Iterator[Node]:
        """The bound again, now with the time that the saving takes."""
        config, outline, saving = attempt
        if self._is_dominated(grid, config.costs):
            return
        count, overlap = self.space.job.micro_batches(grid), self.space.overlaps_dp(grid)
        group, state = self._shardings.whole(grid, count, outline)
        saved = grid.but(dp_overlap=overlap, **saving.option)
        costs, redone = self.costs(saved), self._memory_options.redone(saved)
        if saved.recompute != "full":
            work = bounds.work_of(costs, config.hiding, saved.recompute, offloads=True)
            pace = self._pace(config, costs, work, group, saved, count)
        else:
            work = bounds.work_of(costs, config.hiding)
            pace = self._pace(config, costs, work, group, saved, count)
            wait_s = min((each.full.offload_s for each in costs.offloads), default=0)
            pace.redo_s += count * wait_s
            if redone[0] == ALL:
                work = bounds.work_of(costs, config.hiding, "full")
                full = self._pace(config, costs, work, group, saved, count)
                pace.mean_s, pace.stage_s = full.mean_s, full.stage_s
        waits, own = self._waits(saved), Config(costs, config.pairing, config.hiding, work)
        least_s = least_step_s(self.cost_model, lean, pace, costs, redone[0], redone[1], count, waits.least)
        attempt = Attempt(own, group, saving)
        yield least_s, saved, partial(self._pipelines, attempt, state, pace, waits, least_s)

    def _pipelines(
        self, attempt: Attempt, state: ModelState, pace: Pace, waits: Waits, floor_s: float, saved: Layout
    ) -> Iterator[Node]:
        """Features only add time, so time is bounded without them, and memory with the leanest set.

        Many of these are never taken from the queue, so the next step makes their layouts.
        """
        job, (config, group, _) = self.space.job, attempt
        costs, unbuffered = config.costs, saved.but(dispatcher=self.space.pins.get("dispatcher", "alltoall"))
        featured = list(with_features(job, saved, self.space.pins))
        lean = self.costs(featured[-1]) if featured else costs
        schedules = ScheduleBounds(self.partitioner(unbuffered, costs, state), config, pace, waits, saved)
        budget = memory_bounds.budget(group.room, lean, self._main)
        priced = _Priced(
            attempt, schedules, budget, memory_bounds.activations(job, lean, self._main, saved.recompute)
        )
        each_send_s, further = dict[str, float](), self._scheduled
        for option in self.space.options_for(saved, config.pairing):
            schedule, vpp = option["schedule"], option["vpp"]
            if schedule not in each_send_s:
                each_send_s[schedule] = bounds.sends_s(self.cost_model, saved.but(**option), costs)
            sends_s: float = vpp * each_send_s[schedule]
            least_s = max(floor_s + schedules.count * sends_s, schedules.first_s(vpp, sends_s))
            if least_s < self.below_s:
                yield least_s, saved, partial(further, priced, option, sends_s)

    def _scheduled(self, priced: _Priced, option: Option, sends_s: float, saved: Layout) -> Iterator[Node]:
        """The bound again, with the micro-batches that this schedule holds."""
        self.considered += 1
        (attempt, schedules, budget, kept), layout = priced, saved.but(**option)
        schedule, pp, vpp, costs = layout.schedule, layout.pp, layout.vpp, attempt.config.costs
        pipeline = stage_bounds.pipeline_for(
            pp,
            range(vpp if schedule in ("interleaved", "dualpipev") else 1, vpp + 1),
            schedule == "dualpipev",
            min(schedules.count, 2 * pp),
            self._is_level(costs, pp * vpp, costs.mean_layer_s),
        )
        paired, redone = attempt.config.pairing == "ep_overlap", self._memory_options.redone(layout)
        stages, recomputed, redo_s = Stages(pipeline, self._layer_count, budget, kept, 1, paired), 0, 0.0
        if (schedule == "interleaved" and vpp > 1) or pp == 1:
            recomputed, redo_s = stages.pooled(costs, schedules.partitioner.most_in_a_chunk(layout))
        if redo_s < math.inf and stages.holds(redone[1]):
            least_s = schedules.least_s(layout, sends_s, stages, redone, redo_s)
            yield least_s, layout, partial(self._bounded, attempt, schedules, stages, recomputed, sends_s)

    def _bounded(
        self,
        attempt: Attempt,
        schedules: ScheduleBounds,
        stages: Stages,
        recomputed: int,
        sends_s: float,
        unsplit: Layout,
    ) -> Iterator[Node]:
        """The splits, once the least recompute is known. `recomputed` is that of all stages together."""
        if unsplit.ep_overlap:
            if (overlap := self.space.checker.overlap(unsplit)) is None:
                return iter(())
            unsplit = unsplit.but(**overlap)
        partitioner = schedules.partitioner
        if partitioner.may_recompute_some(unsplit):
            partitioner = partitioner.but(
                least_recomputed=max(-(-recomputed // unsplit.pp), stages.least_redone())
            )
        # At the mean stage's pace, since fitting may move layers off the busiest.
        wait_s = schedules.waits.at(unsplit.vpp) * partitioner.costs.whole.work_s / unsplit.pp
        return self._splits(attempt, partitioner, schedules.rest_s(sends_s) + wait_s, unsplit)
