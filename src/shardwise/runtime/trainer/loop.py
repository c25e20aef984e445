"""Training, on one of a job's ranks."""

import time
import zlib
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist

from shardwise.runtime.peak_memory import held_bytes, peak_memory
from shardwise.runtime.trainer.optimizer import Optimizer
from shardwise.runtime.trainer.replica import Replica
from shardwise.runtime.trainer.task import Measurement, Step, Task

WARM_UP_STEPS = 2


def train(task: Task, device: torch.device, report: Callable[[Step], None]) -> Measurement:
    replica = Replica(task, device)
    optimizer = Optimizer(task, replica.weights, replica.copies)
    losses: list[float] = []
    steps: list[Step] = []
    allocated_bytes = 0
    for number in range(len(losses) + 1, task.steps + 1):
        # On a CPU, following memory is slow, so only the warm-up does.
        follows = device.type != "cpu" or len(steps) < WARM_UP_STEPS
        before_bytes = held_bytes(device) if follows else 0
        with peak_memory(device) if follows else nullcontext() as peak:
            steps.append(_step(task, replica, optimizer, number))
        allocated_bytes = max(allocated_bytes, before_bytes + peak.bytes if peak else 0)
        losses.append(steps[-1].loss)
        report(steps[-1])
    worst = torch.tensor(allocated_bytes, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return Measurement(
        losses=tuple(losses),
        steps=tuple(steps),
        timed=tuple(steps[WARM_UP_STEPS:] or steps[-1:]),
        allocated_bytes=int(worst),
    )


def _step(task: Task, replica: Replica, optimizer: Optimizer, number: int) -> Step:
    start_s, device = time.perf_counter(), replica.meshes.device
    batch = task.samples.batch(task.seed, number - 1, task.job.global_batch)
    # Dropout follows from the step, so a resume repeats it; and tp ranks, which share tokens, agree on it.
    torch.manual_seed(zlib.crc32(f"{task.seed} {number} {dist.get_rank() // task.layout.tp}".encode()))
    loss = replica.forward_backward(batch)
    norm = optimizer.step(number, device)
    if device.type != "cpu":
        torch.accelerator.synchronize()
    time_s = time.perf_counter() - start_s
    return Step(
        step=number, loss=float(loss), grad_norm=float(norm), tokens=sum(map(len, batch)), time_s=time_s
    )
