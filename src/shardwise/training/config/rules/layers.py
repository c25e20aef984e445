"""The rules on the job, and on tensor, context and expert parallelism within a layer."""

from collections.abc import Iterator

from shardwise.models.blocks.block import Heads
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.rules.framework_rules import own_violations, unsupported
from shardwise.training.config.rules.messages import (
    either,
    missing_parallelism,
)
from shardwise.training.config.rules.modules import module_violations

_DISPATCH_LIBRARIES = {"deepep": "DeepEP", "hybridep": "HybridEP"}


def job_violations(job: Job, layout: Layout) -> Iterator[str]:
    """Violations that no parallel config avoids: the precision, the sequence length and the features."""
    device, model, framework = job.cluster.device, job.model, job.framework
    if layout.precision == "fp8" and not device.fp8_tflops:
        yield f"{device.name} has no fp8 arithmetic; use --precision {'bf16' if device.has_bf16 else 'fp16'}."
    if layout.precision in ("mxfp8", "nvfp4"):
        yield from _block_scaling_violations(job, layout.precision)
    if layout.precision == "bf16" and not device.has_bf16:
        yield f"{device.name} has no bf16 arithmetic; use --precision fp16."
    if layout.attention == "flash" and not job.has_fused_attention:
        yield f"{framework.name} has no flash attention on {device.name}; use --attention unfused."
    if model.positions == "learned" and job.seq_len > (model.max_positions or 0):
        yield f"seq_len is {job.seq_len}, but {model.name} has {model.max_positions} learned positions."
    yield from unsupported(job, layout, "job", "features")
    if layout.router_aux_loss_coef and not model.moe:
        yield f"router_aux_loss_coef is set, but {model.name} has no experts; leave it at 0."
    if layout.param_dtype == "bf16" and layout.precision in ("fp16", "fp32"):
        yield f"bf16 weights cannot be trained under {layout.precision}; leave param_dtype unset."
    wide = framework.fp32_weights and layout.param_dtype == "fp32" and layout.sharding == "fsdp"
    if layout.grad_dtype == "bf16" and (wide or layout.precision in ("fp16", "fp32")):
        yield f"{framework.name} cannot keep bf16 gradients under {layout.precision}; leave grad_dtype unset."
    if layout.precision == "fp32" and layout.attention == "flash" and not framework.portable_attention:
        yield "flash attention has no fp32 kernel; use --attention unfused."


def _block_scaling_violations(job: Job, precision: str) -> Iterator[str]:
    """Scales for small blocks of a matrix came to tensor cores together with fp4."""
    device, framework = job.cluster.device, job.framework
    instead = "fp8" if device.fp8_tflops else "bf16" if device.has_bf16 else "fp16"
    if not (device.fp8_tflops and device.fp4_tflops):
        yield f"{device.name} has no {precision} arithmetic; use --precision {instead}."
    elif device.device_class not in framework.block_scaled.get(precision, ()):
        yield f"{framework.name} has no {precision} kernels for {device.name}; use --precision {instead}."


def layer_violations(job: Job, layout: Layout) -> Iterator[str]:
    """How one layer is parallelized: tp, cp, ep, etp and their switches."""
    framework, tp = job.framework, layout.tp
    for name, ranks in (("tp", tp), ("cp", layout.cp)):
        if ranks > 1 and name not in framework.parallelism:
            yield missing_parallelism(job, name, ranks)
    yield from width_violations(job, tp)
    yield from own_violations(job, layout, "tp")
    if (vision := job.vision) and not vision.devices and tp % (vision.tp or 1):
        yield f"on the first stage vision_tp {vision.tp} must divide tp {tp}; or set --vision-devices."
    if layout.sequence_parallel and job.seq_len % (tp * layout.cp):
        yield f"sequence_parallel needs tp {tp} * cp {layout.cp} to divide seq_len {job.seq_len}."
    yield from unsupported(job, layout, "layers")
    yield from module_violations(job, layout)
    if layout.tp_overlap and not job.cluster.device.is_accelerator:
        yield "a CPU cannot overlap tp traffic; leave tp_overlap off."
    yield from own_violations(job, layout, "tp_overlap")
    if layout.tp_overlap and not layout.sequence_parallel:
        yield "tp_overlap needs sequence_parallel."
    if layout.chunk_loss and tp > 1:
        yield f"chunk_loss needs the whole head, but tp {tp} splits it, and the logits with it; choose one."
    if layout.cp > 1:
        yield from _context_violations(job, layout)
    yield from expert_violations(job, layout)


def width_violations(job: Job, tp: int) -> Iterator[str]:
    """Those of the `layer_violations` that tp alone causes."""
    for block in job.model.blocks:
        for words, size in block.tp_sizes.items():
            if size % tp:
                yield f"tp {tp} does not divide {words} of {job.model.name}."
        if (attention := block.attention) and attention.kv_heads % tp and not block.kv_caches[0].latent:
            yield from _kv_head_violations(job, attention, tp)


