"""Finding the fastest layouts of a job with images, over every place for its tower.

Each placement has a search of the language model. All share one queue, with their bounds raised by what
the tower must add, so a poor division of the devices is dropped before its layouts are listed.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import islice, product, tee

from shardwise.costs.constants import Constants
from shardwise.models import counts
from shardwise.training.config.job import Job, Vision
from shardwise.training.config.layout import NARROW, Layout
from shardwise.training.config.memo import LAYER_COST, Scope
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import cost_model_for
from shardwise.training.cost.memory import GIB
from shardwise.training.search.best_first import FINALISTS, Search, shape
from shardwise.training.search.bounds import best_flops
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.queue import Expand, Node, best_first
from shardwise.training.search.space import Space, divisors
from shardwise.training.vision.cost import TowerModel
from shardwise.training.vision.feed import TowerStage, tower_stage_for
from shardwise.training.vision.placement import (
    TOWER_CONFIG,
    placed,
    sample_flops,
    tower_config,
    tower_job,
    widest_tp,
)

_FLOOR = Scope("job")
_FEED = Scope("sharding", plus=(*TOWER_CONFIG.names, "dp"), less=("shard_size",))
_MOST_DIVISIONS = 64  # the most ways of dividing the devices between tower and language model that are tried


def placements(space: Space) -> list[Space]:
    """A search space for each placement of the tower that the pinned settings allow.

    The first has the tower on the first stage, with the most recompute. For a tower on its own devices, tp
    and recompute are chosen later, for each layout of the language model.
    """
    job, pins = space.job, space.pins
    recomputes = _recomputes(space)
    sizes = (
        [pins["vision_devices"]] if "vision_devices" in pins else _divisions(job, pins.get("vision_tp", 1))
    )
    spaces = []
    for size in sizes:
        first, *others = (
            placed(job, {**pins, "vision_devices": size, "vision_recompute": recompute})
            for recompute in (recomputes[-1:] if size else reversed(recomputes))
        )
        space = Space(first, pins)
        spaces += [space, *(_twin(space, each) for each in others)]
    return spaces


def _twin(space: Space, job: Job) -> Space:
    """For a job that differs only in its tower's recompute. No rule reads that, so they share options."""
    twin = copy(space)
    twin.job = job
    return twin


def _divisions(job: Job, multiple: int) -> list[int]:
    """The tower's possible device counts: every count in a small cluster, and whole nodes in a large one."""
    total, step = job.all_devices, 1
    if total > _MOST_DIVISIONS:
        step = job.cluster.devices_per_node
        while total > step * _MOST_DIVISIONS:
            step *= 2
    return list(range(0, total, math.lcm(step, multiple)))


def _recomputes(space: Space) -> list[str]:
    if space.job.vision and space.job.vision.frozen:
        return ["none"]
    return [space.pins["vision_recompute"]] if "vision_recompute" in space.pins else ["none", "full"]


class _Placement:
    """One search's nodes in the common queue. `floors` and `finish` are those of `VisionSearch`."""

    def __init__(self, search: Search, floors: Callable[..., tuple[float, float]], finish: Expand) -> None:
        self._devices: int = search.space.job.tower_devices
        self._floors, self._finish = floors, finish
        self._known: dict[int, tuple[float, float]] = {}  # by the samples that the tower takes at a time

    def raised(self, nodes: Iterator[Node]) -> Iterator[Node]:
        within = self._within
        for bound_s, layout, step in nodes:
            if self._devices and layout.dp:
                if (samples := layout.dp * layout.micro_batch) not in self._known:
                    self._known[samples] = self._floors(layout, self._devices, samples)
                first_s, busy_s = self._known[samples]
                bound_s = max(bound_s + first_s, busy_s)
            yield bound_s, layout, partial(within, step) if step else self._finish

    def _within(self, step: Expand, layout: Layout) -> Iterator[Node]:
        return self.raised(step(layout))


