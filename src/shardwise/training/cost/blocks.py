"""What one block of operators costs a device for one micro-batch: kernels, traffic and saved tensors.

Selective activation checkpointing (Korthikanti et al., arXiv 2205.05198) has two meanings, by framework:

- modules: redo the operators of the modules in `recompute_modules`, or else in `Job.selective_modules`.
- operators: keep attention's output and every other matmul's, and redo the rest.
"""

from collections.abc import Collection
from typing import NamedTuple

from shardwise.models.blocks.block import RoutedExperts
from shardwise.models.blocks.moe import WHOLE_MOE
from shardwise.models.kernels import Attend, Matmul, Scan
from shardwise.models.operators import Operator, Split
from shardwise.training.config.layout import Layout
from shardwise.training.cost import operator_times, routing, traffic
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.host import spare_launches

_STASH_ROOM = 1.1  # in a graph of the whole step, Megatron keeps what experts save in pages with this margin


class _Freeable:
    """An operator that the recompute of some module redoes or frees."""

    def __init__(self, operator: Operator, forward_s: float, saved_bytes: float) -> None:
        self.redone_by, self.freed_by = operator.redoers, operator.freers
        self.forward_s, self.saved_bytes = forward_s, saved_bytes


class Part(NamedTuple):
    """Some of a block's operators, priced before it is known which modules are recomputed."""

    sums: BlockCost  # as if none were
    freeable: list[_Freeable]
    saves: bool  # whether `after_saving_s` starts anew in it


def price_block(cost_model: CostModel, layout: Layout, split: Split, operators: list[Operator]) -> BlockCost:
    """Operators outside the layers, which have no experts and are never recomputed."""
    return joined(layout, (), [price_part(cost_model, layout, split, operators)])


def joined(
    layout: Layout, modules: Collection[str], parts: list[Part], routing: BlockCost | None = None
) -> BlockCost:
    """The block that the parts make up, with `routing` for the traffic of its experts."""
    block = BlockCost()
    for part in parts:
        block.add(part.sums)
    if routing:
        block.add(routing)
    block.scratch_bytes = max([part.sums.scratch_bytes for part in parts])
    block.after_saving_s = 0.0
    for part in parts:
        block.after_saving_s = part.sums.after_saving_s + (0 if part.saves else block.after_saving_s)
        for each in part.freeable:
            block.selective_s += sum(name in modules for name in each.redone_by) * each.forward_s
            if not any(name in modules for name in each.freed_by):
                block.selective_bytes += each.saved_bytes
    if routing:
        block.scratch_bytes += routing.scratch_bytes
        block.after_saving_s += routing.after_saving_s
        if WHOLE_MOE in modules:  # the tokens are dispatched and combined again
            block.selective_s += routing.forward_s
    spare_launches(layout, block)
    return block


def price_part(
    cost_model: CostModel,
    layout: Layout,
    split: Split,
    operators: list[Operator],
    moe: RoutedExperts | None = None,
) -> Part:
    block, freeable, any_saves = BlockCost(), [], False
    by_operator = cost_model.job.framework.selective == "operators"
    size = split.element_bytes
    if moe:
        operators = [
            routing.as_dispatched(cost_model, layout, split, moe, each) if each.routed else each
            for each in operators
        ]
    for operator in operators:
        kernel, saved_bytes = operator.kernel, operator.saved_bytes
        launched = block.forward_launches
        if operator.routed and layout.cuda_graphs == "full":
            saved_bytes *= _STASH_ROOM
        if isinstance(kernel, Matmul):
            forward_s, backward_s = operator_times.matmul(cost_model, layout, split, operator, kernel, block)
            output_bytes = kernel.groups * kernel.m * kernel.n * size
            # By the experts' first matmul, the Trainer's stack has freed their outputs, which are as large.
            freed = operator.name == "expert_up" and cost_model.job.framework.trainer_losses
            if not (freed or operator.adapter):  # an adapter states its own
                gradient_bytes = output_bytes + kernel.groups * kernel.m * kernel.k * size
                block.scratch_bytes = max(block.scratch_bytes, operator.scratch_bytes, gradient_bytes)
            if operator.role == "column" and split.sequence_parallel and cost_model.job.framework.dtensor:
                saved_bytes *= split.tp  # DTensor keeps the gathered input
        elif isinstance(kernel, Scan):
            forward_s, backward_s = operator_times.scan(cost_model, split, kernel, block)
            block.scratch_bytes = max(block.scratch_bytes, operator.scratch_bytes)
            output_bytes = 0.0
        elif isinstance(kernel, Attend) and kernel.indexes:
            forward_s, backward_s = operator_times.index(cost_model, split, operator, kernel, block), 0.0
            block.scratch_bytes = max(block.scratch_bytes, operator.scratch_bytes)
            output_bytes = 0.0
        elif isinstance(kernel, Attend):
            forward_s, backward_s = operator_times.attention(cost_model, layout, split, kernel, block)
            output_bytes = split.tokens * kernel.heads * kernel.v_dim * size
            if layout.cp_mode == "a2a" and split.cp > 1:
                saved_bytes += output_bytes  # once by heads for the kernel, and once by tokens
        else:
            forward_s, backward_s = operator_times.elementwise(cost_model, operator, kernel, block)
            block.scratch_bytes = max(block.scratch_bytes, operator.scratch_bytes)
            output_bytes = 0.0
        if split.tp > 1 and operator.role in ("column", "row"):
            forward_s, backward_s = traffic.with_tp(
                cost_model, layout, split, operator, forward_s, backward_s, block
            )
        elif operator.role == "gather":
            forward_s, backward_s = traffic.with_gather(
                cost_model, split, operator, forward_s, backward_s, block
            )
        if operator.routed or not moe or split.portable:  # other code starts the shared experts first
            saves = bool(saved_bytes) or operator.frozen  # a frozen matmul still saves its weight
            any_saves |= saves
            block.after_saving_s = forward_s + (0 if saves else block.after_saving_s)
        if layout.objective == "dpo" and not operator.adapter:
            _add_reference(block, operator, forward_s, block.forward_launches - launched)
        block.forward_s += forward_s
        block.backward_s += backward_s
        block.saved_bytes += saved_bytes
        if operator.role == "expert":
            block.expert_parameters += operator.parameters
        else:
            block.dense_parameters += operator.parameters
        if by_operator:
            kept = (
                1.0
                if isinstance(kernel, Attend) and not kernel.indexes
                else 0.5
                if isinstance(kernel, Matmul)
                else 0.0
            )
            block.selective_s += (1 - kept) * forward_s
            block.selective_bytes += kept * output_bytes / (split.tp if operator.role == "row" else 1)
        elif operator.redone_by or operator.freed_by or operator.inside:
            freeable.append(_Freeable(operator, forward_s, saved_bytes))
        else:
            block.selective_bytes += saved_bytes
    return Part(block, freeable, any_saves)


def _add_reference(block: BlockCost, operator: Operator, forward_s: float, launches: float) -> None:
    """DPO runs the same operator again for the reference model, and saves nothing."""
    block.reference_s += forward_s
    block.reference_launches += launches
    if operator.role == "attention":
        block.attention_s += forward_s
    elif isinstance(operator.kernel, Matmul):
        block.matmul_s += forward_s
    else:
        block.small_s += forward_s
