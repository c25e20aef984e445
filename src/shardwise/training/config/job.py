"""What is to be trained, on what: everything that a layout does not choose."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from shardwise.costs.site import Case, case_of
from shardwise.frozen import frozen
from shardwise.hardware.device import Cluster
from shardwise.models import counts
from shardwise.models.architecture import Model, Tower
from shardwise.models.blocks.core_attention import CORE_ATTENTION
from shardwise.models.blocks.latent_attention import UP_PROJECTIONS
from shardwise.models.matrices import Matrices, matrices_of
from shardwise.training.config.attention import why_unfused
from shardwise.training.config.framework import Framework
from shardwise.training.config.layout import AttentionKernel, Dispatcher, Layout, Precision
from shardwise.training.config.lengths import Bins, mean_length
from shardwise.training.config.packing import packed_share
from shardwise.year import NEWEST_YEAR

DATA_SETTINGS = ("packing", "samples", "epochs", "max_steps")

_CUDNN_YEAR = 2026
_STACKED_EXPERTS_YEAR = 2026  # transformers 5
_COMPILED_LOSS_YEAR = 2025  # torchtitan has compiled its loss with its layers since April of that year


@frozen(kw_only=True)
class Vision:
    """A job's images, and where the vision tower runs."""

    tower: Tower
    images: int  # in a sample
    tokens: int  # of an image, as the language model sees it
    frozen: bool = False  # whether all of the tower but its mergers (projectors) is frozen
    devices: int = 0  # devices set aside for the tower; with 0 it runs on the first pipeline stage
    tp: int | None = None  # None takes the default for where the tower runs
    recompute: Literal["none", "full"] = "none"
    alone: bool = False  # whether the job trains only the tower, with no language model