def length_violations(job: Job, cp: int) -> Iterator[str]:
    """Those that cp alone causes."""
    if cp > 1 and job.seq_len % (2 * cp):
        yield f"cp {cp} cuts a sequence into {2 * cp} pieces, which does not divide seq_len {job.seq_len}."


def _kv_head_violations(job: Job, attention: Heads, tp: int) -> Iterator[str]:
    """For a tp that does not divide the KV heads. Megatron 0.16 lets several ranks share one."""
    since, heads = (
        job.framework.shares_kv_heads_since,
        f"the {attention.kv_heads} KV heads of {job.model.name}",
    )
    width = attention.heads * attention.qk_dim + attention.kv_heads * (attention.qk_dim + attention.v_dim)
    if not job.shares_kv_heads:
        in_newer_release = since and tp % attention.kv_heads == 0
        advice = (
            f"; {job.framework.name} takes a multiple of them from --year {since}" if in_newer_release else ""
        )
        yield f"tp {tp} does not divide {heads}{advice}."
    elif tp % attention.kv_heads:
        yield f"tp {tp} does not divide {heads}, and is not a multiple of them."
    elif width % tp:
        yield f"tp {tp} does not divide the {width} outputs of the QKV projection of {job.model.name}."


def _context_violations(job: Job, layout: Layout) -> Iterator[str]:
    framework, tp, cp = job.framework, layout.tp, layout.cp
    if layout.cp_mode not in framework.cp_modes:
        yield f"{framework.name} has no cp_mode {layout.cp_mode}; use {either(framework.cp_modes)}."
    if layout.cp_mode == "ring" and not job.cluster.device.is_accelerator:
        yield "ring cp has no kernel for a CPU; use cp_mode a2a."
    yield from length_violations(job, cp)
    if layout.attention != "flash" and not (framework.portable_attention and layout.cp_mode == "a2a"):
        yield f"cp {cp} needs flash attention."
    if job.model.positions == "alibi" and not framework.ring_alibi:
        yield f"cp {cp} does not work with the ALiBi positions of {job.model.name}."
    elif job.model.positions == "alibi" and layout.cp_mode != "ring":
        yield f"a2a cp does not work with the ALiBi positions of {job.model.name}; use cp_mode ring."
    yield from own_violations(job, layout, "cp")
    for block in job.model.blocks:
        for words, size in block.cp_sizes.items():
            if size % (tp * cp):
                yield f"tp {tp} * cp {cp} does not divide {words} of {job.model.name}."
    own, other = _ring_faults, _a2a_faults
    if layout.cp_mode != "ring":
        own, other = other, own
    for fault in own(job, layout):
        if next(other(job, layout), None):
            yield f"{fault}; neither cp_mode runs this, so lower cp."
        else:
            yield f"{fault}; use cp_mode {'a2a' if layout.cp_mode == 'ring' else 'ring'}."


def _ring_faults(job: Job, layout: Layout) -> Iterator[str]:
    for attention in job.model.attentions:
        if (attention.window or job.seq_len) < job.seq_len or attention.sinks:
            yield f"ring cp cannot run the sliding windows or sinks of {job.model.name}"


def _a2a_faults(job: Job, layout: Layout) -> Iterator[str]:
    tp, cp = layout.tp, layout.cp
    for attention in job.model.attentions:
        if attention.selected:
            yield f"a2a cp cannot run the sparse attention of {job.model.name}"
        elif attention.heads % (tp * cp):
            yield f"a2a needs tp {tp} * cp {cp} to divide the {attention.heads} attention heads"
        elif attention.kv_heads % (tp * cp) and not job.framework.repeats_kv_heads:
            yield f"a2a needs tp {tp} * cp {cp} to divide the {attention.kv_heads} KV heads"


def expert_violations(job: Job, layout: Layout) -> Iterator[str]:
    """How the experts are divided: ep, etp and the dispatcher."""
    moe, tp, ep, etp = job.model.moe, layout.tp, layout.ep, layout.etp
    if ep > 1 and "ep" not in job.framework.parallelism:
        yield missing_parallelism(job, "ep", ep)
    if not moe:
        return
    if moe.experts % ep:
        yield f"ep {ep} does not divide the {moe.experts} experts of {job.model.name}."
    yield from own_violations(job, layout, "ep")
    device, library = job.cluster.device, _DISPATCH_LIBRARIES.get(layout.dispatcher)
    if library and device.device_class not in job.framework.deepep_classes:
        yield f"{job.framework.name} has no {library} on {device.name}; use --dispatcher alltoall."
    if moe.width % etp:
        yield f"etp {etp} does not divide the expert width {moe.width}."
    if tp > 1 and not layout.sequence_parallel:
        yield f"a mixture of experts with tp {tp} needs sequence_parallel."
    yield from own_violations(job, layout, "etp")
    if etp != tp and not job.framework.free_etp and (etp > 1 or ep % tp):
        yield f"{job.framework.name} needs etp equal to tp {tp}, or 1 with ep a multiple of tp; etp is {etp}."
