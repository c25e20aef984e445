"""Splitting layers over stages so that the slowest stage is as fast as can be."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Final, NamedTuple

from shardwise.training.config.layout import Layout
from shardwise.training.pipeline.schedules import stage_chunks

_GRAIN: Final = 32  # balancing rounds times to this many parts of a layer's time


class Weights(NamedTuple):
    """Layer times rounded to integers, so that configs with similar proportions share a cached split."""

    kind_of: tuple[int, ...]
    kinds: tuple[int, ...]
    first: int
    last: int


def weigh(kind_of: tuple[int, ...], kinds_s: Sequence[float], first_s: float, last_s: float) -> Weights:
    unit_s = max(kinds_s) / _GRAIN
    kinds = tuple(math.ceil(_rounded(time_s / unit_s)) for time_s in kinds_s)
    return Weights(kind_of, kinds, math.ceil(first_s / unit_s), math.ceil(last_s / unit_s))


def balance(
    layout: Layout, weights: Weights, limits: Sequence[float] = (), lead: int = 0
) -> tuple[int, ...] | None:
    """Layers for each chunk, or None if the stages' `limits` leave too little room.

    The first vpp chunks get `lead` layers between them, or more.
    """
    return _balance(layout.pp, layout.vpp, layout.schedule == "dualpipev", weights, tuple(limits), lead)


@lru_cache(maxsize=32768)
def _balance(
    pp: int, vpp: int, v_shaped: bool, weights: Weights, limits: tuple[float, ...], lead: int
) -> tuple[int, ...] | None:
    layers = len(weights.kind_of)
    running = _running(weights.kind_of, weights.kinds)
    counts, room = _dealt(pp, vpp, v_shaped, layers, running[-1], weights.first, weights.last, limits, lead)
    if counts and len(set(weights.kinds)) > 1:
        return _refined(stage_chunks(pp, vpp, v_shaped), list(counts), list(room), running, weights, lead)
    return counts or None


@lru_cache(maxsize=256)
def _running(kind_of: tuple[int, ...], kinds: tuple[int, ...]) -> list[int]:
    return list(accumulate(map(kinds.__getitem__, kind_of), initial=0))


@lru_cache(maxsize=32768)
def _dealt(
    pp: int,
    vpp: int,
    v_shaped: bool,
    layers: int,
    total: int,
    first: int,
    last: int,
    limits: tuple[float, ...],
    lead: int,
) -> tuple[tuple[int, ...], list[float]]:
    """Each chunk's layers if all weighed the same, or none; and the room that each stage has left.

    Each layer goes to the lightest chunk of the least loaded stage. Among equals the later stage takes it,
    since that holds fewer micro-batches.
    """
    mean = total / layers
    counts = [0, *[1] * (pp * vpp - 2), 0]
    chunk_loads = [float(first), *[mean] * (pp * vpp - 2), float(last)]
    for _ in range(lead - sum(counts[:vpp])):
        chunk = min(range(vpp), key=chunk_loads.__getitem__)
        counts[chunk] += 1
        chunk_loads[chunk] += mean
    own = [_Chunk(count, load) for count, load in zip(counts, chunk_loads, strict=True)]
    stages = [
        _Stage([own[chunk] for chunk in chunks], limits[stage] if limits else layers)
        for stage, chunks in enumerate(stage_chunks(pp, vpp, v_shaped))
    ]
    room, left = [stage.room for stage in stages], layers - sum(counts)
    if min(room) < 0 or not 0 <= left <= math.fsum(room):
        return (), room
    for _ in range(left):
        taker, least = stages[0], math.inf
        for stage in stages:
            if stage.load <= least and stage.room >= 1:
                taker, least = stage, stage.load
        taker.take(mean)
    return tuple([chunk.layers for chunk in own]), [stage.room for stage in stages]


class _Chunk:
    def __init__(self, layers: int, load: float) -> None:
        self.layers, self.load = layers, load


class _Stage:
    def __init__(self, chunks: list[_Chunk], limit: float) -> None:
        load = 0.0
        for chunk in chunks:
            load, limit = load + chunk.load, limit - chunk.layers
        self.chunks, self.load, self.room = chunks, _rounded(load), limit

    def take(self, load: float) -> None:
        """A layer more, in its lightest chunk."""
        lightest = self.chunks[0]
        for chunk in self.chunks:
            if chunk.load < lightest.load:
                lightest = chunk
        lightest.layers, lightest.load = lightest.layers + 1, lightest.load + load
        self.load, self.room = _rounded(self.load + load), self.room - 1


def _rounded(value: float) -> float:
    """So that sums which differ only by their order are equal."""
    return math.floor(value * 1e6 + 0.5) / 1e6


def _refined(
    chunks: list[list[int]],
    counts: list[int],
    room: list[float],
    running: list[int],
    weights: Weights,
    lead: int,
) -> tuple[int, ...]:
    """Where layers differ, move one from the slowest stage to another while that helps."""
    pp, vpp, stages = len(chunks), len(chunks[0]), [0] * len(counts)
    for stage, own in enumerate(chunks):
        for chunk in own:
            stages[chunk] = stage
    now = _loads(pp, stages, counts, running, weights)
    while True:
        giver = now.index(max(now))
        source = max(chunks[giver], key=counts.__getitem__)
        if counts[source] <= (1 if 0 < source < len(counts) - 1 else 0):
            return tuple(counts)
        takers = sorted([stage for stage in range(len(chunks)) if room[stage] >= 1], key=now.__getitem__)
        ranked = sorted(now, reverse=True)
        for taker in takers[:3]:
            moved = counts.copy()
            moved[source] -= 1
            moved[min(chunks[taker], key=counts.__getitem__)] += 1
            after = _loads(pp, stages, moved, running, weights)
            if sorted(after, reverse=True) < ranked and sum(moved[:vpp]) >= lead:
                break
        else:
            return tuple(counts)
        counts, now = moved, after
        room[giver] += 1
        room[taker] -= 1


def _loads(pp: int, stages: list[int], counts: list[int], running: list[int], weights: Weights) -> list[int]:
    """Each stage's weight. `stages` has each chunk's."""
    loads, layers, before = [0] * pp, 0, -weights.first
    for chunk, count in enumerate(counts):
        layers += count
        after = running[layers] + (weights.last if chunk == len(counts) - 1 else 0)
        loads[stages[chunk]] += after - before
        before = after
    return loads
