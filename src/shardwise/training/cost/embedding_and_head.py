"""The cost of what comes before and after the layers: the embedding, the head and the loss."""

import math
from typing import NamedTuple

from shardwise.models.architecture import Model
from shardwise.models.blocks.block import Block
from shardwise.models.blocks.embedding_and_head import MtpMerge
from shardwise.models.kernels import Elementwise
from shardwise.models.operators import FP32_BYTES, Operator, Split
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.cost.adapted import adapted, unsaved_bytes
from shardwise.training.cost.blocks import price_block
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.host import host_bounded
from shardwise.training.cost.trainer_losses import piecewise_loss

_FUSED_LOGIT_BYTES = 6
_LOSS_LAUNCHES = 8
_NORM_BACKWARD_COPIES = 5  # in fp32, while autograd passes the final norm; a small vocabulary holds less
_ACCURACY_YEAR = 2025  # TRL began to log the accuracy of tokens, from the logits that any loss returns
_UNSHIFTED_YEAR = (
    2026  # until then transformers' loss or TRL's metrics made a shifted fp32 copy of the logits
)
_LOSS_PARTS = 8  # the chunked loss upcasts a chunk to fp32 in this many parts


class EmbeddingAndHead(NamedTuple):
    embedding: Cost
    head: Cost  # with the loss
    mtp: Cost  # what an MTP layer adds to an ordinary one
    logit_bytes: float  # see `LayerCosts`
    loss_bytes: float


def embedding_and_head(cost_model: CostModel, layout: Layout, split: Split) -> EmbeddingAndHead:
    job = cost_model.job
    model = job.padded_model(split.tp)
    chunked = _piecewise_head if job.framework.trainer_losses else _chunked_head
    head, logit_bytes, loss_bytes = (chunked if layout.chunk_loss else _head)(
        cost_model, layout, split, model
    )

    def price(block: Block) -> Cost:
        return price_outside_layers(cost_model, layout, split, _operators(job, layout, split, block))

    mtp = Cost()
    if model.mtp_layers:  # each reuses the head's weight, behind a norm of its own
        mtp = price(MtpMerge()).plus(head)
        mtp = mtp.but(dense_parameters=mtp.dense_parameters - model.vocab * model.hidden / split.tp)
    starting_s = cost_model.constants.micro_batch_s
    embedding = price(model.embedding)
    embedding = embedding.plus(
        Cost(forward_s=starting_s, host_s=starting_s, saved_bytes=-unsaved_bytes(job, layout, split))
    )
    if job.framework.trainer_losses and not split.fused and model.norm == "rms":
        norm_bytes = _NORM_BACKWARD_COPIES * split.tokens * model.hidden * FP32_BYTES
        loss_bytes = max(loss_bytes, norm_bytes - logit_bytes)
    return EmbeddingAndHead(embedding, head, mtp, logit_bytes, loss_bytes)


def price_outside_layers(
    cost_model: CostModel, layout: Layout, split: Split, operators: list[Operator]
) -> Cost:
    """The cost of operators outside the transformer layers, which are never recomputed."""
    return host_bounded(cost_model, [price_block(cost_model, layout, split, operators)], None)


def _operators(job: Job, layout: Layout, split: Split, block: Block) -> list[Operator]:
    return adapted(job, layout, split, block, block.operators(job.model.backbone, split))


def _head(cost_model: CostModel, layout: Layout, split: Split, model: Model) -> tuple[Cost, float, float]:
    """The cost of head and loss, the bytes saved for backward, and the other bytes held at the peak."""
    logits = split.tokens * model.vocab / split.tp
    held_bytes = moved_bytes = _bytes_a_logit(cost_model.job, layout)
    if split.tp > 1 and cost_model.job.framework.in_place_split_loss:
        held_bytes = min(held_bytes, 2 * FP32_BYTES + split.element_bytes % FP32_BYTES)
    saved_bytes = logits * FP32_BYTES
    loss = Operator(
        "loss", "pointwise", Elementwise(2 * logits * moved_bytes, _LOSS_LAUNCHES), 0, saved_bytes
    )
    cost = price_outside_layers(
        cost_model, layout, split, [*_operators(cost_model.job, layout, split, model.head), loss]
    )
    return cost, saved_bytes, logits * (held_bytes - FP32_BYTES)


