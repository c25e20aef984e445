"""When nothing fits: the layout that comes closest, and the clusters that would be large enough."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, cast

from shardwise.costs.constants import Constants
from shardwise.training.config.features import with_features
from shardwise.training.config.layout import Layout
from shardwise.training.config.settings import Settings
from shardwise.training.cost.allocator import least_scale
from shardwise.training.cost.memory import GIB
from shardwise.training.search import bounds
from shardwise.training.search.best_first import Search
from shardwise.training.search.memory_limit import MemoryLimit
from shardwise.training.search.partitioner import StagePartitioner
from shardwise.training.search.space import Space, divisors

MAX_SUGGESTED_DEVICES = 2**17
_LEAST_STATE_BYTES = 4  # of a parameter's weight and gradient, with the optimizer's state on the host
_SQUEEZES = 6  # bisection steps when moving layers between stages to lower a layout's peak memory


def leanest(search: Search) -> Layout | None:
    """The legal layout that needs the least memory; None if no layout is legal."""
    best, best_bytes = None, math.inf
    for least_bytes, partitioner, layout in sorted(_memory_saving(search), key=lambda option: option[0]):
        if least_bytes >= best_bytes:
            break
        for whole in _finished(search, partitioner, layout):
            low_bytes, high_bytes = least_bytes, partitioner.needed_bytes(whole)
            for _ in range(_SQUEEZES if partitioner.may_move(whole) else 0):
                middle_bytes = (low_bytes + min(high_bytes, best_bytes)) / 2
                if moved := partitioner.but(limit=MemoryLimit(middle_bytes)).shifted(whole):
                    whole, high_bytes = moved, partitioner.needed_bytes(moved)
                else:
                    low_bytes = middle_bytes
            if high_bytes < best_bytes:
                best, best_bytes = whole, high_bytes
    return best


def smallest_cluster(space: Space, constants: Constants, limit: MemoryLimit) -> int | None:
    """The fewest devices on which some layout fits."""
    return _fewest(space, constants, limit, lambda size: fits_on(size, space, constants, limit))


def smallest_with_larger_batch(
    space: Space, constants: Constants, limit: MemoryLimit
) -> tuple[int, int] | None:
    """The fewest devices on which some layout fits if the batch may grow, and the least batch there."""
    job, micro_batch = space.job, space.pins.get("micro_batch", 1)

    def batch_for(dp: int) -> int:
        return -(-job.global_batch // (dp * micro_batch)) * dp * micro_batch

    def fits(size: int, batch: int) -> bool:
        return fits_on(size, Space(replace(job, global_batch=batch), space.pins), constants, limit)

    devices = _fewest(space, constants, limit, lambda size: fits(size, batch_for(size)))
    if devices is None:
        return None
    batches = sorted({batch_for(dp) for dp in divisors(devices)})
    return devices, next(batch for batch in batches if fits(devices, batch))


def _fewest(
    space: Space, constants: Constants, limit: MemoryLimit, fits: Callable[[int], bool]
) -> int | None:
    """Double the cluster until the job fits, then try smaller sizes, such as 24 and 48 for a batch of 48."""
    job, pins = space.job, space.pins
    room_bytes = limit.ceiling_bytes - constants.runtime_gib * GIB
    if room_bytes <= 0:
        return None
    fewest = sum(job.parameters) * _LEAST_STATE_BYTES * least_scale(constants) / room_bytes
    node, pinned = job.cluster.devices_per_node, pins.get("tp", 1) * pins.get("pp", 1) * pins.get("cp", 1)
    unit = math.lcm(node, pinned)
    others = (_odd_part(job.global_batch), pins.get("ep", 1), pins.get("dp", 1), pins.get("shard_size", 1))
    starts = {unit, *(math.lcm(unit, other) for other in others)}
    doubled = {start << power for start in starts for power in range(MAX_SUGGESTED_DEVICES.bit_length())}
    sizes = sorted(
        size for size in doubled.union(_cluster_sizes(node, unit)) if fewest <= size <= MAX_SUGGESTED_DEVICES
    )
    enough = next((size for size in sizes if (size < node or size in doubled) and fits(size)), None)
    if enough is None:
        return None
    return next(
        (size for size in sizes if enough / 2 < size < enough and size not in doubled and fits(size)), enough
    )


def _odd_part(number: int) -> int:
    return number // (number & -number)


def largest_part(space: Space, constants: Constants, limit: MemoryLimit) -> int | None:
    """The most of a cluster's nodes, down to half, on which some layout fits."""
    devices, node = space.job.cluster.devices, space.job.cluster.devices_per_node
    step = 1 if devices <= node else node * max(1, 2 ** ((devices // node).bit_length() - 7))
    sizes = range((devices - 1) // step * step, max(0, devices // 2 - 1), -step)
    return next((size for size in sizes if fits_on(size, space, constants, limit)), None)


def fits_on(devices: int, space: Space, constants: Constants, limit: MemoryLimit) -> bool:
    job = replace(space.job, cluster=replace(space.job.cluster, devices=devices))
    search = Search(Space(job, space.pins), constants)
    search.restart(limit)
    options = _memory_saving(search, limit.ceiling_bytes)
    return any(
        any(partitioner.fitted(whole))
        for _, partitioner, each in options
        for whole in _finished(search, partitioner, each)
    )


def with_longest_sequences(space: Space) -> Space:
    """The job with only its longest sequences, at a length that the usual layouts still divide."""
    job = space.job
    if not job.varlen:
        return space
    multiple = math.gcd(job.seq_len, 256)
    return Space(replace(job, seq_len=-(-job.lengths[-1][0] // multiple) * multiple, lengths=()), space.pins)


def _cluster_sizes(node: int, unit: int) -> Iterator[int]:
    """Sizes to try: parts of a node, each multiple of `unit` up to 16, and then four for each doubling."""
    yield from divisors(node)[:-1]
    units = 1
    while units * unit <= MAX_SUGGESTED_DEVICES:
        yield units * unit
        units += 1 if units < 16 else 2 ** (units.bit_length() - 3)


def _memory_saving(
    search: Search, limit_bytes: float = math.inf
) -> Iterator[tuple[float, StagePartitioner, Layout]]:
    """Layouts with every unpinned switch set to save memory, each with a lower bound on its memory."""
    pins = search.space.pins
    lean: dict[str, Any] = {"micro_batch": 1, "tp_overlap": False, "sequence_parallel": True}
    lean |= {"cuda_graphs": "none", "ep_overlap": False}
    if pins.get("cuda_graphs", "none") == "none":  # otherwise the graphs may need another
        lean |= {"dispatcher": "alltoall"}
    space = Space(search.space.job, cast(Settings, lean | pins))
    for attention in space.layer_configs():
        if bounds.least_input_bytes(search.cost_model, attention) > limit_bytes:
            continue
        for config in space.expert_configs(attention):
            for grid in space.grids(config):
                accumulates = space.job.micro_batches(grid) > 1
                for option in space.sharding_options(grid, hybrids=False):
                    sharded = grid.but(**option)
                    state = search.state(sharded)
                    if (
                        bounds.least_state_bytes(search.cost_model, sharded, state, accumulates)
                        <= limit_bytes
                    ):
                        for layout in _most_saving(space, sharded):
                            partitioner = search.partitioner(layout, search.costs(layout))
                            least_bytes = bounds.least_bytes(
                                search.cost_model, layout, partitioner.costs, state
                            )
                            if least_bytes <= limit_bytes:
                                yield least_bytes, partitioner, layout


def _most_saving(space: Space, sharded: Layout) -> Iterator[Layout]:
    """With the most recompute that can run, and each offload or feature, since one can add memory."""
    layouts = (sharded.but(**each.option) for each in reversed(space.savings(sharded)))
    running = (each for each in layouts if space.pipeline_options(each))
    for _, same in islice(groupby(running, attrgetter("recompute", "recompute_modules")), 1):
        for layout in same:
            yield layout
            yield from with_features(space.job, layout, space.pins)


def _finished(search: Search, partitioner: StagePartitioner, layout: Layout) -> Iterator[Layout]:
    """The layout, completed with the schedule that keeps the fewest micro-batches in flight."""
    pipelines = sorted(
        search.space.pipelines(layout),
        key=lambda option: (option.schedule != "1f1b", option.vpp, option.ep_overlap),
    )
    for pipeline in pipelines[:1]:
        yield from (pipeline.but(stage_layers=split) for split in partitioner.splits(pipeline))
