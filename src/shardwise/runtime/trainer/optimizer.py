"""AdamW over weights that lie on several meshes, with one clip for the whole model."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.runtime.trainer.task import Task

MAX_GRAD_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, task: Task, weights: Mapping[str, DTensor], tie: Collection[str]) -> None:
        """The weights in `tie` are two copies of one."""
        self._task, self._weights, self._tie = task, weights, tie
        groups = defaultdict(list)
        for weight in weights.values():
            groups[weight.device_mesh, weight.ndim > 1].append(weight)
        self._adam = torch.optim.AdamW(
            [
                {"params": own, "weight_decay": task.weight_decay * decays}
                for (_, decays), own in groups.items()
            ],
            betas=(0.9, 0.95),
            fused=True,
        )
        for weight in weights.values():  # made now, so that a checkpoint can load into them
            moments = {name: torch.zeros_like(weight) for name in _MOMENTS}
            self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def state(self, name: str, saved_as: str) -> dict[str, Tensor]:
        """One weight's live tensors, under the names that a checkpoint gives them."""
        return {f"{saved_as}.{key}": tensor for key, tensor in self._adam.state[self._weights[name]].items()}

    def step(self, number: int, device: torch.device) -> Tensor:
        """Update the weights and drop the gradients. Returns their norm before clipping."""
        squares, gradients = torch.zeros((), device=device), []
        for name, weight in self._weights.items():
            if isinstance(weight.grad, DTensor):
                gradients.append(weight.grad.to_local())
                same = (
                    size
                    for size, how in zip(weight.device_mesh.shape, weight.placements, strict=True)
                    if how.is_replicate()
                )
                squares += torch.linalg.vector_norm(gradients[-1]) ** 2 / (
                    math.prod(same) * (1 + (name in self._tie))
                )
        dist.all_reduce(squares)
        norm = squares.sqrt()
        scale = (MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(scale)
        for group in self._adam.param_groups:
            group["lr"] = self._task.learning_rate * min(1, number / max(1, self._task.warmup_steps))
        self._adam.step()
        self._adam.zero_grad()
        return norm
