"""When nothing fits: the nearest miss, the reason, and the smallest cluster that would do."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from shardwise.costs.constants import Constants
from shardwise.training import bounds, rules
from shardwise.training.fitting import Fitter
from shardwise.training.layout import Layout
from shardwise.training.memory import GIB
from shardwise.training.resolve import resolve_layout
from shardwise.training.search import Search
from shardwise.training.space import Space, divisors

MAX_SUGGESTED_DEVICES = 2**17
_LEAST_STATE_BYTES = 16  # of a parameter under Adam, wherever they are held
_SQUEEZES = 6  # halvings of the gap between a layout's need and its bound, by moving layers


def leanest(search: Search) -> Layout | None:
    """The legal layout that needs the least memory; None if no layout is legal."""
    best, best_bytes = None, math.inf
    for least_bytes, fitter, layout in sorted(_frugal(search), key=lambda option: option[0]):
        if least_bytes >= best_bytes:
            break
        for whole in _finished(search, fitter, layout):
            low_bytes, high_bytes = least_bytes, fitter.needed_bytes(whole)
            for _ in range(_SQUEEZES if fitter.may_move(whole) else 0):
                middle_bytes = (low_bytes + min(high_bytes, best_bytes)) / 2
                if moved := replace(fitter, capacity_bytes=middle_bytes).shifted(whole):
                    whole, high_bytes = moved, fitter.needed_bytes(moved)
                else:
                    low_bytes = middle_bytes
            if high_bytes < best_bytes:
                best, best_bytes = whole, high_bytes
    return best


def smallest_cluster(space: Space, constants: Constants, headroom_gib: float) -> int | None:
    """The fewest devices, in whole nodes, on which some layout fits."""
    job = space.job
    room_bytes = (job.cluster.device.hbm_gib - headroom_gib - constants.runtime_gib) * GIB
    if room_bytes <= 0:
        return None
    fewest = sum(job.parameters) * _LEAST_STATE_BYTES / room_bytes
    for devices in _cluster_sizes(job.cluster.devices_per_node):
        if devices >= fewest and devices != job.cluster.devices:
            resized = replace(job, cluster=replace(job.cluster, devices=devices))
            search = Search(Space(resized, space.pins), constants, headroom_gib)
            for _, fitter, layout in _frugal(search, search.capacity_bytes):
                if any(any(fitter.fitted(whole)) for whole in _finished(search, fitter, layout)):
                    return devices
    return None


def why_illegal(space: Space) -> str:
    """Why a space is empty: a fault of the pinned settings themselves, or else of their plainest layout."""
    job = space.job
    layout = resolve_layout(job, space.pins)
    fault = next(chain(rules.job_faults(job, layout), rules.schedule_faults(job, layout)), None)
    return fault or rules.refusal(job, layout) or "No layout agrees with all the given settings."


def _cluster_sizes(node: int) -> Iterator[int]:
    """Parts of a node, every count of nodes up to 16, and from there four counts for each doubling."""
    yield from divisors(node)[:-1]
    nodes = 1
    while nodes * node <= MAX_SUGGESTED_DEVICES:
        yield nodes * node
        nodes += 1 if nodes < 16 else 2 ** (nodes.bit_length() - 3)


def _frugal(search: Search, limit_bytes: float = math.inf) -> Iterator[tuple[float, Fitter, Layout]]:
    """Layouts whose open switches are set to save memory, each with a bound on what it needs."""
    pins = search.space.pins
    space = Space(
        search.space.job, {"micro_batch": 1, "tp_overlap": False, "sequence_parallel": True, **pins}
    )
    for attention in space.attention_cuts():
        for cut in space.expert_cuts(attention):
            for grid in space.grids(cut):
                for sharded in space.shardings(grid):
                    state = search.state(sharded)
                    if sharded.hybrid and "shard_size" not in pins:
                        continue
                    if bounds.least_state_bytes(search.machine, sharded, state) <= limit_bytes:
                        fitter = search.fitter(sharded, search.pricer.costs(cut))
                        for layout in list(space.recomputes(sharded))[-1:]:
                            least_bytes = bounds.least_bytes(search.machine, layout, fitter.costs, state)
                            if least_bytes <= limit_bytes:
                                yield least_bytes, fitter, layout


def _finished(search: Search, fitter: Fitter, layout: Layout) -> Iterator[Layout]:
    """With the schedule that holds the fewest micro-batches."""
    pipelines = sorted(
        search.space.pipelines(layout), key=lambda option: (option.schedule != "1f1b", option.vpp)
    )
    for pipeline in pipelines[:1]:
        yield from (pipeline.but(stage_layers=split) for split in fitter.splits(pipeline))
