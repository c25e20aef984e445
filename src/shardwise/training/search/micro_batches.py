"""The steps of the search that choose pp, and then the micro-batch. They test memory before they price.

A grid takes its micro-batches in turn, from the smallest, and `ladder.py` bounds all that are left.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shardwise.costs.constants import Constants
from shardwise.training.config.layout import Layout
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.step import with_overheads_s
from shardwise.training.search import bounds, memory_bounds, stage_bounds
from shardwise.training.search.bounds import Hiding, Waits
from shardwise.training.search.configs import ConfigSearch, Outline, share_of_huge, with_huge_micro_batch
from shardwise.training.search.ladder import Ladder
from shardwise.training.search.memory_bounds import UNBOUNDED, Budget
from shardwise.training.search.memory_options import MemoryOptions
from shardwise.training.search.partitioner import keeps_chunks_level
from shardwise.training.search.queue import Node
from shardwise.training.search.saving_bounds import Config, SavingBounds
from shardwise.training.search.shardings import Group, Shardings
from shardwise.training.search.space import Pairing, Space


class _Grid(NamedTuple):
    """A grid, with one way to pair its passes."""

    huge: Config
    layout: Layout  # with the smallest micro-batch of any grid
    sizes: Sequence[int]  # its own micro-batches
    unequal_s: list[float]  # for each of them
    layer_s: float  # as in `Outline`


class MicroBatchSearch(ConfigSearch):
    below_s: float

    def __init__(self, space: Space, constants: Constants, seq_len: int = 0) -> None:
        super().__init__(space, constants, seq_len)
        self._main, self._layer_count = stage_bounds.main_kinds(space.job.model)
        self._is_split_pinned = "stage_layers" in space.pins
        self._splits_backward = "zero-bubble" in space.job.framework.schedules  # or it may
        self._shardings = Shardings(space, self.cost_model, self.state)
        self._memory_options = MemoryOptions(space, self.cost_model, self._shardings, self._sizes, self._main)

    def share_prices(self, other: ConfigSearch) -> None:
        super().share_prices(other)
        if isinstance(other, MicroBatchSearch):
            self._memory_options.share(other._memory_options)

    @abstractmethod
    def _attempts(self, config: Config, grid: Layout) -> Iterator[Node]:
        """The step after the micro-batch."""

    def _sizes(self, layout: Layout) -> LayerCosts:
        """The costs of the longest micro-batch."""
        return self.costs(layout)

    def _shortest(self, layout: Layout) -> LayerCosts:
        """The costs of the shortest micro-batch."""
        return self.costs(layout)

    def _waits(self, layout: Layout) -> Waits:
        return Waits()

    def _unequal_s(self, grid: Layout, sizes: Sequence[int], hiding: Hiding) -> list[float]:
        """A lower bound on the step at each micro-batch, which counts what unequal lengths add."""
        return [0.0] * len(sizes)

    def _grids(self, outline: Outline, root: Layout) -> Iterator[Node]:
        """Until its micro-batch is chosen, a grid's nodes have the config for their layout."""
        config = root.but(**outline.experts)
        costs, grids = self._costs(with_huge_micro_batch(config)), list(self.space.grids(config))
        for pairing in self._pairings(config):
            hiding = self._hiding(config, pairing)
            huge = Config(costs, pairing, hiding)
            for grid in grids:
                if sizes := self._grid_sizes(outline.sizes, pairing, grid):
                    own = _Grid(huge, grid, sizes, self._unequal_s(grid, sizes, hiding), outline.layer_s)
                    floor_s = self._scaled_s(own, 0)
                    yield floor_s, config, partial(self._ladder, own, floor_s)

    def _pairings(self, config: Layout) -> list[Pairing]:
        pairings: list[Pairing] = ["none"]
        if self._allows_v(config):
            pairings.append("dualpipev")
        if self.space.may_overlap(config):
            pairings.append("ep_overlap")
        return pairings

    def _grid_sizes(self, sizes: Sequence[int], pairing: Pairing, grid: Layout) -> list[int]:
        vpp, in_a_v = self._chunks(pairing, grid, grid.pp), pairing == "dualpipev"
        if not vpp or (in_a_v and not self.space.pipeline_options(grid, "dualpipev")):
            return []
        sequences = self.space.job.global_batch // grid.dp
        rounds = grid.pp if vpp.start > 1 and not in_a_v else 1  # chunks take whole rounds
        return [size for size in sizes if sequences % (size * rounds) == 0]

    def _scaled_s(self, grid: _Grid, rung: int) -> float:
        """A lower bound on the step at one of its micro-batches or a larger, whatever memory allows."""
        layout, size = grid.layout, grid.sizes[rung]
        sequences = self.space.job.global_batch // layout.dp
        passes_s = self._passes_s(grid.huge, layout, sequences // size, sequences % layout.pp == 0)
        return max(
            with_overheads_s(self.cost_model, share_of_huge(layout, size) * passes_s),
            min(grid.unequal_s[rung:]),
        )

    def _ladder(self, grid: _Grid, floor_s: float, config: Layout) -> Iterator[Node]:
        huge, layout, sizes, _, layer_s = grid
        pairing, pp, sequences = huge.pairing, layout.pp, self.space.job.global_batch // layout.dp
        paired = pairing == "ep_overlap"
        if not self._shardings.may_fit(layout):
            return iter(())
        if not (ways := self._memory_options.ways(layout, sequences // sizes[-1], paired)):
            return iter(())
        # The smallest micro-batch has the least workspace, and takes the longest for each sequence.
        costs, vpp = self._sizes(layout), self._chunks(pairing, layout, pp)
        level = self._is_level(costs, 2 * pp, layout.micro_batch * layer_s)
        turns, window_s = share_of_huge(layout, sequences), self._window_s(costs) / layout.micro_batch
        savings = SavingBounds(self.cost_model, huge, self._main, pp, sequences, turns, window_s)
        # No micro-batch takes less time than the smallest.
        smallest_s = bounds.work_s(self._shortest(layout).whole, huge.hiding) / pp
        ladder = Ladder(savings, vpp, level, self._layer_count, smallest_s)
        for group, families in ways:
            ladder.add(self._budget(group, costs), group.upkeep, costs, families)
        return self._micro_batches(grid, ladder, 0, floor_s, config)

    def _micro_batches(
        self, grid: _Grid, ladder: Ladder, rung: int, floor_s: float, config: Layout
    ) -> Iterator[Node]:
        """One of the grid's micro-batches, and a node for all the larger. None is below `floor_s`."""
        size = grid.sizes[rung]
        floor_s = ladder.climb(size, floor_s)
        if floor_s >= self.below_s:
            return
        own_s = max(max(floor_s, grid.unequal_s[rung]), ladder.own_s(size))
        yield own_s, config, partial(self._sized, grid, size)
        if rung + 1 < len(grid.sizes):
            floor_s = max(floor_s, self._scaled_s(grid, rung + 1))
            yield floor_s, config, partial(self._micro_batches, grid, ladder, rung + 1, floor_s)

    def _sized(self, grid: _Grid, size: int, _: Layout) -> Iterator[Node]:
        """A parallel config's costs hold at any pp and dp, so long as all sequences have one length."""
        layout, pairing = self.space.with_micro_batch(grid.layout, size), grid.huge.pairing
        if self.space.runs(layout, "dualpipev" if pairing == "dualpipev" else None):
            costs, hiding = self._shortest(layout), self._hiding(layout, pairing)
            yield self._grid(Config(costs, pairing, hiding), layout)

    def _grid(self, config: Config, grid: Layout) -> Node:
        count = self.space.job.micro_batches(grid)
        passes_s = self._passes_s(config, grid, count, count % grid.pp == 0)
        return with_overheads_s(self.cost_model, passes_s), grid, partial(self._attempts, config)

    def _passes_s(self, config: Config, grid: Layout, count: int, chunked: bool) -> float:
        """A lower bound on the passes of `count` micro-batches, whatever memory allows."""
        costs, pairing, hiding, work = config.costs, config.pairing, config.hiding, config.work
        pp = grid.pp
        least_s = count * bounds.busiest_stage_s(costs, work, pp)
        if self._is_split_pinned:  # it may have empty chunks anywhere
            return least_s
        splits = pairing == "dualpipev" or self._splits_backward
        ramp_s = bounds.ramp_s(bounds.filling_s(costs, splits, hiding.paired_share), pp)
        least_s = max(least_s, count * work.whole_s / pp + ramp_s)
        if pairing != "none" or splits:
            return least_s
        return max(least_s, bounds.filled_s(costs, work, pp, count, chunked))

    def _window_s(self, costs: LayerCosts) -> float:
        return max([costs.kinds[each].work_s for each in self._main])

    def _budget(self, group: Group, costs: LayerCosts) -> Budget:
        if self.space.job.framework.takes_features:
            return UNBOUNDED
        return memory_bounds.budget(group.room, costs, self._main)

    def _chunks(self, pairing: Pairing, grid: Layout, count: int) -> range:
        """All that vpp could be."""
        if grid.pp == 1:
            return range(1, 2)
        if pairing == "dualpipev":
            return range(2, 3)
        most = (len(self.space.job.model.layers) + 2) // grid.pp if count % grid.pp == 0 else 1
        chunked = pairing == "ep_overlap" and not self.space.overlaps_unchunked(grid)
        return range(2 if chunked else 1, most + 1)

    def _is_level(self, costs: LayerCosts, chunks: int, layer_s: float) -> bool:
        return not self._is_split_pinned and keeps_chunks_level(self.space.job, costs, chunks, layer_s)
