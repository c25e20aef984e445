"""A lower bound on a step's passes under one split of the layers, which needs no replay."""

import math
from typing import Final

from shardwise.training.config.chunks import by_stage
from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.search.bounds import Hiding, work_s

_FEW_CHUNKS: Final = 8  # with so few, one layer that fitting moves can change every path


def pipeline_s(cost_model: CostModel, layout: Layout, costs: LayerCosts, hiding: Hiding) -> float:
    """A stage's work on all micro-batches, plus its fill and drain."""
    split, count = layout.stage_layers, cost_model.job.micro_batches(layout)
    chunk_s = costs.by_chunk("work_s", split)
    if layout.recompute != "none" or layout.activation_offload:
        chunk_s = _plus(chunk_s, 1.0, costs.recompute_s(layout))
    if share := hiding.paired_share:
        chunk_s = _plus(chunk_s, -share, costs.by_chunk("hidden_s", split))
    passing_s = chunk_s
    if layout.splits_backward:
        passing_s = [0.0] * layout.pp if hiding.paired_share else costs.by_chunk("forward_s", split)
    if share := hiding.v_share:
        chunk_s = _plus(chunk_s, -share, costs.by_chunk("ep_s", split))
    longest_s = wait_s = 0.0
    stages_s = by_stage(chunk_s, layout)
    for stage, busy_s in enumerate(stages_s):
        longest_s = max(longest_s, wait_s + count * busy_s)
        wait_s += passing_s[stage]
    if layout.schedule == "interleaved" and len(split) > _FEW_CHUNKS:
        return max(longest_s, _headed_s(chunk_s, stages_s, work_s(costs.last, hiding), count))
    return longest_s


def _plus(values: list[float], factor: float, others: list[float]) -> list[float]:
    return [value + factor * others[at] for at, value in enumerate(values)]


def _headed_s(chunk_s: list[float], stages_s: list[float], head_s: float, count: int) -> float:
    """A path through an interleaved step, which is the longest where the chunk with the head is heavy.

    In each round the last stage runs that chunk pp times over, and the stage before it waits. Then that stage
    runs its own earlier chunks, and the last one waits. Each change of stage misses a pass of a first chunk.
    Fitting may move layers, so that stage is taken to be as light as any, and the head to have no layers.
    """
    pp = len(stages_s)
    last_row, round_s, fill_s = len(chunk_s) - pp, math.inf, 0.0
    if pp < 2 or not last_row:
        return 0.0
    for stage in range(min(1, pp - 2), pp - 1):
        own_s = chunk_s[last_row + stage]
        round_s = min(round_s, pp * (stages_s[stage] - own_s) + own_s - 2 * chunk_s[stage])
    for stage in range(pp - 1):
        fill_s += chunk_s[stage]
    return fill_s + pp * stages_s[-1] + (count // pp - 1) * (pp * head_s + round_s)
