"""What is to be trained, on what: everything that a layout does not choose."""

from dataclasses import dataclass
from functools import cached_property

from shardwise.costs.constants import NEWEST_YEAR
from shardwise.hardware.device import Cluster
from shardwise.models import counts
from shardwise.models.architecture import Layer, Model
from shardwise.training.frameworks import Framework
from shardwise.training.layout import AttentionKernel, Dispatcher, Layout, Precision
from shardwise.training.lengths import Bins


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Model
    cluster: Cluster
    framework: Framework
    seq_len: int
    global_batch: int
    year: int = NEWEST_YEAR
    lengths: Bins = ()  # none above seq_len; empty if every sequence has seq_len
    variable_seq_lengths: bool = False

    @cached_property
    def layer_kinds(self) -> tuple[Layer, ...]:
        """The model's distinct layers, in order of first use."""
        return tuple(dict.fromkeys(self.model.layers))

    @cached_property
    def parameters(self) -> tuple[int, int]:
        """Those outside the routed experts, and those in them."""
        experts = counts.expert_parameters(self.model)
        return counts.parameters(self.model) - experts, experts

    def micro_batches(self, layout: Layout) -> int:
        """Micro-batches that each data-parallel replica runs in a step."""
        return -(-self.global_batch // (layout.dp * layout.micro_batch))

    def dispatcher(self, ep: int, etp: int) -> Dispatcher:
        """The framework's best way to send tokens to their experts."""
        available = self.cluster.device.device_class in self.framework.deepep_classes
        return "deepep" if available and etp == 1 and ep > self.cluster.fast_domain else "alltoall"

    def attention(self, precision: Precision) -> AttentionKernel:
        """Flash attention has no fp32 kernel, but PyTorch's own attention has a fused one."""
        return "unfused" if precision == "fp32" and not self.framework.portable_attention else "flash"

    def padded_vocab(self, tp: int) -> int:
        multiple = 128 * tp if self.framework.pads_vocab else 1
        return -(-self.model.vocab // multiple) * multiple
