"""Measured kernels, collectives and training runs, as observations to fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import cast

from shardwise.calibration.fit import Observation
from shardwise.calibration.runs import Run
from shardwise.costs.collectives import Collective, Collectives
from shardwise.costs.constants import Constants
from shardwise.costs.kernels import Kernels
from shardwise.hardware.catalogue import load_device
from shardwise.hardware.device import cluster_of
from shardwise.hardware.placement import Group
from shardwise.models.kernels import Attend, Matmul
from shardwise.training.estimate import price
from shardwise.training.memory import GIB, reserved_bytes

Row = Mapping[str, str]

_MATMUL = ("kernel_floor_s", "memory_efficiency", "matmul_efficiency", "matmul_fill", "matmul_ramp")
_ATTENTION = ("attention_efficiency", "attention_floor_s", "attention_fill", "attention_ramp")
_LINK = ("link_efficiency", "link_latency_s", "link_hop_s", "link_ramp", "switch_reduction")
_NETWORK = ("network_efficiency", "network_latency_s", "network_hop_s")
_STEP = (
    "sustained_clock",
    "launch_s",
    "stream_excess",
    "attention_excess",
    "narrow_heads",
    "traffic_excess",
    "overlap_cost",
    "optimizer_bytes",
    "step_overhead_s",
    "attention_ageing",
    "straggling",
)
_MEMORY = ("cache_share", "cache_gib", "fragmentation", "runtime_gib")


def _timed(
    row: Row, group: str, informs: tuple[str, ...], time_s: Callable[[Constants], float]
) -> Observation:
    measured_s = float(row["time_us"]) / 1e6
    return Observation(
        miss=lambda constants: math.log(time_s(constants) / measured_s),
        device=load_device(row["device"]),
        group=f"{group} {row['device']}",
        informs=informs,
    )


def burst_matmul(row: Row) -> Observation:
    """A row of an inference GEMM table, in 16 bits or fp8."""
    device, kernel = load_device(row["device"]), Matmul(*(int(row[size]) for size in "mnk"))
    if not row["dtype"].startswith("fp8"):
        return _timed(
            row, "matmul", _MATMUL, lambda constants: Kernels(device, constants).matmul_s(kernel, "bf16")
        )

    def time_s(constants: Constants) -> float:
        kernels = Kernels(device, constants)
        return kernels.matmul_s(kernel, "fp8") + kernels.stream_s(
            constants.quantise_bytes * kernel.m * kernel.k
        )

    return _timed(row, "fp8 matmul", ("fp8_efficiency", "quantise_bytes"), time_s)


def training_matmul(row: Row) -> Observation:
    """A row of a plain or grouped GEMM table that was timed under lasting load."""
    device, experts = load_device(row["device"]), "groups" in row
    m, n, k = (int(row[size]) for size in "mnk")
    accumulates = row.get("accumulate") == "True" or row.get("phase") == "bwd_grad_w"
    m, n, k = {"bwd_grad_act": (m, k, n), "bwd_grad_w": (n, k, m)}.get(row.get("phase", ""), (m, n, k))
    kernel = Matmul(m, n, k, int(row["groups" if experts else "batch"]))
    return _timed(
        row,
        "grouped matmul" if experts else "training matmul",
        ("grouped_efficiency",) if experts else ("sustained_clock",),
        lambda constants: Kernels(device, constants, constants.sustained_clock).matmul_s(
            kernel, "bf16", 8 if accumulates else 2, experts
        ),
    )


def attention(row: Row) -> Observation:
    """A row of a prefill table, or of a training table, which has a `phase`."""
    device, dim = load_device(row["device"]), int(row["head_dim"])
    sizes = (int(row[name]) for name in ("batch", "seq_len", "heads", "kv_heads"))
    kernel = Attend(*sizes, dim, int(row.get("v_head_dim", dim)))  # type: ignore[call-arg]
    if "phase" not in row:
        return _timed(
            row, "attention", _ATTENTION, lambda constants: Kernels(device, constants).attention_s(kernel)
        )
    price_s = Kernels.attention_backward_s if row["phase"] == "bwd" else Kernels.attention_s
    return _timed(
        row,
        "training attention",
        ("attention_backward",),
        lambda constants: price_s(Kernels(device, constants, constants.sustained_clock), kernel),
    )


def collectives(rows: Iterable[Row]) -> Iterator[Observation]:
    """Rows of a collectives table, less any series measured on a slower network than the datasheet's."""
    series = defaultdict(list)
    for row in rows:
        series[row["device"], row["source"], row["nodes"]].append(row)
    for same in series.values():
        largest = max(same, key=lambda row: (int(row["size_bytes"]), int(row["ranks"])))
        if largest["nodes"] == "1" or _collective(largest).miss(Constants()) > -math.log(1.5):
            yield from map(_collective, same)


def _collective(row: Row) -> Observation:
    ranks, nodes = int(row["ranks"]), int(row["nodes"])
    cluster = cluster_of(load_device(row["device"]), ranks)
    one_domain = nodes == 1 or cluster.devices_per_node < cluster.fast_domain >= ranks
    group = Group(ranks, ranks if one_domain else ranks // nodes)
    kind, size_bytes = cast(Collective, row["op"]), int(row["size_bytes"])
    return _timed(
        row,
        "link" if one_domain else "network",
        _LINK if one_domain else _NETWORK,
        lambda constants: Collectives(cluster, constants).time_s(kind, size_bytes, group),
    )


def step_time(run: Run) -> Observation:
    measured_s = run.measured["step_time_s"]
    informs = [
        *_STEP,
        *["cast_bytes", "fp8_efficiency"] * (run.layout.precision == "fp8"),
        *["routing_stall_s"] * bool(run.job.model.moe),
    ]
    return _of_run(
        run,
        tuple(informs),
        lambda constants: math.log(price(run.job, run.layout, constants)[0].time_s() / measured_s),
    )


def peak_memory(run: Run) -> Observation:
    kind, stage = run.measured.get("memory_kind", "allocated"), run.measured.get("memory_stage")

    def miss(constants: Constants) -> float:
        step, stages = price(run.job, run.layout, constants)
        peak_bytes = max(
            each.allocated if kind == "allocated" else reserved_bytes(step.machine, each)
            for each in (stages if stage is None else [stages[stage]])
        )
        peak_gib = peak_bytes / GIB + (constants.runtime_gib if kind == "device" else 0)
        return math.log(peak_gib / run.measured["peak_memory_gib"])

    return _of_run(run, _MEMORY, miss)


def outcome(run: Run) -> Observation:
    """Whether a run fitted. It misses only where the prediction lies on the wrong side of the capacity."""

    def miss(constants: Constants) -> float:
        needed_gib = max(stage.needed for stage in price(run.job, run.layout, constants)[1]) / GIB
        excess = math.log(needed_gib / run.job.cluster.device.hbm_gib)
        return min(excess, 0) if run.measured["oom"] else max(excess, 0)

    return _of_run(run, _MEMORY, miss)


def _of_run(run: Run, informs: tuple[str, ...], miss: Callable[[Constants], float]) -> Observation:
    device, stack = run.job.cluster.device, run.job.framework.name
    return Observation(miss=miss, device=device, stack=stack, group=run.source, informs=informs)
