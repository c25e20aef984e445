"""What pipeline neighbours send each other when lengths vary."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import p2p_communication

from shardwise.errors import InputError

# As many as PyTorch's operators take. Sending the count first would cost a second round for each transfer.
_MAX_DIMS = 64

_Shapes = tuple[list[int], list[int]]


def forward_first(batched_ops: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a batch of transfers pair up when both neighbours are one rank.

    Messages between two ranks match in order. Megatron's batch sends the gradient before the activation,
    but receives the activation first; with one peer, exchanging the two sends changes only their order.
    """

    @functools.wraps(batched_ops)
    def ordered(*, tensor_send_prev: Any, tensor_send_next: Any, **rest: Any) -> Any:
        if rest["prev_pipeline_rank"] == rest["next_pipeline_rank"]:
            tensor_send_prev, tensor_send_next = tensor_send_next, tensor_send_prev
        return batched_ops(tensor_send_prev=tensor_send_prev, tensor_send_next=tensor_send_next, **rest)

    return ordered


def shapes_method(
    self: Any,
    tensor_send_next: torch.Tensor | None,
    tensor_send_prev: torch.Tensor | None,
    recv_prev: bool,
    recv_next: bool,
) -> _Shapes:
    """`P2PCommunicator._communicate_shapes`, from Megatron-Core 0.14."""
    messages = _messages(tensor_send_next, tensor_send_prev, recv_prev, recv_next)
    return _exchange(messages, self.config, self.pp_group, self.prev_rank, self.next_rank)


def shapes_function(
    tensor_send_next: torch.Tensor | None,
    tensor_send_prev: torch.Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    config: Any,
) -> _Shapes:
    """`_communicate_shapes`, up to Megatron-Core 0.13."""
    group = parallel_state.get_pipeline_model_parallel_group()
    if isinstance(group, list):
        raise InputError(
            "--variable-seq-lengths needs each rank in one pipeline: "
            "give the encoder and the decoder the same tensor-parallel size"
        )
    return _exchange(
        _messages(tensor_send_next, tensor_send_prev, recv_prev, recv_next),
        config,
        group,
        parallel_state.get_pipeline_model_parallel_prev_rank(),
        parallel_state.get_pipeline_model_parallel_next_rank(),
    )


def _messages(
    send_next: torch.Tensor | None, send_prev: torch.Tensor | None, recv_prev: bool, recv_next: bool
) -> dict[str, torch.Tensor | None]:
    return {
        "tensor_send_next": None if send_next is None else _encode(send_next.shape),
        "tensor_send_prev": None if send_prev is None else _encode(send_prev.shape),
        "tensor_recv_prev": _encode(()) if recv_prev else None,
        "tensor_recv_next": _encode(()) if recv_next else None,
    }


def _exchange(
    messages: dict[str, torch.Tensor | None], config: Any, group: Any, prev_rank: int, next_rank: int
) -> _Shapes:
    """The shapes that come from the previous and the next stage.

    They go as one batch however the tensors go, as Megatron's own do: its unbatched transfers use the
    world's group at two stages.
    """
    if config.use_ring_exchange_p2p:
        torch.distributed.ring_exchange(**messages, group=group)  # type: ignore[attr-defined]
    else:
        for request in p2p_communication._batched_p2p_ops(
            **messages, group=group, prev_pipeline_rank=prev_rank, next_pipeline_rank=next_rank
        ):
            request.wait()
    return _decode(messages["tensor_recv_prev"]), _decode(messages["tensor_recv_next"])


def _encode(shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) > _MAX_DIMS:
        raise InputError(f"a stage's output has {len(shape)} dimensions: reshape it to {_MAX_DIMS} or fewer")
    padded = [*shape, *[-1] * (_MAX_DIMS - len(shape))]
    return torch.tensor(padded, dtype=torch.int64, device=torch.cuda.current_device())


def _decode(message: torch.Tensor | None) -> list[int]:
    return [0, 0, 0] if message is None else [size for size in message.tolist() if size >= 0]