@frozen(kw_only=True, slots=False)
class Job:
    model: Model
    cluster: Cluster  # without the tower's own devices
    framework: Framework
    seq_len: int
    global_batch: int
    year: int = NEWEST_YEAR
    lengths: Bins = ()  # none above seq_len; empty if every sequence has seq_len
    variable_seq_lengths: bool = False
    vision: Vision | None = None
    packing: bool = False  # samples of `lengths` are joined, so that every sequence has seq_len
    samples: int | None = None
    epochs: float | None = None
    max_steps: int | None = None

    @property
    def tower_devices(self) -> int:
        """The devices that a vision tower has to itself."""
        return self.vision.devices if self.vision else 0

    @property
    def all_devices(self) -> int:
        return self.cluster.devices + self.tower_devices

    @cached_property
    def parameters(self) -> tuple[int, int]:
        """The parameter counts outside the routed experts, and inside them."""
        experts = counts.expert_parameters(self.model)
        return counts.parameters(self.model) - experts, experts

    @cached_property
    def matrices(self) -> tuple[Matrices, Matrices]:
        """The weight matrices outside the routed experts, and inside them."""
        return matrices_of(self.model)

    @cached_property
    def routed_layers(self) -> int:
        return sum(1 for layer in self.model.layers if layer.routed)

    @cached_property
    def lead_layers(self) -> int:
        """The dense layers before the first MoE layer, if the first vpp chunks must hold them all."""
        if not self.framework.dense_layers_lead:
            return 0
        return next((index for index, layer in enumerate(self.model.layers) if layer.routed), 0)

    @cached_property
    def splits(self) -> Literal["any", "ends", "even", "own"]:
        """The stage splits that the framework can be told: see `stages.split_fault`."""
        framework = self.framework
        if not framework.uneven_stages and framework.stage_split != "at_indexers":
            return "even" if framework.stage_split == "even" else "own"
        ends, every, mamba = framework.uneven_since
        if self.year < mamba and any(block.label == "mamba" for block in self.model.blocks):
            return "even"
        return "any" if self.year >= every else "ends" if self.year >= ends else "even"

    @cached_property
    def shares_kv_heads(self) -> bool:
        """Whether several tp ranks may share a KV head."""
        since = self.framework.shares_kv_heads_since
        return since is not None and self.year >= since

    @cached_property
    def stops_recomputing_early(self) -> bool:
        """Whether a layer's recompute ends once it has made the last tensor that backward needs."""
        since = self.framework.early_stop_since
        return since is not None and self.year >= since

    @cached_property
    def loops_over_experts(self) -> bool:
        """Whether each expert has linear modules of its own, which run one after another."""
        return self.framework.trainer_losses and self.year < _STACKED_EXPERTS_YEAR

    @property
    def has_fsdp2(self) -> bool:
        return self.year >= self.framework.fsdp2_since

    @property
    def checkpoints_reentrantly(self) -> bool:
        return self.year < self.framework.reentrant_until

    @property
    def has_fused_adam(self) -> bool:
        return self.year >= self.framework.fused_adam_since

    @cached_property
    def mean_len(self) -> float:
        """The mean length of a sequence, without padding."""
        if self.packing and self.lengths:
            return self.seq_len * packed_share(self.lengths, self.seq_len)
        return self.sample_len

    @cached_property
    def sample_len(self) -> float:
        """The mean length of a sample. Without lengths, it is the most that one may have."""
        return mean_length(self.lengths) if self.lengths else self.seq_len

    @property
    def data(self) -> dict[str, Any]:
        """Those of `DATA_SETTINGS` that are set."""
        return {name: value for name in DATA_SETTINGS if (value := getattr(self, name))}

    @cached_property
    def varlen(self) -> bool:
        """Whether a micro-batch can be shorter than seq_len."""
        shrinks = self.variable_seq_lengths or not self.framework.pads_to_seq_len
        return shrinks and not self.packing and bool(self.lengths) and self.lengths[0][0] < self.seq_len

    def case(self, precision: Precision) -> Case:
        return case_of("train", self.cluster.device, self.framework.name, self.model, precision)

    def padded(self, length: int, multiple: int) -> int:
        """The padded length of a micro-batch whose longest sequence has `length`."""
        if not self.varlen:
            return self.seq_len
        return -(-length // multiple) * multiple

    def micro_batches(self, layout: Layout) -> int:
        """Micro-batches that each data-parallel replica runs in a step."""
        return -(-self.global_batch // (layout.dp * layout.micro_batch))

    def dispatcher(self, ep: int, etp: int) -> Dispatcher:
        """The framework's best way to send tokens to their experts."""
        device = self.cluster.device  # inside a node, DeepEP sends over NVLink
        available = device.device_class in self.framework.deepep_classes and not device.over_pcie
        wanted = self.framework.deepep_by_default and etp == 1 and ep > self.cluster.fast_domain
        return "deepep" if available and wanted and self.suits_racks("deepep", ep) else "alltoall"

    def suits_racks(self, dispatcher: str, ranks: int) -> bool:
        """Where NVLink joins a rack, Megatron-Bridge (067f987) starts only HybridEP, and only within one."""
        cluster = self.cluster
        if dispatcher == "alltoall" or cluster.fast_domain == cluster.devices_per_node:
            return True
        return dispatcher == "hybridep" and ranks <= cluster.fast_domain

    def overlaps_routing(self, layout: Layout) -> bool:
        """Whether DualPipeV would hide one micro-batch's expert traffic behind another's compute.

        MindSpeed does so only under --moe-fb-overlap, which needs unsplit experts in a grouped bf16 or fp8
        matmul.
        """
        moe = self.model.moe
        if not moe or self.framework.overlaps_any_routing:
            return bool(moe)
        return (
            layout.ep > 1
            and layout.etp == 1
            and layout.precision in ("bf16", "fp8", "mxfp8")
            and not moe.gates_shared_expert
        )

    def selective_modules(self, tp: int, sequence_parallel: bool, flash: bool) -> list[str]:
        """What `selective` recomputes: the modules that free much memory for little compute.

        Flash attention frees little, so it is recomputed only in a model that has no such module.
        """
        modules = [name for name in self.model.recomputable if name != CORE_ATTENTION]
        # Under tp, MindSpeed recomputes MLA's up-projections only with --mla-up-proj-tp-overlap, which
        # needs sequence parallelism and low-rank queries.
        gathers = sequence_parallel and any(each.low_rank_queries for each in self.model.attentions)
        if not (self.framework.recomputes_any_latent or tp == 1 or gathers):
            modules = [name for name in modules if name != UP_PROJECTIONS]
        return modules if modules and flash else [CORE_ATTENTION, *modules]

    def recomputed_modules(self, layout: Layout) -> Sequence[str]:
        """What `selective` recomputes in a layout: the modules that it names, or else the default ones."""
        flash = layout.attention == "flash"
        return layout.recompute_modules or self.selective_modules(layout.tp, layout.sequence_parallel, flash)

    def attention(self, precision: Precision) -> AttentionKernel:
        """The default kernel. Flash attention lacks fp32; PyTorch's has it, but see `why_unfused`."""
        if self.framework.transformers_models:
            return "unfused" if self.why_unfused(precision) else "flash"
        return "flash" if precision != "fp32" and self.has_fused_attention else "unfused"

    @property
    def has_fused_attention(self) -> bool:
        """Transformer Engine and flash-attn 2 need Ampere or later. PyTorch has a kernel for older GPUs."""
        return self.cluster.device.has_flash_attention or self.framework.portable_attention

    @property
    def has_untuned_attention(self) -> bool:
        """Whether its attention is PyTorch's copy of FlashAttention-2, which was written for Ampere."""
        cudnn = self.year >= _CUDNN_YEAR and self.cluster.device.device_class in self.framework.cudnn_classes
        return self.framework.portable_attention and not cudnn

    def why_unfused(self, precision: Precision) -> str | None:
        """Why the job's attention would not be fused, where it is that of a transformers model."""
        if not self.framework.transformers_models:
            return None
        device = self.cluster.device
        return why_unfused(self.model, device.is_accelerator, precision, device.has_flash_attention)

    def fuses_loss(self, layout: Layout) -> bool:
        """The default of `fused_loss`."""
        if "fused_loss" not in self.framework.optional_settings:
            return False
        # A model's own code has both kernels. Where attention is unfused, it is transformers' code that runs.
        own = self.model.fused_loss and layout.attention == "flash"
        return own or (layout.compile and self.year >= _COMPILED_LOSS_YEAR)

    def padded_vocab(self, tp: int) -> int:
        multiple = 128 * tp if self.framework.pads_vocab else 1
        return -(-self.model.vocab // multiple) * multiple

    def padded_model(self, tp: int) -> Model:
        """The model with its `padded_vocab`."""
        if (vocab := self.padded_vocab(tp)) not in self._padded_models:
            self._padded_models[vocab] = replace(self.model, vocab=vocab)
        return self._padded_models[vocab]

    @cached_property
    def _padded_models(self) -> dict[int, Model]:
        return {}
