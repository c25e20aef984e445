"""Finishing a layout: the split of its layers, and how many of them it recomputes, so that it fits."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations

from shardwise.training.config.chunks import by_stage
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.stages import default_split, split_fault, stated_splits
from shardwise.training.cost.allocator import Allocator
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.memory import StageMemory, stage_memory
from shardwise.training.cost.state import ModelState
from shardwise.training.cost.step import step_for
from shardwise.training.pipeline.balance import balance
from shardwise.training.search.memory_limit import MemoryLimit

_SHIFT_TRIES = 3
# In so small a pipeline one layer matters much, so every one-layer move from the balanced split is tried.
_FEW_CHUNKS, _FEW_LAYERS = 4, 32
_POLISHED_CHUNKS = 8  # with more, there are too many moves to try, and each matters less


class StagePartitioner:
    """Divides the layers among stages, for the layouts that share one parallel config and one sharding."""

    def __init__(
        self,
        cost_model: CostModel,
        costs: LayerCosts,
        state: ModelState,
        allocator: Allocator,
        limit: MemoryLimit,
        pinned_split: tuple[int, ...],
        pinned_recompute: bool,
        least_recomputed: int,
    ) -> None:
        self.cost_model, self.costs, self.state = cost_model, costs, state
        self.allocator, self.limit, self.pinned_split = allocator, limit, pinned_split
        self.pinned_recompute = pinned_recompute  # whether the user pinned the number of recomputed layers
        # A lower bound on the layers that some stage recomputes, if any does.
        self.least_recomputed = least_recomputed

    def but(
        self,
        state: ModelState | None = None,
        limit: MemoryLimit | None = None,
        pinned_split: tuple[int, ...] = (),
        least_recomputed: int = 0,
    ) -> "StagePartitioner":
        """A copy with these changes."""
        return StagePartitioner(
            self.cost_model,
            self.costs,
            state or self.state,
            self.allocator,
            limit or self.limit,
            pinned_split or self.pinned_split,
            self.pinned_recompute,
            least_recomputed or self.least_recomputed,
        )

    def splits(self, layout: Layout) -> list[tuple[int, ...]]:
        """The framework's own split, and those that balance time with and without the recompute."""
        if self.pinned_split:
            return [self.pinned_split]
        splits: list[tuple[int, ...] | None] = [default_split(self.cost_model.job, layout.pp * layout.vpp)]
        if self.may_move(layout):
            splits.append(self._balance(layout))
            if self.may_recompute_some(layout):
                splits.append(self._balance(layout.but(recompute="none")))
            if layout.pp * layout.vpp <= _FEW_CHUNKS and len(self.costs.kind_of) <= _FEW_LAYERS and splits[1]:
                splits += [moved.stage_layers for moved in _moves(layout.but(stage_layers=splits[1]))]
        job = self.cost_model.job
        stated = [each for split in splits if split for each in stated_splits(job, layout.pp, split)]
        whole = [split for split in dict.fromkeys(stated) if 0 not in split[1:-1]]
        return [split for split in whole if sum(split[: layout.vpp]) >= job.lead_layers]

    def most_in_a_chunk(self, layout: Layout) -> int:
        """No split that it proposes has more layers in a chunk. A stage's chunks are about equal."""
        layers = len(self.costs.kind_of)
        return layers if self.pinned_split else 2 * -(-layers // (layout.pp * layout.vpp))

    def fitted(self, layout: Layout) -> list[Layout]:
        """The layout with the least recompute that fits; and with less, if moving layers makes room."""
        options = max(layout.stage_layers) if self.may_recompute_some(layout) else 1
        low, high = min(self._least_in_a_chunk(layout), options) - 1, options
        found: list[Layout] = []
        missed: tuple[Layout, list[StageMemory]] | None = None  # with the most recompute that does not fit
        while low < high:
            middle = (low + high) // 2 if missed else low  # the least that may fit usually does
            option = (
                layout.but(recompute_layers=(middle + 1) * layout.vpp) if middle < options - 1 else layout
            )
            stages = self._memory(option)
            if self.limit.admits_all(self.allocator, stages):
                high, found = middle, [option]
            else:
                low, missed = middle + 1, (option, stages)
        if missed and self.may_move(layout) and (moved := self._shifted(missed[0], missed[1])):
            found.append(moved)
        return found

    def polished(self, layout: Layout) -> tuple[float, Layout]:
        """The step time and the layout, after moving one layer at a time while the replay gets shorter."""
        best_s = step_for(self.cost_model, layout, self.costs, self.state).time_s()
        improving = self.may_move(layout) and len(layout.stage_layers) <= _POLISHED_CHUNKS
        while improving:
            improving = False
            for moved in _neighbours(layout):
                if sum(moved.stage_layers[: layout.vpp]) < self.cost_model.job.lead_layers:
                    continue
                if split_fault(self.cost_model.job, moved.pp, moved.stage_layers):
                    continue
                step = step_for(self.cost_model, moved, self.costs, self.state)
                if (
                    step.least_time_s() < best_s
                    and self.fits(moved)
                    and (time_s := step.time_s()) < best_s * (1 - 1e-9)
                ):
                    best_s, layout, improving = time_s, moved, True
        return best_s, layout

    def least_recompute(self, layout: Layout) -> Layout:
        if not self.may_recompute_some(layout):
            return layout
        return layout.but(recompute_layers=self._least_in_a_chunk(layout) * layout.vpp)

    def _least_in_a_chunk(self, layout: Layout) -> int:
        return -(-self.least_recomputed // layout.vpp)

    def fits(self, layout: Layout) -> bool:
        return self.limit.admits_all(self.allocator, self._memory(layout))

    def needed_bytes(self, layout: Layout) -> float:
        return max([self.allocator.needed_bytes(stage) for stage in self._memory(layout)])

    def _memory(self, layout: Layout) -> list[StageMemory]:
        return stage_memory(self.cost_model, layout, self.costs, self.state)

    def shifted(self, layout: Layout) -> Layout | None:
        """The layout with layers moved from stages that overflow to those with room, if that makes it fit."""
        stages = self._memory(layout)
        return layout if self.limit.admits_all(self.allocator, stages) else self._shifted(layout, stages)

    def _shifted(self, layout: Layout, stages: list[StageMemory]) -> Layout | None:
        """How many layers a stage could hold is judged by the most common layer, and then checked."""
        limits, layer = [float(len(self.costs.kind_of))] * layout.pp, self.costs.commonest
        layer_bytes: float = self.state.bytes_for(layer.dense_parameters, layer.expert_parameters)
        for _ in range(_SHIFT_TRIES):
            for at, layers in enumerate(by_stage(list(layout.stage_layers), layout)):
                stage = stages[at]
                room_bytes = self.limit.room_bytes(self.allocator, stage)
                spare_bytes = room_bytes - self.allocator.needed_bytes(stage)
                more = math.floor(spare_bytes / (layer_bytes + stage.activations / max(1.0, layers)))
                limits[at] = min(limits[at], layers + more)
            split = self._balance(layout, limits)
            if not (stated := stated_splits(self.cost_model.job, layout.pp, split) if split else []):
                break
            options = [layout.but(stage_layers=each) for each in stated]
            layout = min(options, key=self.needed_bytes) if len(options) > 1 else options[0]
            stages = self._memory(layout)
            if self.limit.admits_all(self.allocator, stages):
                return layout
        return None

    def _balance(self, layout: Layout, limits: Sequence[float] = ()) -> tuple[int, ...] | None:
        """A split that balances time.

        Partial recompute adds about the same to every stage, so it is ignored.
        """
        weights = self.costs.weights("none" if layout.recompute_layers else layout.recompute)
        return balance(layout, weights, limits, self.cost_model.job.lead_layers)

    def may_move(self, layout: Layout) -> bool:
        job = self.cost_model.job
        uneven = job.framework.uneven_stages and job.splits != "even"
        uneven = uneven and (job.framework.ep_overlap_moves_layers or not layout.ep_overlap)
        return layout.pp > 1 and uneven and not self.pinned_split

    def may_recompute_some(self, layout: Layout) -> bool:
        some = self.cost_model.job.framework.recomputes_some_layers and not self.pinned_recompute
        return some and layout.recompute == "full" and layout.recompute_layers is None


def keeps_chunks_level(job: Job, costs: LayerCosts, chunks: int, layer_s: float) -> bool:
    """Whether, in each split that is proposed, a stage's chunks differ by a layer at most.

    The last chunk may be shorter, for the head. So might the first, were the embedding as slow as a layer.
    The mean layer takes `layer_s` or more, and nothing takes longer than in `costs`.
    """
    layers = len(costs.kind_of)
    if (chunks <= _FEW_CHUNKS and layers <= _FEW_LAYERS) or job.lead_layers > _FEW_CHUNKS:
        return False
    slowest_s = 0.0
    for kind in costs.kinds:
        slowest_s = max(slowest_s, kind.work_s)
    evenly = job.framework.stage_split in ("even", "with_embedding_and_head")
    return evenly and costs.first.work_s + slowest_s / 16 <= layer_s  # `LayerCosts.weights` rounds by that


def _neighbours(layout: Layout) -> list[Layout]:
    """A small V also gets pairs of moves: one alone unbalances the two stages that it joins."""
    moved = list(_moves(layout))
    if layout.schedule == "dualpipev" and len(layout.stage_layers) <= _FEW_CHUNKS:
        moved += [twice for once in moved for twice in _moves(once)]
    return list({each.stage_layers: each for each in moved}.values())


def _moves(layout: Layout) -> Iterator[Layout]:
    """With one layer moved from any chunk to any other. Only the end chunks may be left empty."""
    chunks = len(layout.stage_layers)
    for source, target in permutations(range(chunks), 2):
        split = tuple(
            layers - (chunk == source) + (chunk == target) for chunk, layers in enumerate(layout.stage_layers)
        )
        if split[source] >= (1 if 0 < source < chunks - 1 else 0) and (
            layout.recompute_layers or 0
        ) < layout.vpp * max(split):
            yield layout.but(stage_layers=split)
