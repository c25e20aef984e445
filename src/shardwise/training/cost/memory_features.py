"""What activation offload and batch slices do to the cost of a layer."""

import math

from shardwise.models.layer import Layer
from shardwise.models.operators import Split
from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import CostModel

_OFFLOAD_LAUNCHES = 6  # a copy each way, with the events that order them


def with_offload(cost_model: CostModel, layout: Layout, split: Split, layer: Layer, cost: Cost) -> Cost:
    """A recomputed layer keeps its input, and its router's logits if they have a loss.

    What is offloaded to the host leaves while the layer runs, and returns a layer ahead of backward.
    """
    constants, device = cost_model.constants, cost_model.job.cluster.device
    experts = layer.routed.experts if layer.routed and layout.router_aux_loss_coef else 0
    router_bytes = split.own_tokens * experts * split.element_bytes
    sent_bytes = cost.full_bytes if layout.activation_offload else 0
    if layout.router_aux_loss_offload:
        sent_bytes += router_bytes
    copy_s = sent_bytes / (device.host_gb_per_s * 1e9 * constants.host_link_efficiency)
    offload_s = cost_model.exposed_s(copy_s, cost.forward_s) + cost_model.exposed_s(copy_s, cost.work_s)
    if sent_bytes:
        offload_s += _OFFLOAD_LAUNCHES * constants.kernel_floor_s
    return cost.but(
        full_s=cost.full_s + offload_s,
        offload_s=offload_s,
        full_bytes=cost.full_bytes + router_bytes - sent_bytes,
        host_bytes=sent_bytes,
    )


def in_slices(
    cost_model: CostModel, cost: Cost, slices: float, input_bytes: float, element_bytes: int
) -> Cost:
    """A micro-batch's cost, from that of one of its slices.

    It adds the work of joining the slices' outputs and input gradients, and of summing their weight
    gradients.
    """
    weight_bytes = (cost.dense_parameters + cost.expert_parameters) * element_bytes
    join_s = cost_model.elementwise_s(2 * slices * input_bytes)
    add_s = cost_model.elementwise_s(3 * (math.ceil(slices) - 1) * weight_bytes)
    cost = cost.times(slices)
    return cost.but(
        forward_s=cost.forward_s + join_s,
        backward_s=cost.backward_s + join_s + add_s,
        small_s=cost.small_s + 2 * join_s + add_s,
    )
