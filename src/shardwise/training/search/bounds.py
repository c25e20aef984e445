"""Lower bounds on the time and memory of every completion of a partial layout, which prune the search."""

import math
from collections.abc import Collection, Sequence
from operator import add, le, mul
from typing import NamedTuple

from shardwise.costs.constants import Constants
from shardwise.hardware.device import Device
from shardwise.models.kernels import Matmul
from shardwise.models.operators import Split
from shardwise.training.config.layout import NARROW, Layout
from shardwise.training.cost.allocator import least_scale
from shardwise.training.cost.cost import Cost, kept_bytes, redone_s
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.memory import GIB
from shardwise.training.cost.state import ModelState, Rates, gradient_bytes_for
from shardwise.training.cost.step import send_times_s, with_overheads_s
from shardwise.training.cost.weights import weight_for
from shardwise.training.pipeline.filling import least_filled_s


def tokenwise_s(cost_model: CostModel, precision: str, frozen: bool = False) -> float:
    """The least forward and backward time of one token in the per-token blocks, such as MLPs."""
    job, constants = cost_model.job, cost_model.constants
    flops = math.fsum(
        count * operator.kernel.flops
        for layer, count in job.model.layer_counts.items()
        for block in layer.blocks
        if not block.mixes_tokens
        for operator in block.operators(job.model.backbone, Split())
    )
    passes = 2 if frozen else 3  # a frozen weight has no gradient
    return passes * flops / (best_flops(job.cluster.device, constants, precision) * cost_model.kernels.clock)


def redone_token_s(
    cost_model: CostModel, precision: str, modules: Collection[str], main: Sequence[int]
) -> float:
    """The least time that recomputing these modules takes one token, in a layer of a `main` kind."""
    job = cost_model.job
    layers, split = list(job.model.layer_counts), Split(norm_in_projection=job.framework.norm_in_projection)
    flops = min(
        math.fsum(
            sum(name in modules for name in each.redoers) * each.kernel.flops
            for each in layers[kind].operators(job.model.backbone, split)
            if isinstance(each.kernel, Matmul)
        )
        for kind in main
    )
    return flops / (
        best_flops(job.cluster.device, cost_model.constants, precision) * cost_model.kernels.clock
    )


def best_flops(device: Device, constants: Constants, precision: str) -> float:
    """The best rate of any matmul. Under a narrow precision, some still run in 16 bits."""
    dtype = NARROW.get(precision, precision)
    narrow = {"fp8": constants.fp8_efficiency, "fp4": constants.fp4_efficiency}.get(dtype, 0)
    wide = device.peak_flops("bf16" if narrow else dtype) * constants.matmul_efficiency
    return max(wide, device.peak_flops(dtype) * narrow)


def shared_time_s(cost_model: CostModel, layout: Layout, micro_batch_s: float) -> float:
    """The step if all devices shared the work evenly, and lost nothing else.

    However many they are, one micro-batch passes the layers in turn, unless weight gradients are put off.
    """
    job = cost_model.job
    count = job.global_batch / layout.micro_batch * layout.tp * layout.cp / job.cluster.devices
    if count < 1 and "zero-bubble" not in job.framework.schedules:
        count = 1.0
    return with_overheads_s(cost_model, count * micro_batch_s)


class Hiding:
    """How much of the experts' traffic a schedule may hide, in each of the two ways. None has both."""

    def __init__(self, v_share: float = 0.0, paired_share: float = 0.0) -> None:
        self.v_share = v_share  # of what fits beside the other pass, under DualPipeV
        self.paired_share = paired_share  # of `Cost.hidden_s`, under ep_overlap


def work_s(cost: Cost, hiding: Hiding, recompute: str = "none") -> float:
    """Forward and backward time, less the expert traffic that overlapping the two can hide."""
    backward_s = cost.backward_s + redone_s(cost, recompute)
    hidden_s = hiding.paired_share * cost.hidden_s
    if hiding.v_share:
        pass_s = cost.ep_s / 2
        beside_s = min(pass_s, cost.forward_s - pass_s) + min(pass_s, backward_s - pass_s)
        hidden_s = max(hidden_s, hiding.v_share * beside_s)
    return cost.forward_s + backward_s - hidden_s


def unhidden_s(work_s: float, traffic_s: float, share: float) -> float:
    """The work, less this share of the traffic in it that fits beside the compute."""
    return work_s - share * min(work_s - traffic_s, traffic_s)


def dominated(costs: LayerCosts, rivals: Sequence[LayerCosts]) -> bool:
    """Whether some rival is no slower and no larger in any respect, with or without ep_overlap."""

    own = _cost_vector(costs)
    return any(all(map(le, _cost_vector(rival), own)) for rival in rivals)


