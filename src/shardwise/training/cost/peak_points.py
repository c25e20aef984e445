"""The points in a step at which a stage's memory can peak, and what it holds at each."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from shardwise.models.operators import FP32_BYTES
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost import kept_bytes
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.state import ModelState

_LAYERS_GATHERED = 2  # the one that runs, and the next
_EARLY_WEIGHTS = 1 / 3  # share of a layer's weights whose gradients exist while all its activations still do


PeakName = Literal["loss", "backward", "optimizer"]


class PeakPoint:
    """What a stage holds at one point in a step, beside its weights and optimizer state."""

    def __init__(
        self, name: PeakName, gradients: float, activations: float, logits: float, workspace: float
    ) -> None:
        self.name: PeakName = name
        self.gradients, self.activations, self.logits, self.workspace = (
            gradients,
            activations,
            logits,
            workspace,
        )
        self.total = gradients + activations + logits + workspace


class InFlight:
    """What a stage holds when it has the most micro-batches in flight."""

    def __init__(
        self, gradients: float, activations: float, logits: float, own_logits: float, first: bool, last: bool
    ) -> None:
        self.gradients = gradients  # once all of them exist
        self.activations = activations
        self.logits = logits  # what the loss has saved, over all micro-batches
        self.own_logits = own_logits  # the part of `logits` from the micro-batch whose backward is starting
        self.first, self.last = first, last


PeakPoints = Callable[[InFlight], Iterable[PeakPoint]]


def buffered_peak_points(job: Job, layout: Layout, costs: LayerCosts, state: ModelState) -> PeakPoints:
    """For a framework that adds gradients to a lasting buffer, as Megatron does to `main_grad`.

    Each shape of weight still has one 16-bit gradient, which autograd is given as a dummy.
    """
    layer = _layer_parameters(costs)
    backward_bytes = (
        costs.scratch_bytes + layer * state.unreduced_bytes + recomputed_bytes(layout.recompute, costs)
    )
    embedding_and_head = costs.embedding_parameters * (1 if job.model.tied_embeddings else 2)
    workspace = (
        _LAYERS_GATHERED * layer + embedding_and_head
    ) * state.gathered_bytes + costs.weight_grad_bytes
    workspace += max([0.0, *[each.working_bytes for each in costs.offloads]])
    if layout.ep_overlap:  # the next micro-batch's forward fills a layer before this backward frees one
        backward_bytes += max([kept_bytes(kind, layout.recompute) for kind in costs.kinds])
    if layout.cuda_graphs == "partial":  # the graphs' temporaries lie in a pool that nothing else can use
        workspace += costs.scratch_bytes
    end_gradient_bytes = (
        0 if layout.has_adapters else costs.embedding_parameters * max(2, state.unreduced_bytes)
    )

    def peak_points(held: InFlight) -> list[PeakPoint]:
        gradients, activations, points = held.gradients, held.activations, []
        if held.own_logits:
            points.append(
                PeakPoint("loss", gradients, activations, held.logits + costs.loss_bytes, workspace)
            )
        others = held.logits - held.own_logits
        points.append(PeakPoint("backward", gradients, activations, others, workspace + backward_bytes))
        if held.first or held.last:
            points.append(PeakPoint("optimizer", gradients, 0, 0, workspace + end_gradient_bytes))
        return points

    return peak_points


def autograd_peak_points(job: Job, layout: Layout, costs: LayerCosts, state: ModelState) -> PeakPoints:
    """For a framework in which autograd makes each gradient as backward reaches it, and FSDP2 reduces it.

    Each layer is a unit of FSDP2's. The embedding and the head make one more, which stays gathered
    and whose gradients wait for the end of backward. A unit's reduction buffer lives until the next one's.
    """
    size, gathered = layout.element_bytes, state.gathered_bytes
    staged = max(0, state.unreduced_bytes - size)  # bytes of a gradient element in the reduce-scatter buffer
    layers, layer, head = len(costs.kind_of), _layer_parameters(costs), costs.embedding_parameters
    root = head * (
        1 if job.model.tied_embeddings or layout.pp > 1 else 2
    )  # the embedding's and the head's unit
    layer_gradients = max(  # experts are sharded over fewer ranks
        kind.dense_parameters * state.dense.gradient_bytes
        + kind.expert_parameters * state.expert.gradient_bytes
        for kind in costs.kinds
    )
    accumulating = job.micro_batches(layout) > 1
    offloaded = costs.input_bytes / costs.slices if layout.activation_offload else 0
    resting = (root + layer) * gathered + offloaded  # the newest offloaded input is still on the device
    arrived = (
        layer * (size - gathered) if state.every_micro_batch else 0
    )  # the last gather's buffer, at zero 2

    layer_bytes, working = layer_backward(layout, costs, layer * size)
    # Memory changes steadily as backward passes the layers, so only the first two and last two can peak.
    depths = {0} if layout.pp > 1 else {0, 1, layers - 2, layers - 1} & set(range(layers))

    def peak_points(held: InFlight) -> Iterator[PeakPoint]:
        if layout.schedule == "gpipe" and accumulating:  # its first backward pass makes the first gradients
            yield from backward_pass(held, 0)
            left = 1 - 1 / job.micro_batches(layout)
            activations, logits = left * held.activations, left * held.logits
            held = InFlight(held.gradients, activations, logits, held.own_logits, held.first, held.last)
        yield from backward_pass(held, held.gradients if accumulating else 0)

    def backward_pass(held: InFlight, gradients: float) -> Iterator[PeakPoint]:
        """`gradients` are those left by earlier micro-batches."""
        head_bytes = head * size if held.last else 0
        activations, others = held.activations, held.logits - held.own_logits
        if held.own_logits:
            yield PeakPoint("loss", gradients, activations, held.logits + costs.loss_bytes, resting + arrived)
            yield PeakPoint("loss", gradients, activations, held.logits, resting + head_bytes)
            activations -= costs.last.saved_bytes - costs.logit_bytes
        for done in depths:
            made = gradients or done * layer_gradients
            left = max(0, activations - done * layer_bytes)
            prefetched = layer * gathered if done < layers - 1 else 0
            around, reducing = resting + head_bytes + prefetched, layer * staged if done else 0
            yield PeakPoint("backward", made, left, others, around + reducing + working)
            around += layer * (size + staged - (0 if done else gathered)) + costs.input_bytes
            yield PeakPoint("backward", made, max(0, left - layer_bytes), others, around)
        if held.first or held.last:
            made = gradients or held.gradients - root * state.dense.gradient_bytes
            root_gradients = head * size * (2 if held.first and held.last else 1)
            yield PeakPoint("optimizer", made, 0, 0, root * gathered + root_gradients + layer * staged)
            yield PeakPoint("optimizer", made, 0, 0, root * (size + staged))
        # A later micro-batch's reduction has an output of its own, which is then added to the gradients.
        reduced = state.dense.gradient_bytes if gradients and state.every_micro_batch else 0
        yield PeakPoint("optimizer", held.gradients, 0, 0, root * (staged + reduced))

    return peak_points


def layer_backward(layout: Layout, costs: LayerCosts, gradient_bytes: float) -> tuple[float, float]:
    """What autograd frees by passing a layer, and what it holds meanwhile. The gradients are its own."""
    # Backward reaches the recomputed layers last, after any others have freed their activations.
    partly = layout.recompute == "none" or layout.recompute_layers is not None
    layer_bytes = getattr(costs.commonest, "saved_bytes" if partly else f"{layout.recompute}_bytes")
    working = costs.scratch_bytes + _EARLY_WEIGHTS * gradient_bytes
    if costs.slices > 1:  # after its first slice, a layer has gradients for all its weights
        working += gradient_bytes + costs.input_bytes
    if not partly:
        working += recomputed_bytes(layout.recompute, costs)
        working += costs.input_bytes / costs.slices if layout.activation_offload else 0
        if layout.element_bytes < FP32_BYTES:  # the input is held beside its fp32 copy
            working += layer_bytes / costs.slices
    return layer_bytes, working


def _layer_parameters(costs: LayerCosts) -> float:
    return max([kind.dense_parameters + kind.expert_parameters for kind in costs.kinds])


def recomputed_bytes(recompute: str, costs: LayerCosts) -> float:
    """The activations that recomputing one layer, or one slice of it, creates before its backward."""
    if recompute == "none":
        return 0.0
    return max([kind.saved_bytes - kept_bytes(kind, recompute) for kind in costs.kinds]) / costs.slices
