"""The order in which each stage of a pipeline does its work.

The schedules are GPipe (arXiv 1811.06965), 1F1B and its interleaved form (arXiv 2104.04473), zero bubble's
ZB-H1 (arXiv 2401.10241), and DualPipeV, as in DeepSeek's DualPipe repository.
"""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from operator import add
from typing import Final

from shardwise.training.config.layout import Layout, Schedule


class Work:
    """The kinds of work, which index `Timings.work_s`. An enum would slow the replay."""

    FORWARD: Final = 0
    BACKWARD: Final = 1
    INPUT_GRAD: Final = 2  # the half of a split backward pass that the previous stage waits for
    WEIGHT_GRAD: Final = 3
    PAIRED_FORWARD: Final = 4  # DualPipeV runs one of each together, so that each hides the other's traffic
    PAIRED_BACKWARD: Final = 5
    KINDS: Final = 6


Task = tuple[int, int]  # the kind of work and its chunk; a chunk takes its micro-batches in order


@lru_cache(maxsize=256)
def stage_chunks(pp: int, vpp: int, v_shaped: bool) -> list[list[int]]:
    """Each stage's `Layout.chunks_of`."""
    layout = Layout().but(pp=pp, vpp=vpp, schedule="dualpipev" if v_shaped else "interleaved")
    return [list(layout.chunks_of(stage)) for stage in range(pp)]


def stage_order(schedule: Schedule, pp: int, vpp: int, micro_batches: int, stage: int) -> list[Task]:
    """With vpp above 1, pp must divide `micro_batches`; DualPipeV needs 2 * pp of them instead."""
    if schedule == "gpipe":
        return [(Work.FORWARD, stage)] * micro_batches + [(Work.BACKWARD, stage)] * micro_batches
    if schedule == "dualpipev":
        return list(_dualpipev(pp, micro_batches, stage))
    later_stages = pp - 1 - stage
    if schedule == "zero-bubble":
        order = _alternate(pp, vpp, micro_batches, stage, warm_up=(vpp - 1) * pp + later_stages)
        return _put_off_weight_grads(order, lag=stage)
    warm_up = (vpp - 1) * pp + 2 * later_stages if vpp > 1 else later_stages
    return _alternate(pp, vpp, micro_batches, stage, warm_up)


def _alternate(pp: int, vpp: int, micro_batches: int, stage: int, warm_up: int) -> list[Task]:
    """One forward, one backward, after a warm-up. Each chunk takes pp micro-batches in its turn."""
    forward, backward = list[Task](), list[Task]()
    for row in range(vpp):
        forward += [(Work.FORWARD, row * pp + stage)] * pp
        backward += [(Work.BACKWARD, (vpp - 1 - row) * pp + stage)] * pp
    passes, rounds = micro_batches * vpp, -(-micro_batches // pp)
    forward, backward = (forward * rounds)[:passes], (backward * rounds)[:passes]
    paired = max(0, passes - warm_up)
    steady = forward[:paired] * 2
    steady[::2], steady[1::2] = forward[warm_up:], backward[:paired]
    return forward[:warm_up] + steady + backward[paired:]


def _put_off_weight_grads(order: list[Task], lag: int) -> list[Task]:
    """Split each backward pass, and defer its weight gradients by `lag` passes to fill the bubble."""
    waiting, split = deque[int](), list[Task]()
    for work, chunk in order:
        if work == Work.FORWARD:
            split.append((work, chunk))
            continue
        split.append((Work.INPUT_GRAD, chunk))
        waiting.append(chunk)
        if len(waiting) > lag:
            split.append((Work.WEIGHT_GRAD, waiting.popleft()))
    return split + [(Work.WEIGHT_GRAD, chunk) for chunk in waiting]


def _dualpipev(pp: int, micro_batches: int, stage: int) -> Iterator[Task]:
    """Each stage holds a chunk on the way down the V, and one on the way back up."""
    down, up, deeper = stage, 2 * pp - 1 - stage, pp - 1 - stage
    down_first = [(Work.PAIRED_FORWARD, down), (Work.PAIRED_BACKWARD, up)]
    up_first = [(Work.PAIRED_FORWARD, up), (Work.PAIRED_BACKWARD, down)]
    yield from [(Work.FORWARD, down)] * (2 * deeper)
    yield from [(Work.FORWARD, down), (Work.FORWARD, up)] * (stage + 1)
    yield from [(Work.INPUT_GRAD, up), (Work.WEIGHT_GRAD, up), (Work.FORWARD, up)] * deeper
    steady = (down_first + up_first) * (micro_batches - 2 * pp + stage + 1)
    if not deeper:  # at the turn of the V, pairing the first two passes would stall the other stages
        steady[:2] = [(Work.FORWARD, down), (Work.BACKWARD, up)]
    yield from steady
    yield from [(Work.BACKWARD, up), *up_first] * deeper
    # Of the last backward passes, the later half are split, and their weight gradients fill the drain.
    closing = [up, down] * (stage + 1)
    yield from ((Work.BACKWARD, chunk) for chunk in closing[: stage + 1])
    waiting = deque(closing[stage + 1 :])
    yield from [(Work.INPUT_GRAD, chunk) for chunk in waiting]
    for _ in range(deeper):
        yield Work.WEIGHT_GRAD, waiting.popleft()
        yield Work.INPUT_GRAD, down
        waiting.append(down)
    yield from ((Work.WEIGHT_GRAD, chunk) for chunk in waiting)


def in_flight(schedule: Schedule, pp: int, vpp: int, micro_batches: int) -> list[list[tuple[int, ...]]]:
    """For each stage, the micro-batches that each chunk holds at each point where memory can peak."""
    if schedule == "gpipe":
        return [[(micro_batches,)]] * pp
    if vpp == 1:
        return [
            [(min(micro_batches, pp if schedule == "zero-bubble" else pp - stage),)] for stage in range(pp)
        ]
    if schedule != "dualpipev":
        micro_batches = -(-micro_batches // pp) * pp
    return _in_flight(schedule, pp, vpp, min(micro_batches, 3 * pp))  # by then the pattern repeats


@lru_cache(maxsize=1024)
def _in_flight(schedule: Schedule, pp: int, vpp: int, micro_batches: int) -> list[list[tuple[int, ...]]]:
    stages = []
    for stage in range(pp):
        held, peaks, rising = [0] * vpp, dict[tuple[int, ...], None](), False
        for work, chunk in stage_order(schedule, pp, vpp, micro_batches, stage):
            if work in (Work.FORWARD, Work.PAIRED_FORWARD):
                held[chunk // pp] += 1
                rising = True
            elif work != Work.INPUT_GRAD:
                if rising:
                    peaks[tuple(held)] = None
                held[chunk // pp] -= 1
                rising = False
        stages.append(_corners(list(peaks)))
    return stages


def _corners(points: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Memory is linear in the counts, so it peaks at no point that is halfway between its neighbours.

    One beside a point where the last chunk holds nothing is kept, since a loss is held only with that chunk.
    """
    inner = (
        at
        for before, at, after in zip(points, points[1:], points[2:], strict=False)
        if bool(before[-1]) != bool(after[-1]) or list(map(add, before, after)) != list(map(add, at, at))
    )
    return [points[0], *inner, points[-1]] if len(points) > 2 else points
