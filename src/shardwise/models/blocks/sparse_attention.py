"""Attention to the few keys that a cheap indexer picks for each query.

DeepSeek Sparse Attention (DeepSeek-V3.2, arXiv 2512.02556) picks tokens, and MiniMax-M3 picks blocks of them.
"""

from shardwise.frozen import frozen
from shardwise.models.blocks.attention import Attention
from shardwise.models.blocks.block import Heads, KvCache
from shardwise.models.blocks.core_attention import rope
from shardwise.models.blocks.latent_attention import LatentAttention
from shardwise.models.kernels import Attend
from shardwise.models.operators import FP32_BYTES, Backbone, Operator, Split, normalize, projection

_INDEX_BYTES = 4


@frozen(kw_only=True)
class Indexer:
    """Scores every key with a few narrow heads that share it. tp does not split it, and its picks are final:
    no gradient flows through them.
    """

    heads: int
    head_dim: int

    def queries(self, backbone: Backbone, split: Split, q_rank: int) -> list[Operator]:
        """From the attention's low-rank queries, with a weight for each head."""
        width = self.heads * self.head_dim
        return [
            projection("index_queries", "linear", split.tokens, q_rank, width, False, 0),
            projection("index_weights", "linear", split.tokens, backbone.hidden, self.heads, False, 0),
            rope(split.tokens * width, split),
        ]

    def scores(self, split: Split, picks: float, stride: int = 1) -> Operator:
        """With the choice of the best. transformers computes every head's scores whole, in fp32."""
        shape = (self.heads, 1, self.head_dim, 0)
        kernel = Attend(
            split.batch / split.cp, split.seq_len, *shape, causal=not split.portable, stride=stride
        )
        scores = split.tokens * split.seq_len / stride
        scratch_bytes = scores * FP32_BYTES * (2 * self.heads if split.portable else 1)
        kept_bytes = split.tokens * min(picks, split.seq_len / stride) * _INDEX_BYTES
        return Operator("index_scores", "attention", kernel, 0, kept_bytes, scratch_bytes)


@frozen(kw_only=True)
class SparseLatentAttention(LatentAttention):
    mechanism = "sparse attention"

    top_k: int
    indexer: Indexer | None  # None in a layer that reuses the picks of an earlier one

    def operators(self, backbone: Backbone, split: Split) -> list[Operator]:
        *attending, out = LatentAttention.operators(self, backbone, split)
        if not self.indexer:
            return [*attending, out]
        dim, layer_norm = self.indexer.head_dim, backbone._replace(norm="layer", norm_bias=True)
        return [
            *attending,
            *self.indexer.queries(backbone, split, self.q_rank or backbone.hidden),
            projection("index_keys", "linear", split.tokens, backbone.hidden, dim, False, 0),
            normalize("index_norm", layer_norm, split, split.tokens, dim),
            self.indexer.scores(split, self.top_k),
            out,
        ]

    def core(self, split: Split) -> Attend:
        dims = (self.kv_rank + self.rope_dim, self.kv_rank)
        return LatentAttention.core(self, split)._replace(window=self.top_k, selected=True, latent_dims=dims)

    @property
    def attention(self) -> Heads:
        return super(SparseLatentAttention, self).attention._replace(selected=True)

    @property
    def kv_caches(self) -> tuple[KvCache, ...]:
        own = super(SparseLatentAttention, self).kv_caches
        return (*own, KvCache(1, self.indexer.head_dim, indexer=True, fp8=True)) if self.indexer else own


@frozen(kw_only=True)
class BlockSparseAttention(Attention):
    """Each KV head's queries pick their blocks, so tp deals out the indexer's heads with the KV heads."""

    mechanism = "block-sparse attention"

    top_blocks: int
    block_size: int
    indexer: Indexer

    def operators(self, backbone: Backbone, split: Split) -> list[Operator]:
        *attending, out = Attention.operators(self, backbone, split)
        tokens, dim = split.tokens, self.indexer.head_dim
        own = Indexer(heads=max(1, self.indexer.heads // split.tp), head_dim=dim)
        return [
            *attending,
            projection("index_queries", "linear", tokens, backbone.hidden, own.heads * dim, False, 0),
            projection("index_keys", "linear", tokens, backbone.hidden, dim, False, 0),
            normalize("index_norm", backbone, split, tokens * own.heads, dim),
            normalize("index_norm", backbone, split, tokens, dim),
            own.scores(split, own.heads * self.top_blocks),
            out,
        ]

    def core(self, split: Split) -> Attend:
        return Attention.core(self, split)._replace(window=self.top_blocks * self.block_size, selected=True)

    @property
    def attention(self) -> Heads:
        return super(BlockSparseAttention, self).attention._replace(selected=True)

    @property
    def kv_caches(self) -> tuple[KvCache, ...]:
        return (*super(BlockSparseAttention, self).kv_caches, KvCache(1, self.indexer.head_dim, indexer=True))