def _chunked_head(
    cost_model: CostModel, layout: Layout, split: Split, model: Model
) -> tuple[Cost, float, float]:
    """As `_head`, for the chunked loss. It computes gradients in the forward pass, and keeps no logits."""
    positions = min(layout.chunk_size, split.seq_len / split.cp)
    piece, weights = (
        split._replace(seq_len=math.ceil(positions), cp=1),
        0 if layout.has_adapters else model.vocab * model.hidden,
    )
    logits, size = piece.tokens * model.vocab, split.element_bytes
    if size < FP32_BYTES:  # the softmax and the sum of the head's gradient need fp32 copies
        softmax_bytes, adding_bytes = 6 * FP32_BYTES + 6 * size, 2 * FP32_BYTES + size
        buffer_bytes = logits * (size + 2 * FP32_BYTES / _LOSS_PARTS)
        loss_bytes = weights * FP32_BYTES + max(0, buffer_bytes - weights * size)
    else:
        softmax_bytes, adding_bytes = 6 * FP32_BYTES + 2 * size, FP32_BYTES
        loss_bytes = logits * (size + FP32_BYTES / _LOSS_PARTS)
    loss_bytes += split.tokens * model.hidden * size  # the head's input
    small_s = cost_model.elementwise_s(logits * softmax_bytes, _LOSS_LAUNCHES * _LOSS_PARTS)
    small_s += cost_model.elementwise_s(weights * adding_bytes, _LOSS_PARTS)

    projection = _operators(cost_model.job, layout, piece, model.head)[1]._replace(saved_bytes=0)
    one = price_outside_layers(cost_model, layout, piece, [projection])
    one = one.but(forward_s=one.work_s + small_s, backward_s=0, weight_grad_s=0, small_s=small_s)
    norm = price_outside_layers(
        cost_model, layout, split, _operators(cost_model.job, layout, split, model.head)[:1]
    )
    kept_bytes = (weights + split.tokens * model.hidden) * size
    kept = Cost(saved_bytes=kept_bytes, selective_bytes=kept_bytes, full_bytes=kept_bytes)
    return one.times(split.tokens / piece.tokens).plus(norm).plus(kept), kept_bytes, loss_bytes


def _piecewise_head(
    cost_model: CostModel, layout: Layout, split: Split, model: Model
) -> tuple[Cost, float, float]:
    """As `_head`, for the chunked losses of the Trainer's stack."""
    norm, projection, *adapter = _operators(cost_model.job, layout, split, model.head)
    loss = piecewise_loss(cost_model.job, layout, split, projection)
    piece = price_block(cost_model, layout, split, loss.piece)
    if loss.repeats_matmul:
        again_s = price_block(cost_model, layout, split, loss.piece[:1]).forward_s
        piece.backward_s += again_s
        piece.matmul_s += again_s
        piece.backward_launches += 1
    sums = Operator("loss", "pointwise", Elementwise(0, loss.launches), saved_bytes=loss.saved_bytes)
    rest = price_outside_layers(cost_model, layout, split, [norm, *adapter, sums])
    cost = host_bounded(cost_model, [piece], None).times(loss.pieces).plus(rest)
    return cost, loss.saved_bytes, loss.passing_bytes


def _bytes_a_logit(job: Job, layout: Layout) -> float:
    """Bytes held for each logit at the loss's peak."""
    plain_bytes = job.framework.logit_bytes
    if layout.objective == "dpo":  # each model's fp32 logits, and their log-softmax
        return 4 * FP32_BYTES
    if layout.fused_loss or layout.fused_kernels:
        if job.framework.trainer_losses and job.year < _ACCURACY_YEAR:
            return 2 * FP32_BYTES  # the model widened its logits, and the loss took a shifted copy
        scored = job.framework.trainer_losses and _ACCURACY_YEAR <= job.year < _UNSHIFTED_YEAR
        return min(plain_bytes, _FUSED_LOGIT_BYTES) + (FP32_BYTES if scored else 0)
    if job.framework.trainer_losses and job.year < _UNSHIFTED_YEAR:
        return max(plain_bytes, 3 * FP32_BYTES + layout.element_bytes % FP32_BYTES)
    return plain_bytes