def _cost_vector(costs: LayerCosts) -> list[float]:
    """The times and sizes by which layouts are compared. Lower is better in each."""
    sizes = [costs.scratch_bytes, costs.logit_bytes, costs.loss_bytes, costs.boundary_bytes]
    for cost in (costs.first, costs.last, *costs.kinds):
        out_s, back_s = cost.forward_s, cost.backward_s
        sizes += (out_s, back_s, back_s - cost.weight_grad_s, out_s + back_s - cost.hidden_s)
        sizes += (back_s + cost.selective_s, back_s + cost.full_s)
        sizes += (cost.saved_bytes, cost.selective_bytes, cost.full_bytes)
    return sizes


def leanest_state(states: Sequence[ModelState]) -> ModelState:
    """A state that takes no more memory than any of these; and in a pipeline, no more time."""

    def least(rates: Sequence[Rates]) -> Rates:
        reduce_s = min(each.reduce_s + each.replicate_s for each in rates)
        return Rates._make(map(min, zip(*rates, strict=True)))._replace(reduce_s=reduce_s, replicate_s=0)

    return states[0]._replace(
        dense=least([each.dense for each in states]), expert=least([each.expert for each in states])
    )


def least_state_bytes(cost_model: CostModel, layout: Layout, state: ModelState, accumulates: bool) -> float:
    """What the average device needs for its parameters alone."""
    dense, expert = cost_model.job.parameters
    own = dense / layout.tp, expert / (layout.ep * layout.etp)
    return _lasting_bytes(cost_model, state, *own, accumulates) / layout.pp


def least_unsharded_bytes(cost_model: CostModel, layout: Layout) -> float:
    """What the stages of a pipeline need together for their weights and gradients."""
    job, total = cost_model.job, 0.0
    shardings = [layout.but(zero=zero, optimizer_offload=False) for zero in (0, 1)]
    for parameters, matrices, ranks in zip(
        job.parameters, job.matrices, (layout.tp, layout.ep * layout.etp), strict=True
    ):
        share = matrices.share * cost_model.constants.narrow_weights
        size = min([weight_for(job, each, share).held_bytes for each in shardings])
        if job.framework.gradient_buffer and not layout.has_adapters:
            size += gradient_bytes_for(job, layout)
        total += size * parameters / ranks
    return least_scale(cost_model.constants) * total


def least_input_bytes(cost_model: CostModel, layout: Layout) -> float:
    """A lower bound on any layer's activations: a few tensors of the size of its input."""
    job = cost_model.job
    tokens = layout.micro_batch * job.seq_len / (layout.tp * layout.cp)
    return least_scale(cost_model.constants) * 2 * 4 * job.model.hidden * tokens


def least_bytes(cost_model: CostModel, layout: Layout, costs: LayerCosts, state: ModelState) -> float:
    """What the average device needs with one micro-batch in flight."""
    constants, whole = cost_model.constants, costs.whole
    dense = whole.dense_parameters - costs.shared_parameters
    accumulates = cost_model.job.micro_batches(layout) > 1
    state_bytes = _lasting_bytes(cost_model, state, dense, whole.expert_parameters, accumulates)
    saved_bytes = least_scale(constants) * kept_bytes(whole, layout.recompute)
    return (state_bytes + saved_bytes) / layout.pp + constants.runtime_gib * GIB


def _lasting_bytes(
    cost_model: CostModel, state: ModelState, dense: float, expert: float, accumulates: bool
) -> float:
    """Model state that coexists with the activations. Unless a step `accumulates`, gradients may not."""
    state_bytes = state.bytes_for(dense, expert)
    if not (cost_model.job.framework.gradient_buffer or accumulates):
        state_bytes -= dense * state.dense.gradient_bytes + expert * state.expert.gradient_bytes
    return least_scale(cost_model.constants) * state_bytes


class Work:
    """The `work_s` of one micro-batch in each part of a model."""

    def __init__(self, kinds_s: list[float], last_s: float, whole_s: float) -> None:
        self.kinds_s, self.last_s, self.whole_s = kinds_s, last_s, whole_s
        self.lightest_s = min(kinds_s)


def work_of(costs: LayerCosts, hiding: Hiding, recompute: str = "none", offloads: bool = False) -> Work:
    """`recompute` is the kind that every layer is sure to have. `offloads` adds the wait for those."""
    kinds_s = [work_s(cost, hiding, recompute) for cost in costs.kinds]
    whole_s = work_s(costs.whole, hiding, recompute)
    if offloads and costs.offloads:
        waits_s = [getattr(each, recompute).offload_s for each in costs.offloads]
        kinds_s, whole_s = (
            list(map(add, kinds_s, waits_s)),
            whole_s + math.fsum(map(mul, waits_s, costs.counts)),
        )
    return Work(kinds_s, work_s(costs.last, hiding, recompute), whole_s)


def busiest_stage_s(costs: LayerCosts, work: Work, pp: int) -> float:
    """A lower bound on the busiest stage's time for one micro-batch, given that layers cannot be divided."""
    bound_s = max(work.whole_s / pp, max(work.last_s, costs.tower.work_s if costs.tower else 0.0))
    layers = len(costs.kind_of)
    for kind, count in enumerate(costs.counts):
        if pp < count < layers:  # some stage must hold several of this kind
            bound_s = max(bound_s, _dealt_s(count, work.kinds_s[kind], work.last_s, pp))
    return max(bound_s, _dealt_s(layers, work.lightest_s, work.last_s, pp))


