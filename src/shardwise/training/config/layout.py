"""How a job is laid out on its devices. Each field is a setting, and this is its one declaration."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from shardwise.checks import AfterValidator, Field
from shardwise.frozen import frozen
from shardwise.training.config import chunks
from shardwise.training.config.declaration import Setting, always, never, setting
from shardwise.training.config.sizes import MAX_CHUNKS, MAX_STAGES, BatchSize, LayerCount, Ranks, TokenCount
from shardwise.validation import Counts, Lower, Names, Size

Schedule = Literal["none", "gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipev"]
Recompute = Literal["none", "selective", "full"]
Precision = Literal["bf16", "fp16", "fp8", "mxfp8", "nvfp4", "fp32"]
CpMode = Literal["ring", "a2a"]
GradDtype = Literal["fp32", "bf16"]
Dispatcher = Literal["alltoall", "deepep", "hybridep"]
CudaGraphs = Literal["none", "partial", "full"]
Optimizer = Literal["adamw", "adamw-8bit", "muon"]
Method = Literal["full", "lora", "qlora"]
Quantization = Literal["nf4", "nf4-dq"]
Objective = Literal["lm", "dpo"]
Sharding = Literal["fsdp", "deepspeed"]
RecomputeModule = Literal["core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "shared_experts"]
AttentionKernel = Literal["flash", "unfused"]

OffloadModule = Literal[
    "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"
]

# The precisions that narrow only the inputs of matmuls, each with the arithmetic that it needs.
NARROW: dict[str, str] = {"fp8": "fp8", "mxfp8": "fp8", "nvfp4": "fp4"}
# One copy of an element. MXFP8 has a byte of scale for each 32 elements, and NVFP4 for each 16.
NARROW_BYTES = {"fp8": 1, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}

_ON_THEN_OFF = (True, False)
_OFF_THEN_ON = (False, True)
_FEATURE_FRAMEWORKS = "use --framework fsdp or torchtitan"


@frozen(kw_only=True, slots=False)
class Layout:
    """Every choice that makes one way of running a job. `Setting` explains the arguments."""

    micro_batch: int = setting(1, "Sequences in a micro-batch.", "layers", takes=BatchSize, printed=always)
    tp: int = setting(1, "Tensor-parallel ranks.", "layers", takes=Ranks, printed=always)
    pp: int = setting(
        1, "Pipeline stages.", "grid", takes=Annotated[Size, Field(le=MAX_STAGES)], printed=always
    )
    vpp: int = setting(
        1,
        "Chunks of the model that a stage holds.",
        "pipeline",
        takes=Annotated[Size, Field(le=MAX_CHUNKS)],
        chosen_for=("stage_layers", "schedule"),
    )
    cp: int = setting(1, "Context-parallel ranks.", "layers", takes=Ranks)
    cp_mode: CpMode = setting(
        "ring",
        "Pass keys round a ring, or trade tokens for heads.",
        "layers",
        tries=("ring", "a2a"),
        applies=lambda layout: layout.cp > 1,
        printed=lambda layout: layout.cp > 1,
    )
    ep: int = setting(1, "Expert-parallel ranks.", "experts", takes=Ranks, printed=always, for_experts=True)
    etp: int = setting(
        1,
        "Tensor-parallel ranks within an expert; tp if unset.",
        "experts",
        takes=Ranks,
        printed=always,
        for_experts=True,
    )
    dispatcher: Dispatcher = setting(
        "alltoall",
        "How tokens reach their experts: NCCL's all-to-all, DeepEP or HybridEP.",
        "experts",
        applies=lambda layout: layout.ep > 1,
        printed=lambda layout: layout.ep > 1,
        contrasted=False,
        chosen_for=("ep", "etp", "framework", "device"),
    )
    dp: int = setting(
        1,
        "Data-parallel ranks: always devices / (tp * pp * cp).",
        "grid",
        takes=Ranks,
        printed=always,
        contrasted=False,
        chosen_for=("devices", "tp", "pp", "cp", "vision_devices"),
    )
    zero: int = setting(
        0,
        "Shard the optimizer (1), gradients too (2), weights too (3).",
        "sharding",
        takes=Annotated[int, Field(ge=0, le=3)],
        printed=always,
    )
    shard_size: int = setting(  # 1 at zero 0
        1,
        "Hybrid sharding: ranks to shard over; dp * cp if unset.",
        "sharding",
        takes=Ranks,
        printed=lambda layout: layout.hybrid,
        contrasted=False,
        chosen_for=("zero", "devices", "tp", "pp", "vision_devices"),
    )
    sequence_parallel: bool = setting(
        False,
        "Split norms and residuals over tp too.",
        "layers",
        tries=_ON_THEN_OFF,
        applies=lambda layout: layout.tp > 1,
        printed=lambda layout: layout.tp > 1,
    )
    tp_overlap: bool = setting(
        False,
        "Hide tp traffic behind its matmuls (MC2 on MindSpeed).",
        "layers",
        tries=_ON_THEN_OFF,
        applies=lambda layout: layout.tp > 1,
        unsupported="cannot overlap tp traffic; leave tp_overlap off",
        chosen_for=("sequence_parallel",),
    )
    dp_overlap: bool = setting(
        True,
        "Hide dp traffic behind compute.",
        "sharding",
        printed=lambda layout: max(layout.dp * layout.cp, layout.expert_dp) > 1 or not layout.dp_overlap,
        contrasted=False,
        chosen_for=("schedule",),
    )
    recompute: Recompute = setting(
        "none", "Activations to recompute in backward.", "recompute", chosen_for=("recompute_layers",)
    )
    recompute_layers: int | None = setting(  # per stage, divided evenly among its chunks
        None,
        "Layers a stage that full recomputes; all if unset.",
        "recompute",
        takes=LayerCount,
        chosen_for=("recompute", "vpp"),
    )
    chunk_loss: bool = setting(
        False,
        "Compute the loss in pieces, never holding all logits.",
        "features",
        printed=lambda layout: layout.chunk_loss or layout.objective == "dpo",  # DPO has it unless told
        unsupported=f"has no chunk_loss; {_FEATURE_FRAMEWORKS}",
        chosen_for=("framework", "tp"),
    )
    chunk_size: int = setting(
        1024,
        "Positions in a piece; 1024 if unset.",
        "features",
        takes=TokenCount,
        applies=lambda layout: layout.chunk_loss,
        printed=lambda layout: layout.chunk_loss,
        contrasted=False,
        chosen_for=("framework", "tp", "chunk_loss", "total_chunk_size"),
    )
    activation_offload: bool = setting(
        False,
        "Keep activations on the host: under fsdp, recomputed layers' inputs.",
        "features",
        unsupported="has no activation_offload; use --framework megatron, mindspeed, fsdp or torchtitan",
        chosen_for=("framework",),
    )
    chunk_mbs: int | None = setting(
        None,
        "Sequences that a layer takes at a time; all if unset.",
        "features",
        takes=BatchSize,
        unsupported=f"has no chunk_mbs; {_FEATURE_FRAMEWORKS}",
        chosen_for=("framework",),
    )
    router_aux_loss_coef: float = setting(
        0.0,
        "Weight of the loss that balances experts; 0 if unset.",
        "job",
        takes=Annotated[float, Field(ge=0, le=1e6)],
        unsupported=f"has no router_aux_loss_coef; {_FEATURE_FRAMEWORKS}",
        contrasted=False,
        chosen_for=("framework", "model"),
    )
    router_aux_loss_offload: bool = setting(
        False,
        "Keep that loss's router logits on the host.",
        "features",
        applies=lambda layout: layout.router_aux_loss_coef > 0,
        contrasted=False,
    )
    attention: AttentionKernel = setting(
        "flash", "The attention kernel; flash if unset.", "job", printed=never, contrasted=False
    )
    precision: Precision = setting("bf16", "bf16 if unset.", "job", printed=never)
    grad_dtype: GradDtype = setting("fp32", "What gradients add up in; fp32 if unset.", "job", printed=never)
    compile: bool = setting(
        False,
        "Whether torch.compile fuses the small operators.",
        "job",
        unsupported="has no compile switch; leave compile off",
        printed=never,
    )
    schedule: Schedule = setting(
        "none", "The pipeline schedule.", "pipeline", contrasted=False, chosen_for=("vpp",)
    )
    stage_layers: tuple[int, ...] = setting(
        (),
        "Layers in each of the pp * vpp chunks, as 19,21,21,19 or 1,2x38,3.",
        "pipeline",
        takes=Annotated[Sequence[LayerCount], Counts],
        printed=lambda layout: layout.pp > 1,
        contrasted=False,
        chosen_for=("pp", "vpp", "model"),
    )
    fused_loss: bool = setting(
        False,
        "Whether the loss is one kernel; if unset, on with compile from 2025.",
        "job",
        unsupported="has no fused_loss switch, since its own loss holds no more; leave fused_loss off",
        printed=never,
        contrasted=False,
        chosen_for=("framework", "model", "attention", "compile"),
    )
    ep_overlap: bool = setting(
        False,
        "Hide expert traffic behind another micro-batch.",
        "pipeline",
        applies=lambda layout: layout.ep > 1,
        unsupported="cannot hide expert traffic behind another micro-batch; leave ep_overlap off",
        chosen_for=("framework", "ep", "pp", "vpp", "schedule", "recompute"),
    )
    routing_imbalance: float = setting(
        1.0,
        "The busiest ep rank's tokens over the mean; 1, balanced, if unset.",
        "job",
        takes=Annotated[float, Field(ge=1, le=1024)],
        contrasted=False,
    )
    cuda_graphs: CudaGraphs = setting(
        "none",
        "Replay parts of each layer, or the whole step, as CUDA graphs.",
        "layers",
        unsupported="has no CUDA graphs; leave cuda_graphs at none",
        chosen_for=("framework", "device"),
    )
    recompute_modules: tuple[RecomputeModule, ...] = setting(
        (),
        "What selective recomputes, in Megatron's names, as layernorm,moe_act.",
        "layers",
        takes=Annotated[Sequence[Annotated[RecomputeModule, Lower]], Names],
        unsupported="cannot choose the modules to recompute; leave recompute_modules unset",
        chosen_for=("framework", "model", "recompute"),
    )
    optimizer: Optimizer = setting(
        "adamw",
        "adamw if unset.",
        "job",
        unsupported="has only AdamW; leave optimizer unset",
        contrasted=False,
    )
    moment_dtype: GradDtype = setting(
        "fp32",
        "What Adam's moments are kept in; as param_dtype if unset.",
        "job",
        unsupported="keeps Adam's moments in fp32; leave moment_dtype unset",
        contrasted=False,
    )
    optimizer_offload: bool = setting(
        False,
        "Keep the optimizer's state on the host.",
        "sharding",
        tries=_OFF_THEN_ON,
        unsupported="cannot offload its optimizer; leave optimizer_offload off",
        chosen_for=("framework",),
    )
    optimizer_offload_fraction: float = setting(
        1.0,
        "The share of that state on the host; all if unset.",
        "sharding",
        tries=(1.0,),
        takes=Annotated[float, Field(gt=0, le=1)],
        applies=lambda layout: layout.optimizer_offload,
        contrasted=False,
        chosen_for=("framework", "optimizer_offload"),
    )
    reuse_fp32_param: bool = setting(
        False,
        "Let the bf16 weights be half of their fp32 copy.",
        "sharding",
        tries=_OFF_THEN_ON,
        unsupported="has no reuse_fp32_param; use --framework mindspeed",
        chosen_for=("framework",),
    )
    offload_modules: tuple[OffloadModule, ...] = setting(
        (),
        "Whose inputs activation_offload moves, in Megatron's names; whole layers' if unset.",
        "features",
        takes=Annotated[Sequence[Annotated[OffloadModule, Lower]], Names],
        applies=lambda layout: layout.activation_offload,
        unsupported="cannot choose the modules to offload; leave offload_modules unset",
        chosen_for=("framework", "model", "activation_offload"),
    )
    offload_layers: int | None = setting(
        None,
        "Layers a stage that activation_offload takes; all that it can if unset.",
        "features",
        takes=LayerCount,
        applies=lambda layout: layout.activation_offload,
        unsupported="cannot choose the layers to offload; leave offload_layers unset",
        chosen_for=("framework", "model", "pp", "activation_offload"),
    )
    method: Method = setting(
        "full",
        "Train all weights, or adapters on 16-bit or 4-bit ones; full if unset.",
        "job",
        unsupported="trains no adapters; use --framework transformers",
    )
    lora_rank: int = setting(
        16,
        "The adapters' rank; 16 if unset.",
        "job",
        takes=Annotated[Size, Field(le=2**14)],
        applies=lambda layout: layout.has_adapters,
        printed=lambda layout: layout.has_adapters,
        contrasted=False,
    )
    lora_targets: tuple[str, ...] = setting(
        ("all-linear",),
        "transformers' names of the modules with adapters; all-linear if unset.",
        "job",
        takes=Annotated[Sequence[str], Names, AfterValidator(lambda names: tuple(sorted(set(names))))],
        applies=lambda layout: layout.has_adapters,
        contrasted=False,
    )
    lora_dropout: float = setting(
        0.0,
        "Dropout on the adapters' inputs; 0 if unset.",
        "job",
        takes=Annotated[float, Field(ge=0, lt=1)],
        applies=lambda layout: layout.has_adapters,
        contrasted=False,
    )
    quantization: Quantization = setting(
        "nf4-dq",
        "Under qlora: NF4, or with its scales quantised too (nf4-dq, if unset).",
        "job",
        applies=lambda layout: layout.method == "qlora",
        contrasted=False,
    )
    objective: Objective = setting(
        "lm",
        "Predict tokens (lm, if unset), or prefer one of a pair (dpo).",
        "job",
        unsupported="has no DPO; use --framework transformers",
        contrasted=False,
    )
    param_dtype: GradDtype = setting(
        "fp32",
        "What the optimizer holds the trained weights in; the framework's choice if unset.",
        "job",
        unsupported="keeps fp32 master weights; leave param_dtype unset",
        contrasted=False,
    )
    fused_kernels: bool = setting(
        False,
        "Liger's kernels or the like, for norms, RoPE, activations and the loss.",
        "layers",
        unsupported="has no fused_kernels switch; use --framework transformers",
        chosen_for=("framework",),
    )
    sharding: Sharding = setting(
        "fsdp",
        "Under transformers, what carries out zero; fsdp if unset.",
        "sharding",
        applies=lambda layout: layout.zero > 0,
        unsupported="shards in its own way; leave sharding unset",
        chosen_for=("framework", "zero"),
    )
    param_offload: bool = setting(
        False,
        "Keep the weights on the host between their uses.",
        "sharding",
        unsupported="cannot offload its weights; use --framework transformers",
        chosen_for=("framework", "zero"),
    )

    def but(self, **changes: Any) -> "Layout":
        """A copy with these changes.

        It is ten times as fast as `dataclasses.replace`, which matters in a search.
        """
        changed = object.__new__(type(self))
        object.__setattr__(changed, "__dict__", self.__dict__ | changes)
        return changed

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule defers weight gradients to fill its bubbles, as zero-bubble schedules do."""
        return self.schedule in ("zero-bubble", "dualpipev")

    @property
    def element_bytes(self) -> int:
        """The bytes of an activation element. Under fp8, only the inputs of matmuls are narrower."""
        return 4 if self.precision == "fp32" else 2

    @property
    def param_bytes(self) -> int:
        """The bytes of a trained weight, as the optimizer holds it."""
        return 4 if self.param_dtype == "fp32" else 2

    @property
    def forward_passes(self) -> int:
        """For each micro-batch, without recompute. DPO has one more, for its reference."""
        return 2 if self.objective == "dpo" else 1

    @property
    def has_adapters(self) -> bool:
        return self.method != "full"

    @property
    def sequences_a_sample(self) -> int:
        """Under DPO a sample is a pair: a chosen answer and a rejected one, each after the prompt."""
        return 2 if self.objective == "dpo" else 1

    @property
    def matmul_dtype(self) -> str:
        """The arithmetic of the projections' matmuls."""
        return NARROW.get(self.precision, self.precision)

    @property
    def devices(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @property
    def expert_dp(self) -> int:
        """The expert data-parallel size: how many copies there are of each expert."""
        return max(1, self.tp * self.cp * self.dp // (self.ep * self.etp))

    @property
    def hybrid(self) -> bool:
        """Whether state is sharded within groups, and replicated across them."""
        return self.zero > 0 and self.shard_size < self.dp * self.cp

    @property
    def length_multiple(self) -> int:
        """What a padded length must be a multiple of.

        Ring attention gives each cp rank two pieces of a sequence.
        """
        pieces = 2 if self.cp > 1 and self.cp_mode == "ring" else 1
        return self.cp * math.lcm(pieces, self.tp if self.sequence_parallel else 1)

    def stage_of(self, chunk: int) -> int:
        """The stage that holds a chunk. DualPipeV lays the chunks out in a V, and the others round-robin."""
        if self.schedule == "dualpipev":
            return min(chunk, 2 * self.pp - 1 - chunk)
        return chunk % self.pp

    def chunks_of(self, stage: int) -> Sequence[int]:
        if self.schedule == "dualpipev":
            return (stage, 2 * self.pp - 1 - stage)
        return range(stage, self.pp * self.vpp, self.pp)

    def by_stage(self, by_chunk: Sequence[float]) -> list[float]:
        """Each stage's sum of a value that is given for each chunk."""
        return chunks.by_stage(list(by_chunk), self)

    def simplified(self) -> "Layout":
        """With `recompute_layers` unset where it covers every layer anyway."""
        covers_all = (self.recompute_layers or 0) >= self.vpp * max(self.stage_layers)
        return self.but(recompute_layers=None) if self.recompute == "full" and covers_all else self

    def recomputed(self) -> list[int]:
        """How many of each chunk's first layers `full` recomputes."""
        if self.recompute != "full" or self.recompute_layers is None:
            return list(self.stage_layers) if self.recompute == "full" else [0] * len(self.stage_layers)
        return chunks.recomputed(self.stage_layers, self.pp, self.vpp, self.recompute_layers)


SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Layout)}
DEFAULTS: dict[str, Any] = vars(Layout())
PRINT_ORDER = [name for name in SETTINGS if name != "micro_batch"]
PRINT_ORDER.insert(PRINT_ORDER.index("dp") + 1, "micro_batch")  # after the parallel sizes


def settings_of(*steps: str) -> list[str]:
    """The names of the settings that these steps of the search choose."""
    return [name for name, declared in SETTINGS.items() if declared.step in steps]