class VisionSearch:
    """`search_for` makes the search of one placement's language model."""

    def __init__(
        self, space: Space, vision: Vision, constants: Constants, search_for: Callable[[Space], Search]
    ) -> None:
        self._space, self._vision, self._constants, self._search_for = space, vision, constants, search_for
        self._placements = placements(space)
        self._searches: dict[Space, Search] = {}
        self._finished: dict[tuple[float, Layout], tuple[Search, Job]] = {}
        self._feeds = _FEED.memoize(self._feed)
        self._passes = LAYER_COST.memoize(self._pass)
        self._towers, self._options = cache(self._tower), cache(self._tower_options)
        self._tower_job, self._device_s = tower_job(space.job, vision), self._least_device_s()
        self._floors = _FLOOR.memoize(self._floor)
        self.restart(MemoryLimit(space.job.cluster.device.capacity_gib * GIB))

    @property
    def considered(self) -> int:
        return sum(search.considered for search in self._searches.values())

    def restart(self, limit: MemoryLimit, below_s: float = math.inf, savers: bool = True) -> None:
        """As `Search.restart`."""
        self._limit, self._savers, self._finalists = limit, savers, self._judged(below_s)
        self._finished.clear()

    def best(self, top: int, finalists: int = FINALISTS) -> list[tuple[float, Job, Layout]]:
        """The best of each shape and division of the devices, with its split polished, fastest first."""
        self._finalists, found = tee(self._finalists)
        return sorted(islice(found, max(top, finalists)), key=lambda each: each[0])[:top]

    def _judged(self, below_s: float) -> Iterator[tuple[float, Job, Layout]]:
        roots = (
            (self._ideal_s(space.job), Layout(dp=0), partial(self._open, space, below_s))
            for space in reversed(self._placements)  # of equals, the one without recompute wins
        )
        for time_s, layout in best_first(roots, lambda layout: (shape(layout), layout.dp), below_s):
            yield self._polished(time_s, layout)

    def _ideal_s(self, job: Job) -> float:
        """A lower bound on the step, if the devices shared the work evenly."""
        (language_s, tower_s), own = self._device_s, job.tower_devices
        if not own:
            return (language_s + tower_s) / job.cluster.devices
        return max(language_s / job.cluster.devices, tower_s / own)

    def _least_device_s(self) -> tuple[float, float]:
        """One device's time for a step: the language model's matmuls at their best, and the tower at peak."""
        job, precision = self._space.job, self._space.pins.get("precision", "bf16")
        device, clock = job.cluster.device, cost_model_for(job, self._constants).kernels.clock
        passes = (
            3 if self._space.pins.get("method", "full") == "full" else 2
        )  # a frozen weight has no gradient
        language = passes * counts.forward_flops(job.model, 1) * job.mean_len
        return (
            job.global_batch * language / (best_flops(device, self._constants, precision) * clock),
            job.global_batch
            * sample_flops(self._vision)
            / device.peak_flops(NARROW.get(precision, precision)),
        )

    def _open(self, space: Space, below_s: float, _: Layout) -> Iterator[Node]:
        if not (search := self._searches.get(space)):
            search = self._search_for(space)
            alike = [each for each in self._searches.values() if _priced_alike(each.space.job, space.job)]
            is_fed = space.job.tower_devices > 0
            twin = next((each for each in alike if (each.space.job.tower_devices > 0) == is_fed), None)
            if twin and is_fed:
                search.share_prices(twin)
            elif alike:
                search.layer_model.share_blocks((twin or alike[0]).layer_model)
            self._searches[space] = search
        search.restart(self._limit, below_s, self._savers)
        placement = _Placement(search, self._floors, partial(self._finish, search))
        return placement.raised(search.roots())

    def _floor(self, layout: Layout, devices: int, samples: int) -> tuple[float, float]:
        """Lower bounds on the time of the tower's first forward pass, and of all its passes.

        The tower has `devices` of its own, and takes `samples` at a time.
        """
        first_s = busy_s = math.inf
        for vision in self._options(devices):
            own = tower_config(vision, layout.but(micro_batch=samples))
            cost = self._passes(own)
            first_s = min(first_s, cost.forward_s)
            busy_s = min(busy_s, self._tower_job.micro_batches(own) * cost.work_s)
        return first_s, busy_s

    def _pass(self, own: Layout) -> Cost:
        """One micro-batch through one replica of the tower."""
        return self._towers(own.tp).costs(own).whole

    def _tower(self, tp: int) -> TowerModel:
        job = tower_job(self._space.job, replace(self._vision, devices=tp))
        return TowerModel(cost_model_for(job, self._constants), self._vision)

    def _feed(self, layout: Layout, search: Search, vision: Vision) -> TowerStage:
        return tower_stage_for(search.cost_model, vision, layout)

    def _tower_options(self, devices: int) -> list[Vision]:
        """The tower's layouts on so many devices of its own. Its tp stays inside a node."""
        pins, node = self._space.pins, self._space.job.cluster.fast_domain
        free = [tp for tp in divisors(widest_tp(self._vision.tower, devices)) if tp <= node]
        splits = "tp" in self._space.job.framework.parallelism
        sizes = [pins["vision_tp"]] if "vision_tp" in pins else free if splits else [1]
        return [
            replace(self._vision, devices=devices, tp=tp, recompute="full" if recompute == "full" else "none")
            for recompute, tp in product(_recomputes(self._space), sizes)
        ]

    def _finish(self, search: Search, layout: Layout) -> Iterator[Node]:
        if timed := self._timed(search, layout):
            self._finished.setdefault((timed[0], layout), (search, timed[1]))
            yield timed[0], layout, None

    def _timed(self, search: Search, layout: Layout) -> tuple[float, Job] | None:
        """The step with the fastest layout of the tower that fits, if any does."""
        job, step = search.space.job, search.step(layout)
        if not job.tower_devices:
            return step.time_s(), job
        step, times = step._replace(known_finishes_s=step.finishes_s()), []
        for vision in self._options(job.tower_devices):
            feed = self._feeds(layout, search, vision)
            if self._limit.admits(feed.allocator, feed.peak(job, layout)):
                times.append((feed.joined(step).time_s(), replace(job, vision=vision)))
        return min(times, key=lambda each: each[0], default=None)

    def _polished(self, time_s: float, layout: Layout) -> tuple[float, Job, Layout]:
        search, job = self._finished[time_s, layout]
        _, moved = search.partitioner(layout, search.costs(layout)).polished(layout)
        if moved != layout and (timed := self._timed(search, moved)) and timed[0] < time_s:
            return *timed, moved
        return time_s, job, layout


def _priced_alike(one: Job, other: Job) -> bool:
    """The language model's layers cost the same in every cluster of several nodes."""
    return all(job.cluster.devices > job.cluster.fast_domain for job in (one, other))
