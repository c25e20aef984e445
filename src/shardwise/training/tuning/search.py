"""The search under the Trainer, whose layouts are few enough that it needs only one bound.

Sharding and offloading the model's state only add to the time of the passes. So each choice of the passes
waits under that time, and is tried with every sharding when nothing faster is left.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, takewhile
from typing import cast

from shardwise.costs.constants import Constants
from shardwise.training.config import rules
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import LAYER_COST
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.config.settings import Settings
from shardwise.training.cost.allocator import Allocator, allocator_for
from shardwise.training.cost.cost_model import cost_model_for
from shardwise.training.cost.layer_model import LayerModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.memory import GIB, StageMemory, pinned_bytes, stage_memory
from shardwise.training.cost.state import ModelState, state_for
from shardwise.training.cost.step import step_for, with_overheads_s
from shardwise.training.search.checker import Option
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.queue import ROUNDING
from shardwise.training.search.space import Space
from shardwise.training.tuning.choices import assumed_host_gib, pass_options, state_options


@dataclass(slots=True)
class Candidate:
    """A legal layout, with its memory. It is timed only if it fits."""

    layout: Layout
    state: ModelState
    allocator: Allocator
    memory: StageMemory
    time_s: float | None = field(default=None, repr=False)

    @property
    def needed_bytes(self) -> float:
        return self.allocator.needed_bytes(self.memory)

    def fullness(self, limit: MemoryLimit) -> float:
        """What it needs, as a share of what the limit allows it."""
        return self.needed_bytes / limit.room_bytes(self.allocator, self.memory)


class TrainerSearch:
    """`own` is the layout of the user's file, whose values are tried with the usual ones.

    `host_gib` is the most that a device may offload.
    """

    def __init__(
        self, space: Space, constants: Constants, own: Layout | None = None, host_gib: float | None = None
    ) -> None:
        self._host_gib = assumed_host_gib(space.pins, own) if host_gib is None else host_gib
        self.space, self.considered = space, 0
        self.refusal: str | None = None  # the first reason why a layout could not run
        job, self._cost_model = space.job, cost_model_for(space.job, constants)
        self._passes, self._states = pass_options(job, space.pins, own), state_options(job, space.pins, own)
        self._candidates = cache(self._legal)
        self._limit, self._below_s = MemoryLimit(math.inf), math.inf
        self._lengths = None
        if job.varlen:
            from shardwise.training.varlen.cost import VarlenModel  # NumPy is slow to load

            self._lengths = VarlenModel(self._cost_model)
        costs = self._lengths.worst_costs if self._lengths else LayerModel(self._cost_model).costs
        self._costs = LAYER_COST.memoize(costs)

    def restart(self, limit: MemoryLimit, below_s: float = math.inf, savers: bool = True) -> None:
        """Sets what `best` looks for, as in the general search. Offload is always tried."""
        self._limit, self._below_s = limit, below_s

    def best(self, top: int, finalists: int = 0) -> list[tuple[float, Layout]]:
        in_time = takewhile(lambda timed: timed[0] < self._below_s, self.within(self._limit))
        return [(time_s, each.layout) for time_s, each in islice(in_time, top)]

    def within(self, limit: MemoryLimit) -> Iterator[tuple[float, Candidate]]:
        """Every layout that the limit admits, fastest first."""
        timed: list[tuple[float, int, int, Candidate]] = []
        for least_s, index in (*self._bounds, (math.inf, -1)):
            while timed and timed[0][0] <= least_s:
                time_s, _, _, each = heapq.heappop(timed)
                yield time_s, each
            for place, each in enumerate(self._candidates(index) if index >= 0 else ()):
                if limit.admits(each.allocator, each.memory):
                    heapq.heappush(timed, (self._time_s(each), index, place, each))

    def every(self) -> Iterator[Candidate]:
        """All the legal layouts, untimed. The first have the smallest micro-batch."""
        return (each for index in range(len(self._passes)) for each in self._candidates(index))

    @cached_property
    def _bounds(self) -> list[tuple[float, int]]:
        """The least time of each choice of the passes, with its index, lowest first."""
        return sorted((self._least_s(self._layout(option)), at) for at, option in enumerate(self._passes))

    def _least_s(self, layout: Layout) -> float:
        """With uneven lengths, replicas that wait for each other only once a step wait least."""
        job = self.space.job
        if self._lengths:
            layout = layout.but(zero=0)
            pass_s = sum(share * _pass_s(costs, layout) for share, costs in self._lengths.mix(layout))
        else:
            pass_s = _pass_s(self._costs(layout), layout)
        return ROUNDING * with_overheads_s(self._cost_model, job.micro_batches(layout) * pass_s)

    def _layout(self, option: Option) -> Layout:
        return resolve_layout(self.space.job, cast(Settings, {**self.space.pins, **option}))

    def _legal(self, index: int) -> list[Candidate]:
        job, cost_model, found = self.space.job, self._cost_model, []
        for option in self._states:
            layout = self._layout(self._passes[index] | option)
            if violation := rules.refusal(job, layout):
                self.refusal = self.refusal or violation
                continue
            state, costs = state_for(cost_model, layout), self._costs(layout)
            if (host_gib := pinned_bytes(job, layout, costs, state) / GIB) > self._host_gib:
                self.refusal = f"Offloading takes {host_gib:,.1f} GiB for each device; raise --host-gib."
                continue
            (memory,) = stage_memory(cost_model, layout, costs, state)
            found.append(Candidate(layout, state, allocator_for(job, layout, cost_model.constants), memory))
        self.considered += len(found)
        return found

    def _time_s(self, each: Candidate) -> float:
        if each.time_s is None:
            layout = each.layout
            each.time_s = (
                self._lengths.step(layout, each.state)
                if self._lengths
                else step_for(self._cost_model, layout, self._costs(layout), each.state)
            ).time_s()
        return each.time_s


def _pass_s(costs: LayerCosts, layout: Layout) -> float:
    """One micro-batch's forward and backward, with its recompute."""
    parts = (costs.by_chunk(name, layout.stage_layers) for name in ("forward_s", "backward_s"))
    return sum(map(sum, parts)) + sum(costs.recompute_s(layout))
