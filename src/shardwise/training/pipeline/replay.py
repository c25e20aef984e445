"""Replaying a pipeline schedule with each chunk's real times."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shardwise.training.config.chunks import by_stage
from shardwise.training.config.layout import Layout, Schedule
from shardwise.training.pipeline.schedules import Work, stage_order

_WHOLE_REPLAY_TASKS = 4096  # a step with fewer tasks is always replayed whole


class Timings(NamedTuple):
    """The time of each kind of `Work` on each chunk, and of a send between two stages."""

    work_s: Sequence[Sequence[float]]
    send_s: float


class Program(NamedTuple):
    """Every task of a step, ordered so that each comes after the one whose result it needs."""

    stages: list[int]
    kinds: list[int]  # work * chunks + chunk
    needs: list[int]  # the position of the task that each depends on, counted from 1; 0 for none


def _is_forward(work: int) -> bool:
    return work in (Work.FORWARD, Work.PAIRED_FORWARD)


def turns_of(program: Program, chunks: int) -> list[int]:
    """Each task's micro-batch. A chunk takes them in order, in each of its passes."""
    passes = [0 if _is_forward(work) else 1 if work == Work.WEIGHT_GRAD else 2 for work in range(Work.KINDS)]
    hops = [each * chunks + chunk for each in passes for chunk in range(chunks)]
    done, turns = [0] * (3 * chunks), []
    for kind in program.kinds:
        turns.append(done[hops[kind]])
        done[hops[kind]] += 1
    return turns


def finish_times_s(layout: Layout, micro_batches: int, timings: Timings) -> list[float]:
    """When each stage has done its last task.

    A long step repeats itself every pp micro-batches. So two short steps are replayed, and their
    difference gives the time of each further round.
    """
    pp, vpp = layout.pp, layout.vpp
    if vpp > 1 and layout.schedule != "dualpipev" and (missing := -micro_batches % pp):
        share = (micro_batches * vpp + pp - 1) / ((micro_batches + missing) * vpp + pp - 1)
        return [share * finish_s for finish_s in finish_times_s(layout, micro_batches + missing, timings)]
    rounds = micro_batches // pp - 4
    if rounds <= 3 or 2 * micro_batches * pp * vpp <= _WHOLE_REPLAY_TASKS:
        return replay(layout, micro_batches, timings)
    shorter, longer = (replay(layout, micro_batches - fewer * pp, timings) for fewer in (rounds + 1, rounds))
    round_s = max(max(longer) - max(shorter), pp * max(steady_work_s(layout, timings)))
    return [finish_s + rounds * round_s for finish_s in longer]


def steady_work_s(layout: Layout, timings: Timings) -> list[float]:
    """Each stage's work for one micro-batch, once the pipeline is full."""
    paired = layout.schedule == "dualpipev"
    forward_s = timings.work_s[Work.PAIRED_FORWARD if paired else Work.FORWARD]
    backward_s = timings.work_s[Work.PAIRED_BACKWARD if paired else Work.BACKWARD]
    return by_stage([forward_s[chunk] + time_s for chunk, time_s in enumerate(backward_s)], layout)


def replay(layout: Layout, micro_batches: int, timings: Timings) -> list[float]:
    """As `finish_times_s`, but simulating every task."""
    fixed = Timings(tuple(map(tuple, timings.work_s)), timings.send_s)
    return list(_replayed(layout.schedule, layout.pp, layout.vpp, micro_batches, fixed))


@lru_cache(maxsize=256)  # layouts that differ only in their sharding have the same timings
def _replayed(schedule: Schedule, pp: int, vpp: int, micro_batches: int, timings: Timings) -> list[float]:
    return end_times_s(program_for(schedule, pp, vpp, micro_batches), pp, timings)[0]


def end_times_s(program: Program, pp: int, timings: Timings) -> tuple[list[float], list[float]]:
    """When each stage ends; and when each task does, by its position counted from 1."""
    durations_s = [time_s for times_s in timings.work_s for time_s in times_s]
    send_s, clocks_s, ends_s, (stages, kinds, needs) = timings.send_s, [0.0] * pp, [0.0], program
    for position, stage in enumerate(stages):
        start_s, need = clocks_s[stage], needs[position]
        if need and stages[need - 1] != stage and (ready_s := ends_s[need] + send_s) > start_s:
            start_s = ready_s
        clocks_s[stage] = end_s = start_s + durations_s[kinds[position]]
        ends_s.append(end_s)
    return clocks_s, ends_s


def uneven_finishes_s(
    program: Program, turns: list[int], pp: int, durations_s: list[list[float]], sends_s: list[float]
) -> list[float]:
    """When each stage ends, given each micro-batch's own times for each kind of task and for a send."""
    clocks_s, ends_s, (stages, kinds, needs) = [0.0] * pp, [0.0], program
    for position, turn in enumerate(turns):
        stage, need = stages[position], needs[position]
        start_s = clocks_s[stage]
        if need and stages[need - 1] != stage and (ready_s := ends_s[need] + sends_s[turn]) > start_s:
            start_s = ready_s
        clocks_s[stage] = end_s = start_s + durations_s[turn][kinds[position]]
        ends_s.append(end_s)
    return clocks_s


@lru_cache(maxsize=256)
def program_for(schedule: Schedule, pp: int, vpp: int, micro_batches: int) -> Program:
    chunks = pp * vpp
    orders = [stage_order(schedule, pp, vpp, micro_batches, stage) for stage in range(pp)]
    program, cursors = Program([], [], []), [0] * pp
    # A micro-batch makes 2 * chunks hops: each chunk forward, then each backward.
    passed: list[list[int]] = [[] for _ in range(2 * chunks)]
    total, position = sum(map(len, orders)), 0
    while position < total:
        before = position
        for stage in (*range(pp), *reversed(range(pp))):
            order, cursor = orders[stage], cursors[stage]
            while cursor < len(order):
                work, chunk = order[cursor]
                need = 0
                if work != Work.WEIGHT_GRAD:
                    hop = chunk if _is_forward(work) else 2 * chunks - 1 - chunk
                    if hop:
                        if len(passed[hop]) == len(passed[hop - 1]):
                            break
                        need = passed[hop - 1][len(passed[hop])]
                    passed[hop].append(position + 1)
                program.stages.append(stage)
                program.kinds.append(work * chunks + chunk)
                program.needs.append(need)
                position, cursor = position + 1, cursor + 1
            cursors[stage] = cursor
        if position == before:
            raise RuntimeError(
                f"{schedule} deadlocks at pp {pp}, vpp {vpp} and {micro_batches} micro-batches"
            )
    return program
