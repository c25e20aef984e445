"""Collectives that autograd can go back through. Activations are plain tensors of [batch, sequence, ...]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Move = Callable[[Tensor], Tensor]


def enter_split(tensor: Tensor, mesh: DeviceMesh, by_sequence: bool) -> Tensor:
    """Give every rank the whole input of a block whose weights they split."""
    if by_sequence:
        return _paired(tensor, partial(_gather, mesh), partial(_scatter_sum, mesh))
    return _paired(tensor, torch.ops.aten.alias, partial(_sum, mesh))


def leave_split(tensor: Tensor, mesh: DeviceMesh, by_sequence: bool) -> Tensor:
    """Add up the ranks' parts of such a block's output."""
    if by_sequence:
        return _paired(tensor, partial(_scatter_sum, mesh), partial(_gather, mesh))
    return _paired(tensor, partial(_sum, mesh), torch.ops.aten.alias)


def trade(tensor: Tensor, mesh: DeviceMesh, sent: list[int], received: list[int]) -> Tensor:
    """An all-to-all of so many rows to each rank, and from each."""
    return _paired(
        tensor, partial(_all_to_all, mesh, sent, received), partial(_all_to_all, mesh, received, sent)
    )


def _paired(tensor: Tensor, out: Move, back: Move) -> Tensor:
    moved: Tensor = _Paired.apply(tensor, out, back)  # type: ignore[no-untyped-call]
    return moved


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, out: Move, back: Move) -> Tensor:
        ctx.back = back
        return out(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _sum(mesh: DeviceMesh, tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    return total


def _gather(mesh: DeviceMesh, tensor: Tensor) -> Tensor:
    parts = tensor.new_empty(mesh.size() * len(tensor), *tensor.shape[1:])
    dist.all_gather_into_tensor(parts, tensor.contiguous(), mesh.get_group())
    return torch.unflatten(parts, 0, (mesh.size(), -1)).movedim(0, 1).flatten(1, 2)


def _scatter_sum(mesh: DeviceMesh, tensor: Tensor) -> Tensor:
    parts = tensor.unflatten(1, (mesh.size(), -1)).movedim(1, 0).contiguous()
    own = tensor.new_empty(parts.shape[1:])
    dist.reduce_scatter_tensor(own, parts.flatten(0, 1), group=mesh.get_group())
    return own


def _all_to_all(mesh: DeviceMesh, sent: list[int], received: list[int], tensor: Tensor) -> Tensor:
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, mesh.get_group())
    return result
