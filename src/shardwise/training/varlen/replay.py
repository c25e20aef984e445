"""Replaying a pipeline whose micro-batches differ in length, for every kind of step at once."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple

import numpy as np

from shardwise.training.config.layout import Layout, Schedule
from shardwise.training.cost.step import StepTiming
from shardwise.training.pipeline.replay import (
    Program,
    Timings,
    end_times_s,
    program_for,
    steady_work_s,
    turns_of,
    uneven_finishes_s,
)
from shardwise.training.varlen.batching import Batches, Floats, Integers

_MOST_TASKS = 16_384  # the most tasks in a replay; a longer step is subsampled
_WAVES_AT_ONCE = 8  # whose times are gathered in one call, and still stay in the cache
_DIGITS = 13  # times that agree to so many decimals of a second differ only by rounding


class Times(NamedTuple):
    """Each has a row for each length of micro-batch."""

    work_s: Floats  # of each kind of task
    send_s: Floats
    busiest_s: Floats  # the steady work of the stage that has the most


def times_of(steps: Sequence[StepTiming]) -> Times:
    return Times(
        np.array([step.timings.work_s for step in steps]).reshape(len(steps), -1),
        np.array([step.timings.send_s for step in steps]),
        np.array([max(steady_work_s(step.layout, step.timings)) for step in steps]),
    )


def mean_finishes_s(layout: Layout, kinds: Batches, times: Times) -> list[float]:
    """When each stage has done its last task, on average over the kinds of step."""
    taken, left_out_s = _replayed(layout, kinds, times, _MOST_TASKS)
    rows = np.tile(np.arange(len(kinds.lengths)), len(taken))
    order = np.repeat(rows, taken.ravel()).reshape(len(taken), -1).T.copy()
    return list(((_replay(layout, order, times) + left_out_s) @ kinds.chances).tolist())


def least_finishes_s(layout: Layout, kinds: Batches, times: Times, sketched: bool = False) -> list[float]:
    """Lower bounds on `mean_finishes_s`, from one replay in which each task and send takes its mean time.

    Every kind of step runs the same tasks in the same order. So a stage finishes after the longest of a
    fixed set of paths, each a sum of those times, and the mean of the longest is at least the mean of each.
    If it is `sketched`, the fewest rounds are replayed, and the results are only near those bounds.
    """
    taken, left_out_s = _replayed(layout, kinds, times, 0 if sketched else _MOST_TASKS)
    shares = _shares_by_turn(taken, kinds.chances)
    program, turns = _tasks(layout.schedule, layout.pp, layout.vpp, len(shares))
    work_s, sends_s = (shares @ times.work_s).tolist(), (shares @ times.send_s).tolist()
    rest_s = float(kinds.chances @ left_out_s)
    return [each + rest_s for each in uneven_finishes_s(program, turns, layout.pp, work_s, sends_s)]


def _shares_by_turn(taken: Integers, chances: Floats) -> Floats:
    """For each micro-batch that is replayed, the chance that it has each length."""
    ends, lengths = taken.cumsum(axis=1), taken.shape[1]
    cells, count = ends * lengths + np.arange(lengths), int(ends[0, -1])
    ending = np.bincount(cells.ravel(), chances.repeat(lengths), (count + 1) * lengths).reshape(-1, lengths)
    past = ending[:count].cumsum(axis=0)  # the chance that it is shorter than the length
    return -np.diff(past, prepend=1)


def _replayed(layout: Layout, kinds: Batches, times: Times, most_tasks: int) -> tuple[Integers, Floats]:
    """For each kind of step, how many micro-batches of each length to replay, and the time of the others.

    Of a long step, the first and last rounds are replayed with an even choice of those between. Each
    micro-batch that is left out adds its time on the busiest stage.
    """
    count, pp, vpp = int(kinds.counts[0].sum()), layout.pp, layout.vpp
    replayed = min(count, pp * max(6, most_tasks // (2 * pp * pp * vpp)))
    places: Integers = np.arange(replayed)
    if replayed < count:
        edge, between = 2 * pp, replayed - 4 * pp
        places[edge:-edge] = edge + (2 * np.arange(between) + 1) * (count - 2 * edge) // (2 * between)
        places[-edge:] += count - replayed
    if vpp > 1 and layout.schedule != "dualpipev":  # these take whole rounds
        places = np.append(places, [count - 1] * (-replayed % pp)).astype(np.int64)
    taken = kinds.counts if len(places) == replayed == count else _taken(kinds, places)
    return taken, (kinds.counts - taken) @ times.busiest_s


def _taken(kinds: Batches, places: Integers) -> Integers:
    """For each kind of step, how many of the micro-batches at these places have each length."""
    return np.asarray(np.diff(places.searchsorted(kinds.counts.cumsum(axis=1)), prepend=0))


@lru_cache(maxsize=64)
def _tasks(schedule: Schedule, pp: int, vpp: int, micro_batches: int) -> tuple[Program, list[int]]:
    program = program_for(schedule, pp, vpp, micro_batches)
    return program, turns_of(program, pp * vpp)


class _Waves(NamedTuple):
    """A program in waves, whose tasks need only those of earlier waves. Each has a column for each stage."""

    kinds: Integers  # one past the last kind, where the stage has no task
    turns: Integers
    sources: Integers  # the wave * pp + the stage of the task whose send it waits for; -1 for none


def _waves(program: Program, turns: list[int], pp: int, kinds: int) -> _Waves:
    """A task's wave is its start if each took a second."""
    _, ends_s = end_times_s(program, pp, Timings([[1.0] * kinds], 0.0))
    stages, needs = np.array(program.stages), np.array(program.needs)
    cells = (np.array(ends_s[1:], np.int64) - 1) * pp + stages
    sources = np.where((needs > 0) & (stages[needs - 1] != stages), cells[needs - 1], -1)
    table = np.tile([[kinds], [0], [-1]], int(max(ends_s)) * pp)
    table[:, cells] = program.kinds, turns, sources
    return _Waves._make(table.reshape(3, -1, pp))


