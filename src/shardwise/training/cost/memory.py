"""A stage's memory: its tensors at their peak. `allocator.py` adds the rest."""

from shardwise.training.config.chunks import by_stage, head_stage
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.peak_points import (
    InFlight,
    PeakName,
    PeakPoint,
    autograd_peak_points,
    buffered_peak_points,
)
from shardwise.training.cost.state import ModelState
from shardwise.training.cost.trainer_peak_points import trainer_peak_points
from shardwise.training.pipeline.schedules import in_flight, stage_chunks

GIB = 2**30


class StageMemory:
    """Bytes at a stage's peak.

    The `workspace` is gathered weights, a recomputed layer, and gradients that wait to be reduced.
    """

    def __init__(
        self,
        peak_point: PeakName,
        weights: float,
        gradients: float,
        optimizer: float,
        activations: float,
        logits: float,
        workspace: float,
    ) -> None:
        self.peak_point: PeakName = peak_point
        self.weights, self.gradients, self.optimizer = weights, gradients, optimizer
        self.activations, self.logits, self.workspace = activations, logits, workspace
        self.allocated = weights + gradients + optimizer + activations + logits + workspace

    @property
    def transient(self) -> float:
        """All but the model's state."""
        return self.activations + self.logits + self.workspace


def stage_parameters(costs: LayerCosts, layout: Layout) -> tuple[list[float], list[float]]:
    """Dense and expert parameters that a device of each stage uses."""
    dense = by_stage(costs.by_chunk("dense_parameters", layout.stage_layers), layout)
    expert = by_stage(costs.by_chunk("expert_parameters", layout.stage_layers), layout)
    if not head_stage(layout):
        dense = [dense[0] - costs.shared_parameters, *dense[1:]]
    return dense, expert


def stage_memory(
    cost_model: CostModel, layout: Layout, costs: LayerCosts, state: ModelState
) -> list[StageMemory]:
    """Each stage's peak memory."""
    job, one, other = cost_model.job, state.dense, state.expert
    kept_bytes, last_stage = costs.kept_bytes(layout), head_stage(layout)
    peaks = in_flight(layout.schedule, layout.pp, layout.vpp, job.micro_batches(layout))
    if state.wrapped:
        peak_points = trainer_peak_points(job, layout, costs, state.wrapped.held)
    else:
        find = buffered_peak_points if job.framework.gradient_buffer else autograd_peak_points
        peak_points = find(job, layout, costs, state)
    # A graph of the whole step keeps its pool of activations while the optimizer runs.
    keeps_pool, dummies = layout.cuda_graphs == "full", 0.0 if state.wrapped else costs.weight_grad_bytes

    (all_dense, all_expert), held, stages = stage_parameters(costs, layout), _chunks(layout), []
    for stage, dense in enumerate(all_dense):
        expert, most = all_expert[stage], 0.0
        weights = dense * one.weight_bytes + expert * other.weight_bytes
        gradients = dense * one.gradient_bytes + expert * other.gradient_bytes
        optimizer = dense * one.optimizer_bytes + expert * other.optimizer_bytes
        for counts in peaks[stage]:
            most = max(most, _held_bytes(counts, held[stage], kept_bytes))
        if stage != last_stage:
            found = list(peak_points(InFlight(gradients, most, 0, 0, stage == 0, False)))
        else:
            found = []
            for size, losses in _with_losses(peaks[stage], held[stage], kept_bytes):
                logits, own = losses * costs.logit_bytes, min(1, losses) * costs.logit_bytes
                found += peak_points(InFlight(gradients, size - logits, logits, own, stage == 0, True))
        if copies := dense * one.copy_bytes + expert * other.copy_bytes:
            found.append(PeakPoint("optimizer", gradients + copies, most if keeps_pool else 0, 0, dummies))
        peak = found[0]
        for point in found:
            if point.total > peak.total:
                peak = point
        workspace = peak.workspace
        if not stage and costs.tower:  # it runs while the chunk's own layers hold one micro-batch less
            weights += costs.tower.frozen_bytes
            workspace += max(0, costs.tower.working_bytes - (kept_bytes[0] - costs.first.saved_bytes))
        stages.append(
            StageMemory(
                peak.name, weights, peak.gradients, optimizer, peak.activations, peak.logits, workspace
            )
        )
    return stages


def _with_losses(
    peaks: list[tuple[int, ...]], chunks: list[int], chunk_bytes: list[float]
) -> list[tuple[float, int]]:
    """The last stage can peak with its most activations, or during the loss. Each has the losses held."""
    pairs = [(_held_bytes(counts, chunks, chunk_bytes), counts[-1]) for counts in peaks]
    most, at_loss = max(pairs), max([pair for pair in pairs if pair[1]] or pairs)
    return [most] if most == at_loss else [most, at_loss]


def _chunks(layout: Layout) -> list[list[int]]:
    return stage_chunks(layout.pp, layout.vpp, layout.schedule == "dualpipev")


def _held_bytes(counts: tuple[int, ...], chunks: list[int], chunk_bytes: list[float]) -> float:
    """For a stage that holds so many micro-batches in each of its chunks."""
    total = 0.0
    for at, chunk in enumerate(chunks):
        total += counts[at] * chunk_bytes[chunk]
    return total


def pinned_bytes(job: Job, layout: Layout, costs: LayerCosts, state: ModelState) -> float:
    """The most activations that a device has offloaded, with the most of the model's state."""
    total = host_bytes(job, layout, costs)
    if layout.optimizer_offload or layout.param_offload:
        total += max(
            dense * state.dense.host_bytes + expert * state.expert.host_bytes
            for dense, expert in zip(*stage_parameters(costs, layout), strict=True)
        )
    return total


def host_bytes(job: Job, layout: Layout, costs: LayerCosts) -> float:
    """The most that a device has offloaded at once."""
    peaks = in_flight(layout.schedule, layout.pp, layout.vpp, job.micro_batches(layout))
    sent_bytes = costs.offloaded("host_bytes", layout)
    return max(
        _held_bytes(counts, chunks, sent_bytes)
        for stage, chunks in enumerate(_chunks(layout))
        for counts in peaks[stage]
    )
