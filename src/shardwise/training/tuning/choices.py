"""What a plan may choose under the Trainer: the micro-batch, checkpointing, kernels, sharding and offload."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, cast

from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.config.settings import DEFAULT_HOST_GIB, Settings
from shardwise.training.search.checker import Option
from shardwise.training.search.space import MAX_MICRO_BATCH, divisors

PASSES = ("micro_batch", "recompute", "activation_offload", "fused_kernels", "chunk_loss")
STATE = ("zero", "sharding", "optimizer_offload", "param_offload", "shard_size")

# The model types that Liger Kernel 0.8.7 patches, without their _text variants.
LIGER_FAMILIES = frozenset(
    {
        *("deepseek_v2", "deepseek_v3", "deepseek_v4", "exaone4", "falcon_h1", "gemma", "gemma2", "gemma3"),
        *("gemma4", "glm4", "glm4v", "glm4v_moe", "gpt_oss", "granite", "hunyuan_v1_dense", "hunyuan_v1_moe"),
        *(
            "internvl",
            "llama",
            "llama4",
            "llava",
            "ministral",
            "mistral",
            "mixtral",
            "mllama",
            "muse_glimmer",
        ),
        *("nemotron", "olmo2", "olmo3", "paligemma", "phi3", "pixtral", "qwen2", "qwen2_5_vl", "qwen2_vl"),
        *("qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
        *("smollm3", "smolvlm"),
    }
)
_OFF_THEN_ON = (False, True)


def is_searched_here(job: Job) -> bool:
    """A vision tower has to be placed, which only the general search does."""
    return job.framework.is_trainer and not job.vision


def has_liger(job: Job) -> bool:
    """Its kernels are Triton's, which need a device as recent as flash attention does."""
    model, device = job.model, job.cluster.device
    is_known = model.family.removesuffix("_text") in LIGER_FAMILIES and not model.like
    return is_known and device.is_accelerator and device.has_flash_attention


def with_numerics(job: Job, pins: Settings, own: Layout | None) -> Settings:
    """The pins with the weights' type, whose default would otherwise change with the sharding.

    It is that of the user's own layout, and else that of a sharded model, which any cluster can run.
    """
    kept = own or resolve_layout(job, cast(Settings, {"zero": 3, **pins}))
    return cast(Settings, {"param_dtype": kept.param_dtype, "moment_dtype": kept.moment_dtype, **pins})


def assumed_host_gib(pins: Mapping[str, Any], own: Layout | None) -> float:
    """A user who asks for an offload of the model's state is taken to have the memory for it."""
    asked = any(pins.get(name) for name in ("optimizer_offload", "param_offload", "activation_offload"))
    return math.inf if asked or (own and (own.optimizer_offload or own.param_offload)) else DEFAULT_HOST_GIB


def pass_options(job: Job, pins: Mapping[str, Any], own: Layout | None) -> list[Option]:
    """The settings that decide what a forward and a backward pass cost. The user's own are always tried.

    Without a file of the user's, the loss may be chunked for any model, as TRL does it.
    """
    batch, rest = divmod(job.global_batch, job.cluster.devices)
    liger = has_liger(job)
    sized_chunks = not pins.keys().isdisjoint(("chunk_size", "total_chunk_size"))
    tried: dict[str, Sequence[Any]] = {
        "micro_batch": [1] if rest else [size for size in divisors(batch) if size <= MAX_MICRO_BATCH],
        "recompute": ("none", "full"),
        "activation_offload": _OFF_THEN_ON if job.cluster.device.is_accelerator else (False,),
        "fused_kernels": _OFF_THEN_ON if liger else (False,),
        "chunk_loss": (True,) if sized_chunks else _OFF_THEN_ON if liger or not own else (False,),
    }
    return [
        option
        for option in _combinations(tried, pins, own)
        if not option["activation_offload"]
        or option["recompute"] == "full"
        or "activation_offload" in pins
        or _is_own(option, own, "recompute", "activation_offload")
    ]


def state_options(job: Job, pins: Mapping[str, Any], own: Layout | None) -> list[Option]:
    """The settings that decide where the weights, gradients and optimizer are. The rules refuse some."""
    cluster = job.cluster
    tried: dict[str, Sequence[Any]] = {
        "zero": job.framework.zero_stages,
        "sharding": ("fsdp", "deepspeed"),
        "optimizer_offload": _OFF_THEN_ON,
        "param_offload": _OFF_THEN_ON,
    }
    options = []
    for option in _combinations(tried, pins, own):
        if not option["zero"] and option["sharding"] != pins.get("sharding", "fsdp"):
            continue
        is_lone_fsdp = cluster.devices == 1 and option["sharding"] == "fsdp" and option["param_offload"]
        if (_is_own(option, own, *tried) and not is_lone_fsdp) or _is_worth_trying(job, option, pins):
            options.append(option)
            nodes, rest = divmod(cluster.devices, cluster.devices_per_node)
            in_node = nodes > 1 and not rest and cluster.devices_per_node > 1
            if in_node and option["zero"] and "shard_size" not in pins:
                options.append(option | {"shard_size": cluster.devices_per_node})
    return options


def _is_worth_trying(job: Job, option: Option, pins: Mapping[str, Any]) -> bool:
    """One device shards only to offload, which takes DeepSpeed. DeepSpeed keeps fp32 master weights."""
    if not option["zero"]:
        return True
    by_deepspeed, offloads = (
        option["sharding"] == "deepspeed",
        option["optimizer_offload"] or option["param_offload"],
    )
    narrow = pins.get("param_dtype") == "bf16" and pins.get("method", "full") != "qlora"
    if by_deepspeed and narrow and "sharding" not in pins:
        return False
    return job.cluster.devices > 1 or "zero" in pins or (offloads and (by_deepspeed or "sharding" in pins))


def _combinations(
    tried: Mapping[str, Sequence[Any]], pins: Mapping[str, Any], own: Layout | None
) -> Iterator[Option]:
    choices = (
        [pins[name]] if name in pins else dict.fromkeys([*values, *([getattr(own, name)] if own else [])])
        for name, values in tried.items()
    )
    return (dict(zip(tried, values, strict=True)) for values in product(*choices))


def _is_own(option: Option, own: Layout | None, *names: str) -> bool:
    return own is not None and all(option[name] == getattr(own, name) for name in names)