def _replay(layout: Layout, order: Integers, times: Times) -> Floats:
    """When each stage ends in each step. For each step, `order` gives each micro-batch's row in `times`."""
    (count, steps), pp = order.shape, layout.pp
    program, turns = _tasks(layout.schedule, pp, layout.vpp, count)
    waves = _waves(program, turns, pp, times.work_s.shape[1])
    # Chunks that are alike share their rows of the table, which keeps it small.
    columns = np.vstack([times.work_s.T, np.zeros(len(times.work_s))])
    _, firsts, alike = np.unique(columns.round(_DIGITS), axis=0, return_index=True, return_inverse=True)
    durations_s, sends_s = columns[firsts].take(order, axis=1).reshape(-1, steps), times.send_s[order]
    # Only the last waves' ends are kept, in a ring. The row after it is what no task waits for.
    ages = np.arange(len(waves.sources))[:, None] - waves.sources // pp
    ring = pp * int(ages[waves.sources >= 0].max())
    ends_s, clocks_s = np.full((ring + 1, steps), -np.inf), np.zeros((pp, steps))
    sources = np.where(waves.sources >= 0, waves.sources % ring, ring)
    rows, slots = alike.ravel()[waves.kinds] * count + waves.turns, cycle(np.split(ends_s[:-1], ring // pp))
    for start in range(0, len(rows), _WAVES_AT_ONCE):
        own = slice(start, start + _WAVES_AT_ONCE)
        times_s = zip(
            sends_s.take(waves.turns[own], axis=0), durations_s.take(rows[own], axis=0), strict=True
        )
        for (send_s, duration_s), source, slot in zip(times_s, sources[own], slots, strict=False):
            ready_s = ends_s.take(source, axis=0)
            ready_s += send_s
            np.maximum(clocks_s, ready_s, out=ready_s)
            clocks_s = np.add(ready_s, duration_s, out=slot)
    return clocks_s
