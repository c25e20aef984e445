"""Chunked loss against the plain loss and PyTorch's own: `python -m benchmarks.chunked_loss`.

The plain loss needs 12 GiB. On a CPU, the time is the CPU time of one thread.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.runtime import apply_features
from shardwise.runtime.peak_memory import peak_memory

TOKENS, HIDDEN, VOCABULARY = 8192, 512, 128_000
MOST_MEMORY, MOST_TIME = 1 / 8, 1.05
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ACCELERATOR_REPEATS = 9


class Usage(NamedTuple):
    seconds: float
    mib: float
    loss: float


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.lm_head(hidden).view(-1, VOCABULARY), labels.view(-1))


def clock() -> float:
    if DEVICE.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def measure(compute: Callable[[], Tensor], leaves: list[Tensor]) -> Usage:
    """The median of forward and backward passes. The peak includes the gradients."""
    runs = []
    for _ in range(1 if DEVICE.type == "cpu" else ACCELERATOR_REPEATS):
        with peak_memory(DEVICE) as peak:
            start = clock()
            loss = compute()
            torch.autograd.grad(loss, leaves)
            seconds = clock() - start
        runs.append(Usage(seconds, peak.bytes / 2**20, loss.item()))
    return sorted(runs)[len(runs) // 2]


def report(name: str, usage: Usage, plain: Usage) -> None:
    print(
        f"{name:30}{usage.seconds:8.3f} s ({usage.seconds / plain.seconds:.2f}x)"
        f"{usage.mib:8.0f} MiB ({usage.mib / plain.mib:.3f}x)  loss {usage.loss:.5f}",
        flush=True,
    )


def main() -> bool:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Head().to(DEVICE)
    hidden = torch.randn(1, TOKENS, HIDDEN, device=DEVICE, requires_grad=True)
    labels = torch.randint(VOCABULARY, (1, TOKENS), device=DEVICE)
    weight = model.lm_head.weight
    leaves = [hidden, weight]
    print(f"{TOKENS:,} tokens, hidden {HIDDEN}, vocabulary {VOCABULARY:,}, fp32, on {DEVICE.type}")

    plain = measure(lambda: model(hidden, labels), leaves)
    report("plain", plain, plain)
    with apply_features(model, {"enable_chunk_loss": True}):
        chunked = measure(lambda: model(hidden, labels), leaves)
    report("apply_features", chunked, plain)
    if hasattr(functional, "linear_cross_entropy"):
        options = nn.LinearCrossEntropyOptions()
        built_in = measure(
            lambda: functional.linear_cross_entropy(hidden[0], weight, labels[0], options=options), leaves
        )
        report("PyTorch's linear_cross_entropy", built_in, plain)

    met = chunked.mib <= MOST_MEMORY * plain.mib and chunked.seconds <= MOST_TIME * plain.seconds
    print(f"{'within' if met else 'PAST'} {MOST_MEMORY}x the memory, {MOST_TIME}x the time")
    return met


if __name__ == "__main__":
    sys.exit(not main())
