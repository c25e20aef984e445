"""A stage's memory: tensors at each moment that can be the peak, then allocated, reserved and whole."""

from operator import mul
from typing import Literal, NamedTuple

from shardwise.costs.constants import Constants
from shardwise.training.blocks import Machine
from shardwise.training.job import Job
from shardwise.training.layers import LayerCosts
from shardwise.training.layout import Layout
from shardwise.training.schedules import in_flight
from shardwise.training.state import State

GIB = 2**30
_LAYERS_GATHERED = 2  # the one that runs, and the next


class StageMemory(NamedTuple):
    """Bytes at a stage's peak."""

    moment: Literal["loss", "backward", "optimizer"]
    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    workspace: float  # gathered weights, a recomputed layer and gradients on their way
    allocated: float


def stage_parameters(costs: LayerCosts, layout: Layout) -> tuple[list[float], list[float]]:
    """Dense and expert parameters that a device of each stage uses."""
    dense, expert = (
        layout.by_stage(costs.by_chunk(name, layout.stage_layers))
        for name in ("dense_parameters", "expert_parameters")
    )
    if layout.stage_of(len(layout.stage_layers) - 1) == 0:
        dense[0] -= costs.shared_parameters
    return dense, expert


def stage_memory(machine: Machine, layout: Layout, costs: LayerCosts, state: State) -> list[StageMemory]:
    job, one, other = machine.job, state.dense, state.expert
    count, last_stage = job.micro_batches(layout), layout.stage_of(len(layout.stage_layers) - 1)
    kept_bytes = costs.kept_bytes(layout)
    peaks = in_flight(layout.schedule, layout.pp, layout.vpp, count)

    layer_parameters = max(kind.dense_parameters + kind.expert_parameters for kind in costs.kinds)
    backward_bytes = costs.scratch_bytes + layer_parameters * state.unreduced_bytes
    if layout.recompute != "none":
        backward_bytes += max(
            kind.saved_bytes - getattr(kind, f"{layout.recompute}_bytes") for kind in costs.kinds
        )
    # Where gradients are added to a lasting buffer, each shape of weight still has a 16-bit stand-in.
    lasting_gradients = not job.framework.fp32_weights
    held_bytes = _LAYERS_GATHERED * layer_parameters * state.gathered_bytes
    held_bytes += costs.weight_grad_bytes if lasting_gradients else 0
    ends_bytes = state.gathered_bytes * costs.embedding_parameters * (1 if job.model.tied_embeddings else 2)
    end_gradient_bytes = costs.embedding_parameters * max(2, state.unreduced_bytes)

    stages = []
    for stage, (dense, expert) in enumerate(zip(*stage_parameters(costs, layout), strict=True)):
        weights = dense * one.weight_bytes + expert * other.weight_bytes
        gradients = dense * one.gradient_bytes + expert * other.gradient_bytes
        optimizer = dense * one.optimizer_bytes + expert * other.optimizer_bytes
        chunk_bytes = [kept_bytes[chunk] for chunk in layout.chunks_of(stage)]
        activations, held = max((sum(map(mul, held, chunk_bytes)), held) for held in peaks[stage])
        workspace = held_bytes + ends_bytes
        early_gradients = gradients if lasting_gradients or count > 1 else 0
        moments: list[tuple[Literal["loss", "backward", "optimizer"], float, float, float, float]]
        if stage == last_stage:
            logits = held[-1] * costs.logit_bytes
            others = max(0, held[-1] - 1) * costs.logit_bytes
            moments = [
                ("loss", early_gradients, activations - logits, logits + costs.loss_bytes, workspace),
                ("backward", early_gradients, activations - logits, others, workspace + backward_bytes),
            ]
        else:
            moments = [("backward", early_gradients, activations, 0, workspace + backward_bytes)]
        if stage in (0, last_stage):
            moments.append(("optimizer", gradients, 0, 0, workspace + end_gradient_bytes))
        moment, gradients, activations, logits, workspace = max(moments, key=lambda moment: sum(moment[1:]))
        allocated = weights + gradients + optimizer + activations + logits + workspace
        stages.append(
            StageMemory(moment, weights, gradients, optimizer, activations, logits, workspace, allocated)
        )
    return stages


class Allocator(NamedTuple):
    """From a stage's tensors to what the allocator reserves and the device needs."""

    constants: Constants
    capacity_bytes: float
    runtime_bytes: float

    def cache_bytes(self, stage: StageMemory) -> float:
        """Freed blocks that are kept. Layers reuse each other's; logits and workspace have odd sizes."""
        constants = self.constants
        odd_bytes = constants.odd_cache_share * (stage.logits + stage.workspace)
        return constants.cache_gib * GIB + constants.cache_share * stage.activations + odd_bytes

    def needed_bytes(self, stage: StageMemory) -> float:
        """Of the device, once the allocator has given back all that it can."""
        return stage.allocated + self.constants.fragmentation * self.cache_bytes(stage) + self.runtime_bytes

    def reserved_bytes(self, stage: StageMemory) -> float:
        """The allocator keeps its cache until the device is full."""
        cache, room = self.cache_bytes(stage), self.capacity_bytes - self.runtime_bytes - stage.allocated
        return stage.allocated + max(self.constants.fragmentation * cache, min(cache, room))


def allocator_for(job: Job, layout: Layout, constants: Constants) -> Allocator:
    """Each kind of parallelism has a communicator, with buffers of its own."""
    groups = sum(ranks > 1 for ranks in (layout.tp, layout.pp, layout.cp, layout.ep, layout.dp))
    runtime_gib = constants.runtime_gib + groups * constants.communicator_gib
    return Allocator(constants, job.cluster.device.hbm_gib * GIB, runtime_gib * GIB)
