"""What each layer of a model costs under one cut, and the sums over a pipeline's chunks."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

from shardwise.costs.constants import NEWEST_YEAR
from shardwise.costs.kernels import soft_max
from shardwise.models.architecture import Moe
from shardwise.models.kernels import Stream
from shardwise.models.operators import (
    FP32_BYTES,
    Operator,
    Split,
    attention_block,
    embedding_block,
    head_block,
    mlp_block,
    mtp_block,
)
from shardwise.training.balance import Weights, weigh
from shardwise.training.blocks import Block, Machine, price_block, split_of
from shardwise.training.layout import Layout

_FUSED_LOGIT_BYTES = 6
_LOSS_FUSED_A_YEAR_AGO = 0.5


class Cost(NamedTuple):
    """One micro-batch through some layers on one device. Every field adds up over layers."""

    forward_s: float = 0
    backward_s: float = 0
    weight_grad_s: float = 0
    selective_s: float = 0  # what each kind of recompute adds to backward
    full_s: float = 0
    saved_bytes: float = 0
    selective_bytes: float = 0  # what each kind of recompute leaves saved
    full_bytes: float = 0
    dense_parameters: float = 0
    expert_parameters: float = 0
    matmul_s: float = 0  # from here on: forward and backward together, by kind
    attention_s: float = 0
    small_s: float = 0
    host_s: float = 0
    tp_s: float = 0
    cp_s: float = 0
    ep_s: float = 0

    @property
    def work_s(self) -> float:
        return self.forward_s + self.backward_s

    def plus(self, other: "Cost") -> "Cost":
        return Cost._make(map(add, self, other))


@dataclass(frozen=True)
class LayerCosts:
    """A model's costs under one cut: one choice of tp, cp, ep, etp, their switches and the micro-batch."""

    kinds: tuple[Cost, ...]  # of each distinct layer
    counts: tuple[int, ...]  # of each
    kind_of: tuple[int, ...]  # for each layer
    first: Cost  # the embedding
    last: Cost  # the MTP layers, the head and the loss
    shared_parameters: float  # counted in both ends, though a stage that has both holds them once
    embedding_parameters: float
    scratch_bytes: float  # gradients alive inside a layer's backward
    logit_bytes: float  # the part of `last` that the loss saves
    loss_bytes: float  # alive only while the loss is computed
    weight_grad_bytes: float  # 16-bit gradients of one layer's weights
    boundary_bytes: float  # what a stage sends to the next

    @cached_property
    def whole(self) -> Cost:
        """All layers and both ends."""
        weighted = (
            [count * value for value in kind] for kind, count in zip(self.kinds, self.counts, strict=True)
        )
        return Cost._make(map(sum, zip(self.first, self.last, *weighted, strict=True)))

    @cached_property
    def commonest_count(self) -> int:
        return max(self.counts)

    @cached_property
    def commonest(self) -> Cost:
        """The kind of layer that the model has most of."""
        return self.kinds[self.counts.index(self.commonest_count)]

    @cached_property
    def weights(self) -> dict[str, Weights]:
        """The layers' and ends' relative times under each kind of recompute."""
        times_s = {
            kind: [
                cost.work_s + getattr(cost, f"{kind}_s", 0) for cost in (self.first, self.last, *self.kinds)
            ]
            for kind in ("none", "selective", "full")
        }
        return {
            kind: weigh(self.kind_of, kinds, first, last) for kind, (first, last, *kinds) in times_s.items()
        }

    @cached_property
    def _running(self) -> dict[str, list[float]]:
        return {}

    def running(self, name: str) -> list[float]:
        """A field's sum over the first 0, 1, 2... layers."""
        if name not in self._running:
            values = [getattr(kind, name) for kind in self.kinds]
            self._running[name] = list(accumulate(map(values.__getitem__, self.kind_of), initial=0.0))
        return self._running[name]

    def by_chunk(self, name: str, stage_layers: tuple[int, ...]) -> list[float]:
        """A field's sum over each chunk, the ends included."""
        running = self.running(name)
        sums = [running[end] - running[start] for start, end in pairwise(accumulate(stage_layers, initial=0))]
        sums[0] += getattr(self.first, name)
        sums[-1] += getattr(self.last, name)
        return sums

    def redone_s(self, layout: Layout) -> list[float]:
        """Each chunk's recompute time."""
        if layout.recompute == "none":
            return [0.0] * len(layout.stage_layers)
        if layout.recompute_layers is None:
            return self.by_chunk(f"{layout.recompute}_s", layout.stage_layers)
        return self._over_recomputed("full_s", layout)

    def kept_bytes(self, layout: Layout) -> list[float]:
        """What each chunk saves of one micro-batch."""
        if layout.recompute != "none" and layout.recompute_layers is None:
            return self.by_chunk(f"{layout.recompute}_bytes", layout.stage_layers)
        saved = self.by_chunk("saved_bytes", layout.stage_layers)
        if layout.recompute == "none":
            return saved
        before, after = (self._over_recomputed(name, layout) for name in ("saved_bytes", "full_bytes"))
        return [whole - freed + kept for whole, freed, kept in zip(saved, before, after, strict=True)]

    def _over_recomputed(self, name: str, layout: Layout) -> list[float]:
        running, starts = self.running(name), accumulate(layout.stage_layers, initial=0)
        return [
            running[start + count] - running[start]
            for start, count in zip(starts, layout.recomputed(), strict=False)
        ]


