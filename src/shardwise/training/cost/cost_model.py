"""The times of kernels and collectives on a job's cluster, as its framework drives them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

from shardwise.costs.collectives import Collective, Collectives
from shardwise.costs.constants import Constants
from shardwise.costs.kernels import Kernels
from shardwise.hardware.device import Device
from shardwise.hardware.placement import Group, place
from shardwise.models.kernels import Matmul
from shardwise.models.operators import Split
from shardwise.training.config.job import Job
from shardwise.training.config.layout import NARROW_BYTES, Layout


@dataclass(eq=False)
class CostModel:
    job: Job
    constants: Constants
    kernels: Kernels
    collectives: Collectives
    # A search asks for the same few of these again and again.
    group: Callable[[int, int], Group]  # takes the number of ranks and their stride
    matmul_s: Callable[[Matmul, str, float, bool], float]
    elementwise_s: Callable[..., float]  # takes the bytes moved and, optionally, the number of launches
    traffic_s: Callable[[Collective, float, Group], float]
    hideable: float = field(init=False)  # the most of a transfer that compute can hide; on a CPU, none
    straggling: float = field(init=False)  # how much longer the slowest device takes than the usual one
    # These are the constants of the same names, which are slower to read.
    step_overhead_s: float = field(init=False)
    launch_s: float = field(init=False)
    launch_sharpness: float = field(init=False)
    launch_gap: float = field(init=False)  # but on a CPU, launching and computing do not overlap

    def __post_init__(self) -> None:
        constants, cluster = self.constants, self.job.cluster
        self.hideable = 1 - constants.overlap_cost if cluster.device.is_accelerator else 0.0
        self.straggling = 1 + constants.straggling * math.log2(cluster.devices)
        self.step_overhead_s, self.launch_s = constants.step_overhead_s, constants.launch_s
        self.launch_sharpness = constants.launch_sharpness
        self.launch_gap = constants.launch_gap if cluster.device.is_accelerator else 1.0

    def exposed_s(self, transfer_s: float, window_s: float) -> float:
        """The part of a transfer that overlapping compute does not hide."""
        return transfer_s - self.hideable * min(transfer_s, window_s)


def cost_model_for(job: Job, constants: Constants) -> CostModel:
    kernels = _sustained_kernels(job.cluster.device, constants)
    collectives, group = Collectives(job.cluster, constants), cache(partial(place, job.cluster))
    wake_s = 0.0 if job.cluster.device.is_accelerator else constants.wake_s

    @cache
    def elementwise_s(moved_bytes: float, launches: float = 1) -> float:
        return kernels.elementwise_s(moved_bytes * (1 + constants.stream_excess), launches)

    @cache
    def traffic_s(collective: Collective, size_bytes: float, ranks: Group) -> float:
        time_s = collectives.time_s(collective, size_bytes, ranks) * (1 + constants.traffic_excess)
        return time_s + wake_s if time_s else 0.0

    return CostModel(
        job, constants, kernels, collectives, group, cache(kernels.matmul_s), elementwise_s, traffic_s
    )


def _sustained_kernels(device: Device, constants: Constants) -> Kernels:
    if device.gddr and not device.inline_ecc and constants.training_ecc_gain:
        gain = max(1, constants.ecc_free_gain / constants.stream_gain)
        constants = replace(constants, memory_efficiency=constants.memory_efficiency * gain)
    return Kernels(device, constants, constants.sustained_clock * device.clock_share)


def split_of(job: Job, layout: Layout, seq_len: int = 0) -> Split:
    """What a block needs to know of the job and the layout, at the job's length unless another is given."""
    element_bytes, framework = layout.element_bytes, job.framework
    fused = layout.compile or layout.fused_kernels
    return Split(
        batch=layout.micro_batch * layout.sequences_a_sample,
        seq_len=seq_len or job.seq_len,
        tp=layout.tp,
        cp=layout.cp,
        ep=layout.ep,
        etp=layout.etp,
        sequence_parallel=layout.sequence_parallel,
        element_bytes=element_bytes,
        input_bytes=NARROW_BYTES.get(layout.precision, element_bytes),  # only backward's copy is kept
        flash=layout.attention == "flash",
        fused=framework.fused_norms or fused,
        fused_activation=framework.fused_activation or fused,
        portable=framework.transformers_models,
        spare_kv_ranks="gather" if job.shares_kv_heads else "share",
        norm_in_projection=framework.norm_in_projection,
        shares_attention_output=framework.shares_attention_output,
        routing_imbalance=layout.routing_imbalance,
    )