def _dealt_s(layers: int, layer_s: float, last_s: float, pp: int) -> float:
    """Either the stage with the head takes what the others leave, or one of them takes a layer more."""
    most = -(-layers // pp)
    return max(most * layer_s, min((most + 1) * layer_s, last_s + (layers - (pp - 1) * most) * layer_s))


def filling_s(costs: LayerCosts, splits_backward: bool, paired_share: float) -> float:
    """The least that a layer delays the later stages, while the pipeline fills and drains."""
    least_s = math.inf
    for kind in costs.kinds:
        hidden_s = paired_share * kind.hidden_s
        own_s = (
            kind.forward_s - hidden_s / 2 if splits_backward else kind.forward_s + kind.backward_s - hidden_s
        )
        least_s = min(least_s, own_s)
    return least_s


def filled_s(costs: LayerCosts, work: Work, pp: int, count: int, chunked: bool) -> float:
    """For a schedule that neither splits nor pairs its passes. It may be `chunked`, with vpp above 1."""
    if pp == 1:
        return 0.0
    layer_s, tower_s = work.lightest_s, costs.tower.work_s if costs.tower else 0.0
    return least_filled_s(pp, count, chunked, len(costs.kind_of), layer_s, tower_s, work.last_s)


class Waits:
    """What unequal lengths add to the bubble, in micro-batches of the busiest stage.

    It is `plain` with one chunk a stage, and nears `chunked` with many.
    """

    def __init__(self, plain: float = 0.0, chunked: float = 0.0) -> None:
        self._plain, self._chunked, self.least = plain, chunked, min(plain, chunked)

    def at(self, vpp: int) -> float:
        return self._chunked + (self._plain - self._chunked) / vpp


def ramp_s(layer_s: float, pp: int) -> float:
    """The least that the mean stage idles, given a layer's `filling_s`.

    It waits for a chunk of each earlier stage, and all of those but the first have a layer.
    """
    return layer_s * (pp - 1) * (pp - 2) / (2 * pp)


class Upkeep(NamedTuple):
    """The least that a parameter adds to a step, dense or an expert's."""

    dense_s: float  # this and the next: its update, and what is left of traffic that is made once a step
    expert_s: float
    dense_traffic_s: float  # this and the next: its traffic for each micro-batch, of which some may hide
    expert_traffic_s: float

    def once_s(self, cost: Cost, shared_parameters: float = 0) -> float:
        return (
            cost.dense_parameters - shared_parameters
        ) * self.dense_s + cost.expert_parameters * self.expert_s

    def traffic_s(self, cost: Cost, shared_parameters: float = 0) -> float:
        dense = cost.dense_parameters - shared_parameters
        return dense * self.dense_traffic_s + cost.expert_parameters * self.expert_traffic_s


def upkeep(cost_model: CostModel, state: ModelState, with_traffic: bool) -> Upkeep:
    if not with_traffic:
        return Upkeep(state.dense.update_s, state.expert.update_s, 0, 0)

    def parts(rates: Rates) -> tuple[float, float]:
        once_s, each_s = rates.gather_s + rates.reduce_s, 0.0
        if state.gathered_bytes:  # for forward, and again for backward
            once_s, each_s = 0.0, 2 * rates.gather_s + rates.reduce_s
        elif state.every_micro_batch:
            once_s, each_s = rates.gather_s, rates.reduce_s
        return rates.update_s + cost_model.exposed_s(once_s + rates.replicate_s, math.inf), each_s

    (dense_s, dense_traffic_s), (expert_s, expert_traffic_s) = parts(state.dense), parts(state.expert)
    return Upkeep(dense_s, expert_s, dense_traffic_s, expert_traffic_s)


def update_s(cost_model: CostModel, layout: Layout, costs: LayerCosts, state: ModelState) -> float:
    """The average stage's update, with the least that gathering its weights can cost."""
    dense, expert = costs.whole.dense_parameters - costs.shared_parameters, costs.whole.expert_parameters
    gather_s = cost_model.exposed_s(dense * state.dense.gather_s + expert * state.expert.gather_s, math.inf)
    return (dense * state.dense.update_s + expert * state.expert.update_s + gather_s) / layout.pp


def state_traffic_s(costs: LayerCosts, state: ModelState) -> float:
    """All stages' gathers and reductions in a pipeline's step, before any is hidden."""
    dense, expert = costs.whole.dense_parameters - costs.shared_parameters, costs.whole.expert_parameters
    one, other = state.dense, state.expert
    return dense * (one.gather_s + one.reduce_s) + expert * (other.gather_s + other.reduce_s)


def sends_s(cost_model: CostModel, layout: Layout, costs: LayerCosts) -> float:
    """What every stage loses, for one micro-batch, to sending one chunk's results."""
    return 2 * send_times_s(cost_model, layout, costs)[0]