def _switches(layout: Layout) -> Hashable:
    """What a block's cost depends on beyond its `Split`."""
    return layout.tp_overlap, layout.precision, layout.compile


class LayerPricer:
    """Prices a job's layers, and remembers each block for the layouts that cut it alike."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._blocks: dict[Hashable, Block] = {}
        self._ends: dict[Hashable, tuple[Cost, Cost, Cost, float]] = {}
        kinds = {layer: index for index, layer in enumerate(machine.job.layer_kinds)}
        self._kind_of = tuple(kinds[layer] for layer in machine.job.model.layers)
        self._counts = tuple(map(self._kind_of.count, kinds.values()))

    def attention_s(self, layout: Layout) -> float:
        """One micro-batch's time in all the attention blocks."""
        split = split_of(self._machine.job, layout)
        blocks = (
            self._attention(layout, split, index) for index in range(len(self._machine.job.layer_kinds))
        )
        return sum(
            (block.forward_s + block.backward_s) * count
            for block, count in zip(blocks, self._counts, strict=True)
        )

    def costs(self, layout: Layout) -> LayerCosts:
        job = self._machine.job
        model, split = job.model, split_of(job, layout)
        dense, switches = split._replace(ep=1, etp=1), _switches(layout)
        input_bytes = split.own_tokens * model.hidden * split.element_bytes
        layers = [
            (self._attention(layout, dense, index), self._mlp(layout, split, index))
            for index in range(len(job.layer_kinds))
        ]
        kinds = tuple(self._cost(blocks, input_bytes) for blocks in layers)
        if (dense, switches) not in self._ends:
            self._ends[dense, switches] = self._price_ends(layout, dense)
        first, last, draft, logits = self._ends[dense, switches]
        vocab_parameters = job.padded_vocab(split.tp) * model.hidden / split.tp
        for _ in range(model.mtp_layers):
            last = last.plus(draft).plus(kinds[self._kind_of[-1]])
        if model.mtp_layers:  # they look the next token up in a copy of the embedding
            last = last._replace(
                dense_parameters=last.dense_parameters + vocab_parameters * (not model.tied_embeddings)
            )
        return LayerCosts(
            kinds=kinds,
            counts=self._counts,
            kind_of=self._kind_of,
            first=first,
            last=last,
            shared_parameters=vocab_parameters if model.tied_embeddings or model.mtp_layers else 0,
            embedding_parameters=vocab_parameters,
            scratch_bytes=max(block.scratch_bytes for blocks in layers for block in blocks),
            logit_bytes=logits * FP32_BYTES * (1 + model.mtp_layers),
            loss_bytes=logits * (self._logit_bytes(layout) - FP32_BYTES),
            weight_grad_bytes=max(attention.weight_bytes + mlp.weight_bytes for attention, mlp in layers),
            boundary_bytes=input_bytes,
        )

    def _attention(self, layout: Layout, split: Split, index: int) -> Block:
        job, split = self._machine.job, split._replace(ep=1, etp=1)
        key = ("attention", index, split, layout.cp_mode, _switches(layout))
        if key not in self._blocks:
            operators = attention_block(job.model, job.layer_kinds[index], split)
            self._blocks[key] = price_block(self._machine, layout, split, operators)
        return self._blocks[key]

    def _mlp(self, layout: Layout, split: Split, index: int) -> Block:
        """An MLP sees only tokens, however the micro-batch and cp make them up."""
        job = self._machine.job
        layer = job.layer_kinds[index]
        moe = layer.mlp if isinstance(layer.mlp, Moe) else None
        ep, etp = (split.ep, split.etp) if moe else (1, 1)
        split = split._replace(batch=1, seq_len=math.ceil(split.tokens), cp=1, ep=ep, etp=etp)
        key = (index, split, moe and layout.dispatcher, _switches(layout))
        if key not in self._blocks:
            self._blocks[key] = price_block(
                self._machine, layout, split, mlp_block(job.model, layer, split), moe
            )
        return self._blocks[key]

    def _price_ends(self, layout: Layout, split: Split) -> tuple[Cost, Cost, Cost, float]:
        """The embedding; the head with the loss; an MTP layer's own parts; and how many logits there are."""
        machine, job = self._machine, self._machine.job
        model = replace(job.model, vocab=job.padded_vocab(split.tp))
        logits = split.tokens * model.vocab / split.tp
        loss = Operator(
            "loss", "pointwise", Stream(2 * logits * self._logit_bytes(layout), 8), 0, logits * FP32_BYTES
        )
        head = [*head_block(model, split), loss]
        draft = [
            *mtp_block(model, split),
            *(op._replace(parameters=0) if op.name == "head" else op for op in head),
        ]
        first, last, extra = (
            self._cost((price_block(machine, layout, split, operators),), None)
            for operators in (embedding_block(model, split), head, draft if model.mtp_layers else [])
        )
        return first, last, extra, logits

    def _logit_bytes(self, layout: Layout) -> float:
        """Each year, compiled jobs have fused more of the loss too."""
        job = self._machine.job
        fused_share = job.model.fused_loss or layout.compile * _LOSS_FUSED_A_YEAR_AGO ** max(
            0, NEWEST_YEAR - job.year
        )
        return job.framework.logit_bytes - fused_share * max(
            0, job.framework.logit_bytes - _FUSED_LOGIT_BYTES
        )

    def _cost(self, blocks: tuple[Block, ...], input_bytes: float | None) -> Cost:
        """Blocks as one cost, bounded by the host. Without `input_bytes` they are never recomputed."""
        one, other = blocks if len(blocks) == 2 else (blocks[0], Block())
        launch_s = self._machine.constants.launch_s
        out_s, back_s = one.forward_s + other.forward_s, one.backward_s + other.backward_s
        forward_s = soft_max(out_s, launch_s * (one.forward_launches + other.forward_launches))
        backward_s = soft_max(back_s, launch_s * (one.backward_launches + other.backward_launches))
        saved_bytes = one.saved_bytes + other.saved_bytes
        selective_s = full_s = 0.0
        selective_bytes = full_bytes = saved_bytes
        if input_bytes is not None:
            selective_s, full_s = (one.selective_s + other.selective_s) * forward_s / out_s, forward_s
            selective_bytes, full_bytes = one.selective_bytes + other.selective_bytes, input_bytes
            if self._machine.job.framework.selective == "operators":
                selective_bytes += input_bytes
        return Cost(
            forward_s,
            backward_s,
            one.weight_grad_s + other.weight_grad_s,
            selective_s,
            full_s,
            saved_bytes,
            selective_bytes,
            full_bytes,
            one.dense_parameters + other.dense_parameters,
            one.expert_parameters + other.expert_parameters,
            one.matmul_s + other.matmul_s,
            one.attention_s + other.attention_s,
            one.small_s + other.small_s,
            one.host_s + other.host_s + forward_s - out_s + backward_s - back_s,
            one.tp_s + other.tp_s,
            one.cp_s + other.cp_s,
            one.ep_s + other.ep_s,
        )
