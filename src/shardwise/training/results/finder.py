"""One job's fastest layouts as estimates, under whichever limits on memory are asked about in turn."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from shardwise.costs.calibration import Calibration
from shardwise.costs.constants import Constants
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.cost.allocator import allocator_for
from shardwise.training.results.estimate import Estimate, estimate, price
from shardwise.training.search.best_first import Search
from shardwise.training.search.memory_limit import MemoryLimit, memory_limit
from shardwise.training.search.queue import uncollected
from shardwise.training.search.space import Space
from shardwise.training.search.variants import (
    even_layouts,
    is_even,
    plainer_layouts,
    roomier_layouts,
    switches,
)
from shardwise.training.tuning.choices import is_searched_here
from shardwise.training.tuning.search import TrainerSearch
from shardwise.training.vision.feed import tower_stage_of
from shardwise.training.vision.placement import placed
from shardwise.training.vision.search import VisionSearch


class Finder:
    """All its questions go to one search, so they share the prices of layers."""

    def __init__(self, space: Space, calibration: Calibration) -> None:
        case = space.job.case(space.pins.get("precision", "bf16"))
        self.space, self.calibration = space, calibration
        self.constants, self._uncertainty = calibration.at(case), calibration.memory_uncertainty(case)
        search_for, vision = partial(_search, constants=self.constants), space.job.vision
        self.search: Search | VisionSearch | TrainerSearch
        if vision:
            self.search = VisionSearch(space, vision, self.constants, search_for)
        else:
            self.search = (
                TrainerSearch(space, self.constants) if is_searched_here(space.job) else search_for(space)
            )
        self._asked: tuple[MemoryLimit, float, bool] | None = None
        self._short: list[MemoryLimit] = []  # the limits that no layout is within without a saver
        self._variants: dict[Job, Search] = {}
        self._estimates: dict[tuple[Job, Layout], Estimate] = {}

    def limit(self, min_fit_chance: float, headroom_gib: float | None = None) -> MemoryLimit:
        capacity_gib = self.space.job.cluster.device.capacity_gib
        return memory_limit(capacity_gib, self.constants, self._uncertainty, min_fit_chance, headroom_gib)

    def fastest(self, limit: MemoryLimit, top: int, below_s: float = math.inf) -> list[Estimate]:
        """The best of each shape, fastest first. Asked for more under the same limit, the search goes on.

        They use `Space.savers` only if no layout fits without.
        """
        return [each for each in self._plainest(limit, below_s, top) if each.step_time_s < below_s]

    def with_savers(self, limit: MemoryLimit, top: int, below_s: float) -> list[Estimate]:
        """As `fastest`, but free to use the savers. Empty if `fastest` was so already, or there are none."""
        if not self.space.savers or limit in self._short:
            return []
        self._ask(limit, below_s, True)
        return [each for each in self._best(top, finalists=1) if each.step_time_s < below_s]

    def first(self, limit: MemoryLimit) -> list[Estimate]:
        """The first layout that the search finds, if any. It is quicker, since no other is polished."""
        return self._plainest(limit, math.inf, 1, finalists=1)

    def evened(self, result: Estimate, limit: MemoryLimit, below_s: float) -> Estimate:
        """The layout with an even split, if one is within the limit and takes less than `below_s`."""
        if is_even(result.layout):
            return result
        return self._variant(result, limit, below_s, partial(even_layouts, below_s=below_s))

    def roomier(self, result: Estimate, limit: MemoryLimit, below_s: float) -> Estimate:
        """The layout with enough recompute to be within the limit, if it takes less than `below_s`."""
        return self._variant(result, limit, below_s, roomier_layouts)

    def plainer(self, result: Estimate, limit: MemoryLimit, below_s: float) -> Estimate:
        """The layout without each of the switches that it can lose and still take less than `below_s`."""
        for name in switches(result.layout):
            result = self._variant(result, limit, below_s, partial(plainer_layouts, setting=name))
        return result

    def fullness(self, result: Estimate, limit: MemoryLimit) -> float:
        """What the fullest device needs, as a share of what the limit allows it."""
        job, layout = job_of(self.space.job, result), result.layout
        step, stages = price(job, layout, self.constants)
        allocators = [allocator_for(job, layout, self.constants)] * layout.pp
        if feed := tower_stage_of(step):
            allocators.append(feed.allocator)
        return max(
            allocator.needed_bytes(stage) / limit.room_bytes(allocator, stage)
            for allocator, stage in zip(allocators, stages, strict=True)
        )

    def _variant(
        self,
        result: Estimate,
        limit: MemoryLimit,
        below_s: float,
        variants: Callable[[Search, Layout], Iterator[Layout]],
    ) -> Estimate:
        """The first that will do, or else `result`."""
        job = job_of(self.space.job, result)
        if not (search := self._variants.get(job)):
            space = self.space if job is self.space.job else Space(job, self.space.pins)
            search = self._variants[job] = _search(space, self.constants)
        search.restart(limit)
        for layout in variants(search, result.layout):
            if search.is_faster(layout, below_s):
                found = self._estimate(job, layout)
                # The search knows nothing of a tower that has devices of its own.
                if not job.tower_devices or (
                    found.step_time_s < below_s and self.fullness(found, limit) <= 1
                ):
                    return found
        return result

    def _plainest(self, limit: MemoryLimit, below_s: float, top: int, **effort: int) -> list[Estimate]:
        if limit not in self._short:
            self._ask(limit, below_s, False)
            if (found := self._best(top, **effort)) or below_s < math.inf or not self.space.savers:
                return found
            self._short.append(limit)
        self._ask(limit, below_s, True)
        return self._best(top, **effort)

    def _ask(self, limit: MemoryLimit, below_s: float, savers: bool) -> None:
        if self._asked != (limit, below_s, savers):
            self._asked = limit, below_s, savers
            self.search.restart(limit, below_s, savers)

    @uncollected()
    def _best(self, top: int, **effort: int) -> list[Estimate]:
        if isinstance(self.search, VisionSearch):
            return [self._estimate(job, layout) for _, job, layout in self.search.best(top, **effort)]
        return [self._estimate(self.space.job, layout) for _, layout in self.search.best(top, **effort)]

    def _estimate(self, job: Job, layout: Layout) -> Estimate:
        if (job, layout) not in self._estimates:
            self._estimates[job, layout] = estimate(job, layout.simplified(), self.calibration)
        return self._estimates[job, layout]


def job_of(job: Job, result: Estimate) -> Job:
    """The job with its vision tower placed as in the estimate."""
    return placed(job, result.vision.settings) if result.vision else job


def _search(space: Space, constants: Constants) -> Search:
    if not space.job.varlen:
        return Search(space, constants)
    from shardwise.training.varlen.search import VarlenSearch  # NumPy is slow to load

    return VarlenSearch(space, constants)
