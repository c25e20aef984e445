"""The machine at hand as a device, and this process's place on it, found without PyTorch."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from shardwise.hardware.device import Device

LOCAL = "local"

# Round figures that no core beats. They stay the same from call to call, and a calibration corrects them.
_CPU_GHZ, _CORE_GB_PER_S = 4, 40
_FLOPS_A_CYCLE = {"avx512f": 64, "avx2": 32, "": 32}
_BF16_GAIN = {"amx_bf16": 16, "avx512_bf16": 2, "bf16": 2, "": 1 / 16}  # with no such flag, it is emulated


def local_device(known: Iterable[Device]) -> Device:
    """An NVIDIA GPU as the built-in device that it is; on a CPU, a device is one rank."""
    gpus = _nvidia_gpus()
    if not gpus:
        return cpu_device()
    words, gib = set(gpus[0][0].lower().replace("-", " ").split()), gpus[0][1] / 2**10
    named = [
        each
        for each in known
        if each.name.split("-")[0] in words and ("pcie" in words) == ("pcie" in each.name)
    ]
    if named:
        device = min(named, key=lambda each: abs(each.hbm_gib - gib))
        return replace(device, devices_per_node=len(gpus), fast_domain_devices=None)
    return Device(
        name=LOCAL,
        bf16_tflops=1000,
        hbm_gib=round(gib, 1),
        hbm_gb_per_s=3000,
        intra_node_gb_per_s=64,
        devices_per_node=len(gpus),
    )


def cpu_ranks() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // _threads())


def cpu_device() -> Device:
    info = Path("/proc/cpuinfo")
    flags = {"", *(info.read_text().split() if info.exists() else ())}
    tflops = (
        _threads() * _CPU_GHZ * max(count for flag, count in _FLOPS_A_CYCLE.items() if flag in flags) / 1e3
    )
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return Device(
        name=LOCAL,
        device_class="cpu",
        fp32_tflops=tflops,
        bf16_tflops=tflops * max(gain for flag, gain in _BF16_GAIN.items() if flag in flags),
        hbm_gib=round(memory_gib / cpu_ranks(), 1),
        hbm_gb_per_s=_CORE_GB_PER_S,
        intra_node_gb_per_s=_CORE_GB_PER_S / 4,
        inter_node_gb_per_s=25 / 8,
        host_link_gb_per_s=_CORE_GB_PER_S / 2,
        devices_per_node=cpu_ranks(),
    )


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    """Of torchrun's ranks, only the first prints and saves. A process on its own counts as the first."""
    return os.environ.get("RANK", "0") == "0"


def _threads() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(text)) if text.isdecimal() else 1


def _nvidia_gpus() -> list[tuple[str, float]]:
    """The name and MiB of each GPU that this process may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shutil.which("nvidia-smi") or visible in ("", "-1"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    found = [
        (name, float(mib)) for name, _, mib in (line.rpartition(", ") for line in lines) if mib.isdecimal()
    ]
    return found[: visible.count(",") + 1] if visible else found
