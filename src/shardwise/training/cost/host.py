"""The host's time to launch kernels, which bounds a layer whose kernels are short."""

import math
from collections.abc import Sequence

from shardwise.training.config.layout import Layout
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import CostModel

_GRAPH_LAUNCHES = 4  # to copy a graph's inputs into its buffers, and replay it
_COMPILED_LAUNCHES = 0.5  # compiled code skips Python's and autograd's dispatch
_CHECKPOINT_LAUNCHES = 10  # to save and restore the random states, and to start a backward pass of its own


def spare_launches(layout: Layout, block: BlockCost) -> None:
    """Take off a block's launches those that compile and CUDA graphs spare the host.

    Partial graphs hold all but the routed ones, whose shapes depend on where the tokens go.
    """

    def left(launches: float, routed: float) -> float:
        if layout.cuda_graphs == "partial":
            return min(launches, routed + _GRAPH_LAUNCHES)
        return launches if layout.cuda_graphs == "none" else 0.0

    share = _COMPILED_LAUNCHES if layout.compile else 1
    eager = share * (block.forward_launches + block.backward_launches)
    block.forward_launches = share * left(block.forward_launches, block.routed_forward_launches)
    block.backward_launches = share * left(block.backward_launches, block.routed_backward_launches)
    block.reference_launches *= share
    block.replayed_launches = eager - block.forward_launches - block.backward_launches


def host_bounded(cost_model: CostModel, blocks: Sequence[BlockCost], input_bytes: float | None) -> Cost:
    """The total cost of the blocks, which is at least the host's time to launch their kernels.

    `input_bytes` is what full recompute keeps of them, or None if they are never recomputed.
    """
    total, constants = BlockCost(), cost_model.constants
    for block in blocks:
        total.add(block)
    forward_s = _with_launches_s(cost_model, total.forward_s, total.forward_launches)
    backward_s = _with_launches_s(cost_model, total.backward_s, total.backward_launches)
    if total.replayed_launches and not cost_model.job.model.moe:
        # No measured run shows graphs closing the gaps in a dense model, so they only lift the host's bound.
        gaps_s = constants.launch_gap * constants.launch_s * total.replayed_launches
        forward_s, backward_s = forward_s + gaps_s / 2, backward_s + gaps_s / 2
    hidden_s = 0.0
    if pass_s := total.ep_s / 2:  # each pass's expert traffic runs beside the other pass's compute
        out_s, back_s = total.forward_s - pass_s, total.backward_s - pass_s
        exposed_s = cost_model.exposed_s(pass_s, out_s) + cost_model.exposed_s(pass_s, back_s)
        launches = total.forward_launches + total.backward_launches
        alone_s = _with_launches_s(cost_model, out_s + back_s + total.ep_s, launches)
        paired_s = _with_launches_s(cost_model, out_s + back_s + exposed_s, launches)
        hidden_s = alone_s - paired_s
    selective_s = full_s = 0.0
    selective_bytes = full_bytes = total.saved_bytes
    if input_bytes is not None:
        selective_s = total.selective_s * forward_s / total.forward_s
        extra_launches = constants.no_grad_launches * total.forward_launches + _CHECKPOINT_LAUNCHES
        stops_early = cost_model.job.stops_recomputing_early and constants.stack_details
        skipped_s = blocks[-1].after_saving_s if stops_early else 0
        full_s = _with_launches_s(cost_model, total.forward_s - skipped_s, extra_launches)
        selective_bytes, full_bytes = total.selective_bytes, input_bytes
        if cost_model.job.framework.selective == "operators":
            selective_bytes += input_bytes
    if total.reference_s:
        launches = constants.no_grad_launches * total.reference_launches
        forward_s += _with_launches_s(cost_model, total.reference_s, launches)
    return Cost(
        forward_s=forward_s,
        backward_s=backward_s,
        weight_grad_s=total.weight_grad_s,
        selective_s=selective_s,
        full_s=full_s,
        saved_bytes=total.saved_bytes,
        selective_bytes=selective_bytes,
        full_bytes=full_bytes,
        dense_parameters=total.dense_parameters,
        expert_parameters=total.expert_parameters,
        matmul_s=total.matmul_s,
        attention_s=total.attention_s,
        small_s=total.small_s,
        host_s=total.host_s + forward_s - total.forward_s - total.reference_s + backward_s - total.backward_s,
        tp_s=total.tp_s,
        cp_s=total.cp_s,
        ep_s=total.ep_s,
        hidden_s=hidden_s,
    )


def _with_launches_s(cost_model: CostModel, device_s: float, launches: float) -> float:
    """Kernels differ in length, so the device waits in each run of short ones even if the host keeps up.

    The host queues many kernels ahead, so the maximum is sharper than that within one kernel.
    """
    host_s, power, gap = launches * cost_model.launch_s, cost_model.launch_sharpness, cost_model.launch_gap
    longer_s = math.pow(math.pow(device_s, power) + math.pow(host_s, power), 1 / power)
    return gap * (device_s + host_s) + (1 - gap) * longer_s
