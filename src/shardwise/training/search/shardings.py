"""The ways to shard a grid's model state, in groups that the search bounds together."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import Scope
from shardwise.training.cost.allocator import allocator_for
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.state import ModelState
from shardwise.training.search import bounds, memory_bounds
from shardwise.training.search.checker import Option
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.space import Space

_GRID = Scope("job", "grid", "sharding", plus=("tp", "cp", "ep", "etp"))
_SPLIT = Scope("job", plus=("tp", "ep", "etp"))
_MUCH_MEMORY = 0.1  # an offloaded optimizer that frees this share of a device is bounded apart
_FULL = 0.85  # about the share of a limit's ceiling that a full stage needs


class Sharding(NamedTuple):
    option: Option  # without dp_overlap, which a pipeline may turn off
    state: ModelState
    state_bytes: float
    upkeep: bounds.Upkeep


class Group(NamedTuple):
    kind: Hashable  # what its members have in common
    members: Sequence[Sharding]
    upkeep: bounds.Upkeep  # the least of theirs
    room: memory_bounds.Room  # the most of theirs
    saves: bool  # whether any has one of `Space.savers`


class _Listed(NamedTuple):
    options: list[Option]  # hybrids follow their whole sharding, over ever fewer ranks
    priced: dict[int, Sharding]  # by index, as far as they were needed


class Shardings:
    """Hybrid shardings are many, and none is leaner than a whole one. So they are listed only when needed."""

    def __init__(self, space: Space, cost_model: CostModel, state: Callable[[Layout], ModelState]) -> None:
        self._space, self._cost_model, self._state = space, cost_model, state
        self._listed = _GRID.memoize(self._list)
        self._unsharded = _SPLIT.memoize(partial(bounds.least_unsharded_bytes, cost_model))

    def restart(self, limit: MemoryLimit, left_out: Sequence[str]) -> None:
        """From now on, give only those that lack these switches, and whose state alone may fit."""
        self._ceiling_bytes, self._left_out = limit.ceiling_bytes, tuple(left_out)
        self._tolls = cache(partial(limit.tolls, self._cost_model.constants))
        self._groups = _GRID.memoize(self._grouped)
        self._states = _GRID.memoize(self._with_state)

    def accumulates(self, count: int) -> bool:
        """Whether gradients last while activations are held, in a step of so many micro-batches."""
        return count > 1 or self._space.job.framework.gradient_buffer

    def may_fit(self, grid: Layout) -> bool:
        """A quick test, for which nothing is listed: in a pipeline, weights and gradients are not sharded."""
        return grid.pp == 1 or self._unsharded(grid) <= grid.pp * self._ceiling_bytes

    def outlines(self, grid: Layout, accumulates: bool) -> list[Group]:
        """Groups with true bounds, but perhaps not all their members."""
        hybrids = grid.pp == 1 or not self._space.job.framework.hybrid_zero_stages
        return self._groups(_joined(grid), accumulates, hybrids)

    def whole(self, grid: Layout, count: int, outline: Group) -> tuple[Group, ModelState]:
        """The group with all its members, and a state that is no larger than any of theirs."""
        return self._states(_joined(grid), self.accumulates(count), outline.kind)

    def _with_state(self, grid: Layout, accumulates: bool, kind: Hashable) -> tuple[Group, ModelState]:
        (group,) = (each for each in self._groups(grid, accumulates, True) if each.kind == kind)
        return group, bounds.leanest_state([each.state for each in group.members])

    def _list(self, grid: Layout, accumulates: bool, hybrids: bool, left_out: tuple[str, ...]) -> _Listed:
        return _Listed(self._space.sharding_options(grid, hybrids, left_out), {})

    def _members(self, grid: Layout, accumulates: bool, hybrids: bool) -> list[Sharding]:
        """Those whose state may fit. Once one does not, neither does the same over fewer ranks."""
        options, priced = self._listed(grid, accumulates, hybrids, self._left_out)
        members, too_large = [], list[Option]()
        for index, option in enumerate(options):
            if too_large and option | {"shard_size": 0} in too_large:
                continue
            if index not in priced:
                priced[index] = self._sharding(grid.but(**option), option, accumulates, hybrids)
            if priced[index].state_bytes <= self._ceiling_bytes:
                members.append(priced[index])
            else:
                too_large.append(option | {"shard_size": 0})
        return members

    def _sharding(self, layout: Layout, option: Option, accumulates: bool, with_traffic: bool) -> Sharding:
        own, state = (
            {name: value for name, value in option.items() if name != "dp_overlap"},
            self._state(layout),
        )
        state_bytes = bounds.least_state_bytes(self._cost_model, layout, state, accumulates)
        return Sharding(own, state, state_bytes, bounds.upkeep(self._cost_model, state, with_traffic))

    def _grouped(self, grid: Layout, accumulates: bool, hybrids: bool) -> list[Group]:
        """Those that pay much time for their memory go apart, or they would loosen the others' bounds."""
        job, ceiling_bytes = self._space.job, self._ceiling_bytes
        if not (members := self._members(grid, accumulates, hybrids)):
            return []
        least_bytes = min(each.state_bytes for each in members)
        resident_bytes = min(
            (each.state_bytes for each in members if not each.option["optimizer_offload"]), default=0
        )
        apart = resident_bytes - least_bytes > _MUCH_MEMORY * ceiling_bytes
        parts: dict[Hashable, list[Sharding]] = {}
        for each in members:
            kind = (
                apart and each.option["optimizer_offload"],
                each.state.every_micro_batch,
                each.state.gathered_bytes,
            )
            parts.setdefault(kind, []).append(each)
        allocator = allocator_for(job, grid.but(dispatcher="alltoall"), self._cost_model.constants)

        def group(kind: Hashable, part: list[Sharding]) -> Group:
            # A full stage has about as many activations as its state leaves room for.
            share = max(0, 1 - min(each.state_bytes for each in part) / (_FULL * ceiling_bytes))
            tolls = self._tolls(None if job.framework.wrapped else round(share, 1))
            upkeep = bounds.Upkeep._make(map(min, zip(*(each.upkeep for each in part), strict=True)))
            states = [each.state for each in part]
            saves = any(each.option.get(name) for each in part for name in self._space.savers)
            return Group(
                kind, part, upkeep, memory_bounds.room(job, allocator, tolls, states, accumulates), saves
            )

        return [group(*each) for each in parts.items()]


def _joined(grid: Layout) -> Layout:
    """An expert's state is the same however ep and etp make up their product, unless Muon works on it."""
    if grid.ep == 1 or grid.etp == 1 or grid.optimizer == "muon":
        return grid
    return grid.but(ep=grid.ep * grid.etp, etp=1)
