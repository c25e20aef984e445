"""Measuring the most tensor memory that a piece of code holds at once."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass
class Peak:
    bytes: int = 0  # set when the block ends


@contextmanager
def peak_memory(device: torch.device | str = "cpu") -> Iterator[Peak]:
    """The peak of the tensor bytes on `device` inside the block, above what was held at its start.

    An accelerator's allocator keeps this figure, whose record is reset here. On a CPU it comes from the
    profiler, which slows small operations and misses the freeing of tensors older than any profile.
    These blocks do not nest.
    """
    device, peak = torch.device(device), Peak()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        yield peak
        peak.bytes = torch.accelerator.max_memory_allocated(device) - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line as it starts and stops
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield peak
    recorded: Any = profiler.profiler
    changes = [
        event
        for event in recorded.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name == "CPU"
    ]
    changes.sort(key=lambda event: event.start_ns())
    peak.bytes = max(accumulate((event.nbytes() for event in changes), initial=0))


def held_bytes(device: torch.device) -> int:
    """The tensor bytes on `device` now. On a CPU, those of the tensors that Python can reach."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    gc.collect()
    plain = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in plain if tensor.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
