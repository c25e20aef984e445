"""Multi-head and grouped-query attention (Ainslie et al., arXiv 2305.13245)."""

from dataclasses import replace
from typing import Literal, Self

from shardwise.frozen import frozen
from shardwise.models.blocks.block import Block, Heads, KvCache, stable_repr
from shardwise.models.blocks.core_attention import core_attention, rope
from shardwise.models.kernels import Attend, Elementwise
from shardwise.models.operators import (
    Backbone,
    Operator,
    Split,
    input_projection,
    normalize,
    output_projection,
)


@frozen(kw_only=True)
class Attention(Block):
    label = "attention"
    mixes_tokens = True

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # tokens that a query sees, itself included; None is all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "head", "full"] = "none"  # over one head, or over the whole projection
    rms_qk_norm: bool = False  # even where the model's other norms are layer norms
    sinks: bool = False  # one learned logit a head
    causal: bool = True
    chunked: bool = False  # the window is a fixed chunk of the sequence, and does not slide (Llama 4)
    v_dim: int | None = None  # if it is not head_dim
    # A sigmoid gate on the output, with a value for each channel or for each head (arXiv 2505.06708).
    gate: Literal["none", "channel", "head"] = "none"
    # Keys and values have a projection each, or one for both, or are those of an earlier layer.
    kv_source: Literal["own", "tied", "borrowed"] = "own"
    qk_gain: bool = True  # whether the norms of queries and keys have weights
    v_norm: bool = False  # without weights
    rope: bool = True  # False in a layer without positions, in a model that has RoPE

    def __repr__(self) -> str:
        return stable_repr(self, "causal")

    def operators(self, backbone: Backbone, split: Split) -> list[Operator]:
        tokens, dim, v_dim = split.tokens, self.head_dim, self.v_dim or self.head_dim
        heads, kv_heads = self.heads / split.tp, self.kv_heads / split.tp
        if split.spare_kv_ranks == "copy":
            kv_heads = max(1, kv_heads)
        kv_width = {"own": dim + v_dim, "tied": dim, "borrowed": 0}[self.kv_source]
        gates = {"none": 0, "channel": heads * v_dim, "head": heads}[self.gate]
        width = heads * dim + kv_heads * kv_width + gates
        qkv = input_projection("qkv", backbone, split, width, self.qkv_bias)
        unbiased = heads if self.qkv_bias and self.gate == "head" else 0
        operators = [qkv._replace(parameters=qkv.parameters - unbiased) if unbiased else qkv]
        if split.spare_kv_ranks == "gather" and kv_heads < 1:
            kv_heads, gathered_bytes = 1, tokens * width * split.tp * split.element_bytes
            joining = Elementwise(2 * gathered_bytes)
            operators.append(Operator("qkv_gather", "gather", joining, scratch_bytes=2 * gathered_bytes))
        new_heads = kv_heads if kv_width else 0
        operators += self._norms(backbone, split, heads, new_heads)
        if backbone.rope and self.rope:
            operators.append(rope(tokens * (heads + new_heads) * dim, split))
        operators += core_attention(backbone, self.core(split), split, sinks=heads if self.sinks else 0)
        if gates:  # it keeps the gate and the ungated output
            output_bytes = tokens * heads * v_dim * split.element_bytes
            kept_bytes = output_bytes + tokens * gates * split.element_bytes
            gating = Elementwise(output_bytes + kept_bytes, launches=1 if split.fused else 2)
            operators.append(Operator("output_gate", "pointwise", gating, saved_bytes=kept_bytes))
        out = output_projection("out", backbone, split.after_attention, heads * v_dim, self.out_bias)
        return [*operators, out]

    def core(self, split: Split) -> Attend:
        heads, kv_heads = self.heads / split.tp, max(self.kv_heads / split.tp, 1)
        dims = self.head_dim, self.v_dim or self.head_dim
        return Attend(
            split.batch / split.cp,
            split.seq_len,
            heads,
            kv_heads,
            *dims,
            self.window,
            self.causal,
            self.chunked,
        )

    def _norms(self, backbone: Backbone, split: Split, heads: float, kv_heads: float) -> list[Operator]:
        normed = backbone._replace(norm="rms", norm_bias=False) if self.rms_qk_norm else backbone
        tokens, dim, norms = split.tokens, self.head_dim, []
        for count in filter(None, (heads, kv_heads)):
            if self.qk_norm == "head":
                norms.append(normalize("qk_norm", normed, split, tokens * count, dim))
            elif self.qk_norm == "full":
                norms.append(normalize("qk_norm", normed, split, tokens, count * dim))
        if not self.qk_gain:
            norms = [each._replace(parameters=0) for each in norms]
        if self.v_norm and kv_heads:
            norms.append(normalize("v_norm", normed, split, tokens * kv_heads, dim)._replace(parameters=0))
        return norms

    @property
    def tp_sizes(self) -> dict[str, int]:
        return {f"the {self.heads} attention heads": self.heads}

    @property
    def attention(self) -> Heads:
        dims = self.head_dim, self.v_dim or self.head_dim
        return Heads(self.heads, self.kv_heads, *dims, self.window, self.sinks, self.qk_norm == "full")

    @property
    def kv_caches(self) -> tuple[KvCache, ...]:
        """Tied keys and values are both cached, since their norms and RoPE make them differ."""
        values = self.head_dim + (self.v_dim or self.head_dim)
        return (KvCache(self.kv_heads, values, self.window, borrowed=self.kv_source == "borrowed"),)

    def with_window(self, window: int | None) -> Self:
        return replace(self, window=window)
