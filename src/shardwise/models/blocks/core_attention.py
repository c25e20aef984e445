"""The operators that every kind of softmax attention shares: RoPE, and the step from queries to outputs."""

from shardwise.models.kernels import Attend, Elementwise, Kernel, Matmul
from shardwise.models.operators import FP32_BYTES, Backbone, Operator, Split

CORE_ATTENTION = "core_attn"


def rope(elements: float, split: Split) -> Operator:
    passes, launches = (2, 2) if split.fused else (10, 10)
    return Operator("rope", "pointwise", Elementwise(passes * elements * split.element_bytes, launches))


def core_attention(backbone: Backbone, core: Attend, split: Split, sinks: float) -> list[Operator]:
    """The attention itself, after an operator that only holds its inputs."""
    size, queries = split.element_bytes, split.tokens * core.heads
    slides = core.causal and (core.window or core.seq_len) < core.seq_len
    masked = slides and split.portable and backbone.sdpa
    # Unfused attention repeats keys for each head, and so does transformers under a mask.
    kv_heads = core.kv_heads if split.flash and not masked else core.heads
    qkv_bytes = (queries * core.qk_dim + split.tokens * kv_heads * (core.qk_dim + core.v_dim)) * size
    if split.portable:  # transformers has no sparse kernel
        core = core._replace(latent_dims=None)
    elif core.latent_dims and split.flash:  # the queries and the outputs have the latent widths
        qkv_bytes = (queries * sum(core.latent_dims) + split.tokens * core.latent_dims[0]) * size
    nothing = Elementwise(0, launches=0)
    inputs = Operator("attention_inputs", "pointwise", nothing, sinks, qkv_bytes, offloaded_by=CORE_ATTENTION)
    if not split.flash:
        return [inputs, *_unfused(backbone, core, split, bool(sinks))]
    # The output projection shares the kernel's output, unless it keeps a copy in fewer bits.
    output_bytes = queries * core.v_dim * size if split.after_attention.input_bytes < size else 0
    saved_bytes = queries * FP32_BYTES + output_bytes
    if masked:  # PyTorch's attention has no window, so it computes every score and adds a mask
        core = core._replace(window=None, causal=False, chunked=False)
        if split.tp * split.cp == 1:  # our trainer's split layers share one mask
            saved_bytes += split.batch * split.seq_len**2 * size
    return [inputs, _core(core, saved_bytes)]


def _unfused(backbone: Backbone, core: Attend, split: Split, sinks: bool) -> list[Operator]:
    size, queries = split.element_bytes, split.tokens * core.heads
    rows, groups = split.seq_len / split.cp, max(1, round(split.batch * core.heads))
    keys = split.seq_len / core.stride if core.causal else core.mean_keys
    scores = queries * keys
    read = 0.5 if core.causal and not split.portable else 1  # Megatron's softmax skips the masked scores
    operators = [
        _core(Matmul(rows, keys, core.qk_dim, groups)),
        _eager_softmax(backbone, scores, size, sinks)
        if split.portable and not split.fused
        else _core(Elementwise((1 + read) * scores * size), scores * size),
        _core(Matmul(rows, core.v_dim, keys, groups)),
        _core(Elementwise(2 * queries * core.v_dim * size)),
    ]
    if backbone.attention_dropout:
        operators.append(_core(Elementwise(scores * (2 * size + 1)), scores * (size + 1)))
    return operators


def _eager_softmax(backbone: Backbone, scores: float, size: int, sinks: bool) -> Operator:
    """From scores to probabilities as transformers 5.27 does it, with a kernel for each step."""
    passes, saved_bytes = 2, 0  # the scale and the mask
    if backbone.capped_scores:
        passes, saved_bytes = passes + 3, size
    if sinks:  # they are joined on, and the largest score is taken off; the softmax keeps the scores' type
        kernel = Elementwise(2 * scores * size * (passes + 4), passes + 4)
        return _core(kernel, scores * (saved_bytes + size), 3 * scores * size)
    cast_bytes = size if size < FP32_BYTES else 0
    moved_bytes = 2 * (passes * size + FP32_BYTES) + (2 * (size + FP32_BYTES) if cast_bytes else 0)
    saved_bytes += FP32_BYTES + (0 if backbone.attention_dropout else cast_bytes)
    kernel = Elementwise(scores * moved_bytes, passes + (3 if cast_bytes else 1))
    return _core(kernel, scores * saved_bytes, scores * (2 * FP32_BYTES - cast_bytes))


def _core(kernel: Kernel, saved_bytes: float = 0, scratch_bytes: float = 0) -> Operator:
    return Operator(
        "core",
        "attention",
        kernel,
        0,
        saved_bytes,
        scratch_bytes,
        redone_by=CORE_ATTENTION,
        freed_by=CORE_ATTENTION,
        offloaded_by=CORE_ATTENTION,
    )
