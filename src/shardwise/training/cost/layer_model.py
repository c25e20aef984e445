"""The cost of each of a model's layers under one parallel config."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import fsum

from shardwise.models.operators import Split
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import Scope
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.blocks import Part
from shardwise.training.cost.branches import SIZES, BranchModel
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import CostModel, split_of
from shardwise.training.cost.embedding_and_head import embedding_and_head
from shardwise.training.cost.host import host_bounded
from shardwise.training.cost.layers import LayerCosts, Offload
from shardwise.training.cost.memory_features import in_slices, with_offload
from shardwise.training.cost.offload import offloaded_modules, without_layers, without_modules

_ONLY_IN_LAYERS = ("cp_mode", "recompute_modules", "activation_offload", "offload_modules", "chunk_mbs")
_EMBEDDING_AND_HEAD = Scope("job", "layers", "features", less=(*SIZES, *_ONLY_IN_LAYERS))


class LayerModel:
    """Prices a job's layers, caching each block's cost across the layouts that shard it the same way."""

    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._embedding_and_head = _EMBEDDING_AND_HEAD.memoize(partial(embedding_and_head, cost_model))
        model = cost_model.job.model
        kinds = {layer: index for index, layer in enumerate(model.layer_counts)}
        self._kind_of = tuple(kinds[layer] for layer in model.layers)
        self._counts = tuple(model.layer_counts.values())
        # A branch is one block with its norms. Each distinct branch is priced once, and layers index them.
        branches = [[replace(layer, blocks=(block,)) for block in layer.blocks] for layer in kinds]
        self._mtp = kinds.get(model.mtp_layer, len(kinds)) if model.mtp_layers else 0
        if self._mtp == len(kinds):  # it is a kind of its own, which follows the others
            branches.append([replace(model.mtp_layer, blocks=(block,)) for block in model.mtp_layer.blocks])
        distinct = list(dict.fromkeys(chain.from_iterable(branches)))
        self._branches_of = [[distinct.index(each) for each in own] for own in branches]
        self._branches = [BranchModel(cost_model, each) for each in distinct]
        used = [*self._kind_of, *[self._mtp] * model.mtp_layers]
        repeats = Counter(index for kind in used for index in self._branches_of[kind])
        self._repeats = [repeats[index] for index in range(len(distinct))]

    def share_blocks(self, other: "LayerModel") -> None:
        """Reuse the prices of the same model's blocks, from a cluster where they are the same."""
        self._branches, self._embedding_and_head = other._branches, other._embedding_and_head

    def mixing_s(self, layout: Layout) -> float:
        """One micro-batch's time in all the blocks that mix tokens, such as attention."""
        split = split_of(self._cost_model.job, layout)
        return fsum(
            count * branch.unrouted(layout, split)[0].sums.work_s
            for branch, count in zip(self._branches, self._repeats, strict=True)
            if branch.block.mixes_tokens and not branch.moe
        )

    def unrouted_s(self, layout: Layout) -> float:
        """The device's time for one micro-batch in all that does not depend on ep and etp."""
        split = split_of(self._cost_model.job, layout)
        first, last, mtp, *_ = self._embedding_and_head(layout, _outside(layout, split))
        time_s = first.work_s + last.work_s + self._cost_model.job.model.mtp_layers * mtp.work_s
        return time_s + fsum(
            count * part.sums.work_s
            for branch, count in zip(self._branches, self._repeats, strict=True)
            for part in branch.unrouted(layout, split)
        )

    def routed(self, layout: Layout, split: Split) -> list[tuple[int, Part, BlockCost]]:
        """For each kind of MoE block, how many there are and its `BranchModel.routed`."""
        pairs = zip(self._branches, self._repeats, strict=True)
        return [(count, *branch.routed(layout, split)) for branch, count in pairs if branch.moe]

    def costs(self, layout: Layout, seq_len: int = 0) -> LayerCosts:
        """At the job's length, unless another is given."""
        job = self._cost_model.job
        model, whole = job.model, split_of(job, layout, seq_len)
        split = (
            whole._replace(batch=layout.chunk_mbs * layout.sequences_a_sample) if layout.chunk_mbs else whole
        )
        slices, input_bytes = (
            whole.batch / split.batch,
            split.own_tokens * model.stream_width * split.element_bytes,
        )
        modules = job.recomputed_modules(layout)
        branches = [branch.cost(layout, split, modules) for branch in self._branches]
        layers = [[branches[index] for index in own] for own in self._branches_of]
        kinds = tuple([host_bounded(self._cost_model, blocks, input_bytes) for blocks in layers])
        offloads: tuple[Offload, ...] = ()
        mtp_kinds = kinds  # the MTP layers keep their activations
        if layout.activation_offload and not job.framework.takes_features:
            kinds, offloads = zip(*self._offloaded(layout, split, layers, kinds), strict=True)
        elif layout.activation_offload or layout.router_aux_loss_coef:
            kinds = tuple(
                with_offload(self._cost_model, layout, split, *each)
                for each in zip((*model.layer_counts, model.mtp_layer), kinds, strict=False)
            )
        if layout.chunk_mbs:
            kinds = tuple(
                in_slices(self._cost_model, kind, slices, input_bytes, split.element_bytes) for kind in kinds
            )
        first, last, mtp, logit_bytes, loss_bytes = self._embedding_and_head(layout, _outside(layout, whole))
        vocab_parameters = job.padded_vocab(split.tp) * model.hidden / split.tp
        for _ in range(model.mtp_layers):
            last = last.plus(mtp).plus((mtp_kinds if offloads else kinds)[self._mtp])
        if model.mtp_layers and not model.tied_embeddings:  # MTP layers need a copy of the embedding
            last = last.plus(Cost(dense_parameters=vocab_parameters))
        return LayerCosts(
            kinds=kinds[: len(self._counts)],
            counts=self._counts,
            kind_of=self._kind_of,
            first=first,
            last=last,
            shared_parameters=vocab_parameters if model.tied_embeddings or model.mtp_layers else 0,
            embedding_parameters=vocab_parameters,
            slices=slices,
            scratch_bytes=max(branch.scratch_bytes for branch in branches),
            logit_bytes=logit_bytes * (1 + model.mtp_layers),
            loss_bytes=loss_bytes,
            weight_grad_bytes=max([fsum([branch.weight_bytes for branch in layer]) for layer in layers]),
            input_bytes=slices * input_bytes,
            boundary_bytes=slices * input_bytes,
            offloads=offloads,
        )

    def _offloaded(
        self, layout: Layout, split: Split, blocks: Sequence[Sequence[BlockCost]], kinds: Sequence[Cost]
    ) -> list[tuple[Cost, Offload]]:
        cost_model = self._cost_model
        layers = zip(cost_model.job.model.layer_counts, blocks, kinds, strict=False)
        if offloaded_modules(cost_model, layout):
            return [without_modules(cost_model, layout, split, *each) for each in layers]
        return [without_layers(cost_model, layout, cost) for _, _, cost in layers]


def _outside(layout: Layout, split: Split) -> Split:
    """The split as the embedding and the head see it. Only a chunked loss tells sequences apart."""
    tokens, cp = split.batch * split.seq_len, split.cp
    if layout.chunk_loss or tokens % cp:
        return split.resized(split.batch, split.seq_len, cp)
    return split.resized(1, tokens // cp, 1)
