"""Sending tokens to their experts and back, with each of the dispatchers.

NCCL's all-to-all sends a copy of a token for each of its experts. DeepEP and HybridEP send one copy to each
rank that holds any of them, and only one over the network to each node, which passes it on.
"""

import math
from functools import lru_cache

from shardwise.hardware.placement import Group
from shardwise.models.architecture import Routing
from shardwise.models.blocks.block import RoutedExperts
from shardwise.models.kernels import Elementwise
from shardwise.models.operators import Operator, Split
from shardwise.training.config.layout import Layout
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.cost_model import CostModel

# Megatron adds each expert's weighted bias to its outputs in fp32, joins the results and casts them back.
_BIAS_BYTES = 24


def routing_s(cost_model: CostModel, layout: Layout, split: Split, moe: RoutedExperts) -> float:
    """Dispatching tokens to their experts and combining the results, in one pass."""
    group = cost_model.group(split.ep, split.etp)
    token_bytes = _width(cost_model, moe) * split.element_bytes
    own_bytes = split.own_tokens * token_bytes * min(layout.routing_imbalance, max(1, split.ep))
    routing = cost_model.job.model.numerics.routing
    if layout.dispatcher == "alltoall":
        dispatch_s = cost_model.traffic_s("all_to_all", own_bytes * moe.top_k, group)
    elif not cost_model.constants.stack_details:  # as two of NCCL's, across the nodes and inside each
        dispatch_s = max(
            cost_model.traffic_s(
                "all_to_all", own_bytes * places_reached(moe, routing, group.domains), group
            ),
            cost_model.traffic_s("all_to_all", own_bytes * moe.top_k, Group(group.local, group.local)),
        )
    else:
        to_ranks, to_nodes = (places_reached(moe, routing, places) for places in (split.ep, group.domains))
        link_bytes = own_bytes * to_ranks * (1 - 1 / group.local)
        network_bytes = own_bytes * to_nodes * (1 - 1 / group.domains)
        dispatch_s = cost_model.collectives.direct_s(link_bytes, network_bytes)
        dispatch_s *= 1 + getattr(cost_model.constants, f"{layout.dispatcher}_excess")
    received_bytes = moe.rows(split) * token_bytes
    return 2 * (
        dispatch_s + cost_model.traffic_s("all_gather", received_bytes, cost_model.group(split.etp, 1))
    )


@lru_cache(maxsize=256)
def places_reached(moe: RoutedExperts, routing: Routing, places: int) -> float:
    """How many of so many places, which share the experts equally, hold one of a token's on average.

    A router that first picks some groups of experts reaches only those groups' places.
    """
    open_share = routing.top_groups / routing.groups if places >= routing.groups else 1
    choices, held = moe.experts * open_share, moe.experts / places
    missed = math.prod(max(0, 1 - held / max(1, choices - taken)) for taken in range(moe.top_k))
    return places * open_share * (1 - missed)


def routing_cost(cost_model: CostModel, layout: Layout, split: Split, moe: RoutedExperts) -> BlockCost:
    """In forward, the host also waits to learn how many tokens each expert has, unless all is one graph."""
    constants, pass_s = cost_model.constants, routing_s(cost_model, layout, split, moe)
    stall_s = 0.0 if layout.cuda_graphs == "full" else constants.routing_stall_s
    launches = 3 * constants.collective_launches * sum(ranks > 1 for ranks in (split.ep, split.etp))
    if cost_model.job.framework.trainer_losses:  # no dispatcher's buffer, but the residual and its norm
        scratch_bytes = 2 * split.own_tokens * cost_model.job.model.hidden * split.element_bytes
    else:
        scratch_bytes = moe.rows(split) * _width(cost_model, moe) * split.element_bytes
    block = BlockCost()
    block.forward_s, block.backward_s = pass_s + stall_s, pass_s
    block.ep_s, block.host_s = 2 * pass_s, stall_s
    block.after_saving_s = 0 if split.portable else pass_s / 2  # transformers weighs what comes back
    block.forward_launches = launches + constants.routing_launches
    block.backward_launches = launches + constants.routing_launches / 2
    block.routed_forward_launches = block.routed_backward_launches = launches
    block.scratch_bytes = scratch_bytes
    return block


def fuses_experts(layout: Layout) -> bool:
    """Whether the experts' activation, and the casts beside it, are part of their matmuls' kernels.

    A graph of the whole step needs experts that never ask the host, which Megatron has only in that form.
    """
    return layout.cuda_graphs == "full" and layout.precision in ("mxfp8", "nvfp4")


def as_dispatched(
    cost_model: CostModel, layout: Layout, split: Split, moe: RoutedExperts, operator: Operator
) -> Operator:
    """An operator of an MoE block as it runs under the layout's dispatcher and graphs."""
    if operator.name == "expert_activation" and fuses_experts(layout):
        return operator._replace(kernel=Elementwise(0, launches=0))
    sorts = operator.name in ("permute", "unpermute") and cost_model.constants.stack_details
    if not (sorts and isinstance(operator.kernel, Elementwise)):
        return operator
    (moved_bytes, launches), elements = operator.kernel, moe.rows(split) * _width(cost_model, moe)
    if layout.dispatcher != "alltoall":  # tokens are sent unsorted, and sorted once, from those that arrived
        arrived = places_reached(moe, cost_model.job.model.numerics.routing, split.ep) / moe.top_k
        moved_bytes, launches = (1 + arrived) * elements * split.element_bytes, 2
    upcasts = moe.bias and cost_model.job.framework.upcasts_expert_bias and not fuses_experts(layout)
    if operator.name == "unpermute" and upcasts:
        moved_bytes += _BIAS_BYTES * elements
        launches += 2 + 2 * moe.experts // split.ep
    return operator._replace(kernel=Elementwise(moved_bytes, launches))


def _width(cost_model: CostModel, moe: RoutedExperts) -> int:
    """Of a token as it is sent."""
    return moe.latent or cost_model.job.model.hidden
