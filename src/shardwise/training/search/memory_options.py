"""The ways in which a grid can save memory, each with what it would keep, before any of them is priced.

They hold at every micro-batch, and come from the bytes of a lean layout that many parallel configs share.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

from shardwise.training.config.layout import CudaGraphs, Layout
from shardwise.training.config.memo import LAYER_COST, Scope
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.search import bounds, memory_bounds
from shardwise.training.search.memory_bounds import Activations
from shardwise.training.search.savings import Saving
from shardwise.training.search.shardings import Group, Shardings
from shardwise.training.search.space import EXPERTS, Space
from shardwise.training.search.stage_bounds import ALL

# What a layer keeps is in proportion to the micro-batch, and no less with any other of these.
_LEANEST = {"micro_batch": 1, "ep": 1, "dispatcher": "alltoall", "tp_overlap": False, "cp_mode": "ring"}
_WAYS = Scope(
    "grid", "sharding", "recompute", plus=LAYER_COST.names, less=("micro_batch", "tp_overlap", "cp_mode")
)
_OVERLAPPING = Scope("recompute", plus=(*EXPERTS.names, "pp", "recompute_modules"))
_KEPT = Scope("recompute", plus=LAYER_COST.names)
_LEAN = Scope("grid", "recompute", plus=LAYER_COST.names, less=_LEANEST)


class Lean(NamedTuple):
    """A saving, with what it keeps of one sequence."""

    saving: Saving
    kept: Activations
    selective_s: float  # a floor under the time that it recomputes for, in a layer of a main kind


class Family(NamedTuple):
    """Savings that are ruled out together."""

    leans: list[Lean]
    floor: Activations  # no more than any of them keeps, or offloads
    redone: tuple[int, int]  # the fewest and the most layers of a stage that they recompute in full
    quickest_first: list[Lean]


Ways = list[tuple[Group, list[Family]]]  # each group of shardings, with the savings that may go with it


class MemoryOptions:
    """`sizes` gives the costs whose bytes are counted, and `main` the kinds of layer."""

    def __init__(
        self,
        space: Space,
        cost_model: CostModel,
        shardings: Shardings,
        sizes: Callable[[Layout], LayerCosts],
        main: Sequence[int],
    ) -> None:
        self._space, self._shardings, self._sizes, self._main = space, shardings, sizes, main
        self._cost_model, self._token_s = (
            cost_model,
            cache(partial(bounds.redone_token_s, cost_model, main=main)),
        )
        self._families = _LEAN.memoize(self._lean_families)
        self._kept = _KEPT.memoize(self._kept_and_redone)
        self._overlapping = _OVERLAPPING.memoize(self._may_overlap)

    def share(self, other: "MemoryOptions") -> None:
        """Reuse what savings keep, from a cluster where the layers cost the same."""
        self._families, self._kept = other._families, other._kept

    def restart(self, left_out: tuple[str, ...], plain: bool) -> None:
        """From now on, give none with a switch that is `left_out`, and only savers unless `plain`."""
        self._offloads, self._plain = "activation_offload" not in left_out, plain
        self._ways = _WAYS.memoize(self._ways_of)

    def ways(self, grid: Layout, count: int, paired: bool) -> Ways:
        """For a step of `count` micro-batches, whose passes may be `paired` by ep_overlap."""
        return self._ways(grid, self._shardings.accumulates(count), paired)

    def redone(self, layout: Layout) -> tuple[int, int]:
        """As `Family.redone`."""
        if layout.recompute != "full":
            return 0, 0
        if layout.recompute_layers is not None:  # chunks may not share them equally
            return 0, ALL
        some = self._space.job.framework.recomputes_some_layers and "recompute_layers" not in self._space.pins
        return 1 if some else ALL, ALL

    def _ways_of(self, grid: Layout, accumulates: bool, paired: bool) -> Ways:
        if not (groups := self._shardings.outlines(grid, accumulates)):
            return []
        free = self._space.job.framework.free_etp and (grid.sequence_parallel or grid.tp == 1)
        modes = self._space.graph_modes(grid)
        allowed = self._overlapping(grid, modes, self._offloads) if paired else None
        families = self._families(grid.but(etp=1) if free else grid, modes, self._offloads, allowed)
        if self._plain:
            return [(group, families) for group in groups]
        offloading = [each for each in families if each.leans[0].saving.offloaded]
        return [(group, families if group.saves else offloading) for group in groups]

    def _may_overlap(self, grid: Layout, modes: Sequence[CudaGraphs], offloads: bool) -> tuple[bool, ...]:
        """For each saving, whether it can go with ep_overlap."""
        return tuple(
            self._space.may_overlap(grid, each) for each in self._space.savings_under(grid, modes, offloads)
        )

    def _lean_families(
        self,
        grid: Layout,
        modes: Sequence[CudaGraphs],
        offloads: bool,
        allowed: Sequence[bool] | None,
    ) -> list[Family]:
        """Those without `full`, by what they offload; and each with it alone."""
        families = dict[tuple[Hashable, tuple[int, int]], list[Lean]]()
        for index, saving in enumerate(self._space.savings_under(grid, modes, offloads)):
            if allowed and not allowed[index]:
                continue
            layout = grid.but(**saving.option, **_LEANEST)
            key = index if layout.recompute == "full" else saving.offloaded
            fewest, most = self.redone(layout)
            if saving.offloaded and self._space.job.framework.offload_replaces_recompute:
                fewest = 0  # its layers recompute only their MLPs, which is not priced yet
            families.setdefault((key, (fewest, most)), []).append(Lean(saving, *self._kept(layout)))
        return [
            Family(
                own,
                memory_bounds.least([each.kept for each in own]),
                redone,
                sorted(own, key=lambda each: each.selective_s),
            )
            for (_, redone), own in families.items()
        ]

    def _kept_and_redone(self, layout: Layout) -> tuple[Activations, float]:
        job, kept = self._space.job, Activations()
        if not job.framework.takes_features:
            kept = memory_bounds.activations(job, self._sizes(layout), self._main, layout.recompute)
        return kept, self._selective_s(layout)

    def _selective_s(self, layout: Layout) -> float:
        job = self._cost_model.job
        if layout.recompute != "selective" or job.framework.selective == "operators":
            return 0
        modules = job.recomputed_modules(layout)
        return self._token_s(layout.precision, tuple(modules)) * job.seq_len / (layout.tp * layout.cp)
