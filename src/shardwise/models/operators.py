"""Operators: the steps of a block as one device runs them.

Time, memory, FLOPs and parameter counts all derive from a block's list of operators, so they cannot disagree.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from shardwise.models.kernels import Elementwise, Kernel, Matmul

FP32_BYTES = 4

Role = Literal[
    "column",  # a column-parallel projection; it gathers its input under sequence parallelism
    "row",  # a row-parallel projection; its output is summed over tp
    "gather",  # joins the tp ranks' parts of a projection's output
    "linear",  # a projection that needs no tp traffic of its own
    "expert",
    "router",
    "attention",
    "pointwise",
]


class Backbone(NamedTuple):
    """What all the blocks of a model share. `Model` explains the fields."""

    hidden: int
    norm: Literal["rms", "layer"] = "rms"
    norm_bias: bool = False
    rope: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    sdpa: bool = True
    capped_scores: bool = False


class Split(NamedTuple):
    """One micro-batch, and how a block's work on it is divided among devices."""

    batch: int = 1
    seq_len: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sequence_parallel: bool = False
    element_bytes: int = 2
    input_bytes: float = 2  # what a projection saves of each input element, with its share of the scales
    flash: bool = True
    fused: bool = True  # whether a norm or RoPE is one kernel, or PyTorch's several
    fused_activation: bool = True  # whether a gated activation is fused too, when `fused` is set
    portable: bool = False  # whether attention is that of a transformers model
    # With more tp ranks than KV heads, each rank holds a share of a head's weights, or a copy of them.
    # Megatron gathers the outputs of the shares.
    spare_kv_ranks: Literal["share", "gather", "copy"] = "share"
    # Whether a norm and the column-parallel projection after it are one module, as in Transformer Engine.
    norm_in_projection: bool = False
    # Whether attention's output projection keeps the kernel's own output, and not a copy in fewer bits.
    shares_attention_output: bool = False
    routing_imbalance: float = 1.0  # the busiest ep rank's token copies over the mean

    def resized(self, batch: int, seq_len: int, cp: int) -> "Split":
        """With these sizes, and with ep and etp 1. It is three times as quick as `_replace`."""
        return tuple.__new__(Split, (batch, seq_len, self.tp, cp, 1, 1) + self[6:])  # noqa: RUF005

    @property
    def tokens(self) -> float:
        """Tokens that pass through a device's projections."""
        return self.batch * self.seq_len / self.cp

    @property
    def own_tokens(self) -> float:
        """Tokens that a device holds between blocks."""
        tokens = self.batch * self.seq_len / self.cp
        return tokens / self.tp if self.sequence_parallel else tokens

    @property
    def after_attention(self) -> "Split":
        """As it is for an attention kernel and the projection of its output."""
        narrower = self.shares_attention_output and self.input_bytes != self.element_bytes
        return self._replace(input_bytes=self.element_bytes) if narrower else self


class Operator(NamedTuple):
    """One step of a block.

    `redone_by`, `freed_by` and `inside` name modules as Megatron's `--recompute-modules` does.
    """

    name: str
    role: Role
    kernel: Kernel
    parameters: float = 0  # on this device, without any adapter's
    saved_bytes: float = 0  # kept for backward
    scratch_bytes: float = 0  # bytes alive only during its backward, if its kernel's shape does not give them
    routed: bool = False  # it works on the copies of tokens that were sent to experts
    redone_by: str = ""  # the module whose recompute runs it again
    freed_by: str = ""  # the module whose recompute frees its saved bytes
    inside: tuple[str, ...] = ()  # the whole modules around it; recomputing one both redoes and frees it
    offloaded_by: str = ""  # the module, as `--offload-modules` names it, that sends its saved bytes away
    frozen: bool = False  # its weight has no gradient
    adapter: bool = False  # it is a step of a LoRA adapter, and so no part of DPO's reference model
    backward: Elementwise | None = None  # an elementwise operator's, if it is not much like its forward

    def within(self, module: str) -> "Operator":
        return self._replace(inside=(*self.inside, module))

    @property
    def redoers(self) -> tuple[str, ...]:
        """The modules whose recompute runs it again. Nested checkpoints each do."""
        return (self.redone_by, *self.inside)

    @property
    def freers(self) -> tuple[str, ...]:
        """The modules whose recompute frees its saved bytes."""
        return (self.freed_by, *self.inside)

    def is_freed(self, modules: Collection[str]) -> bool:
        return any(name in modules for name in self.freers)


def normalize(name: str, backbone: Backbone, split: Split, rows: float, width: float) -> Operator:
    elements, size = rows * width, split.element_bytes
    parameters = width * (2 if backbone.norm_bias else 1)
    if split.fused or backbone.norm == "layer":
        return Operator(name, "pointwise", Elementwise(2 * elements * size), parameters, elements * size)
    # Written out in PyTorch, an RMS norm works in fp32 and keeps both that copy and its own result.
    kernel = Elementwise(elements * (7 * FP32_BYTES + 4 * size), launches=7)
    return Operator(name, "pointwise", kernel, parameters, elements * (FP32_BYTES + size))


def projection(
    name: str, role: Role, rows: float, inputs: float, outputs: float, bias: bool, saved_bytes: float
) -> Operator:
    weights = (inputs + 1 if bias else inputs) * outputs
    return Operator(name, role, Matmul(rows, outputs, inputs), weights, saved_bytes)


def input_projection(name: str, backbone: Backbone, split: Split, outputs: float, bias: bool) -> Operator:
    """A block's column-parallel first projection, to so many outputs on this device."""
    return projection(
        name, "column", split.tokens, backbone.hidden, outputs, bias, input_bytes(backbone, split)
    )


def output_projection(name: str, backbone: Backbone, split: Split, inputs: float, bias: bool) -> Operator:
    """A block's row-parallel last projection, from so many inputs on this device."""
    saved_bytes = split.tokens * inputs * split.input_bytes
    return projection(name, "row", split.tokens, inputs, backbone.hidden, bias, saved_bytes)


def input_bytes(backbone: Backbone, split: Split) -> float:
    """What a block's first projection keeps of the block's input."""
    return split.own_tokens * backbone.hidden * split.input_bytes
