"""One rank's part of a job: its chunks, and a step's forward and backward passes through them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.runtime.trainer.chunks import build_chunk
from shardwise.runtime.trainer.data import Tokens, micro_batches
from shardwise.runtime.trainer.meshes import build_meshes
from shardwise.runtime.trainer.task import Task
from shardwise.runtime.trainer.weights import Source

_TIE: tuple[str, ...] = ("model.embed_tokens.weight", "lm_head.weight")
MicroBatch = tuple[Tensor, dict[str, Tensor]]


class Replica:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._task, self.meshes = task, build_meshes(task.layout, device)
        source, indexes = Source(task, device), task.layout.chunks_of(self.meshes.pp.get_local_rank())
        self.chunks = [build_chunk(task, index, self.meshes, source) for index in indexes]
        self.weights: dict[str, DTensor] = {
            name: weight for chunk in self.chunks for name, weight in chunk.model.named_parameters()
        }
        # Across a pipeline, a tied embedding is held twice.
        self.tie = _TIE if task.job.model.tied_embeddings and task.layout.pp > 1 else ()

    def stored(self) -> dict[str, Tensor]:
        """This rank's part of the model's `state_dict`, with a tied weight under its first name only."""
        held = {name: tensor for chunk in self.chunks for name, tensor in chunk.model.state_dict().items()}
        held.pop(_TIE[1] if self._task.job.model.tied_embeddings else "", None)
        return held

    def forward_backward(self, batch: list[Tokens]) -> Tensor:
        """Leave the gradients of the batch's mean loss in the weights, and return that loss."""
        loss = self._accumulate(self._micro_batches(batch))
        loss = loss / self._task.layout.tp  # its ranks each hold the same loss
        dist.all_reduce(loss)
        return loss

    def _micro_batches(self, batch: list[Tokens]) -> list[MicroBatch]:
        layout, meshes = self._task.layout, self.meshes
        multiple = layout.cp * (layout.tp if layout.sequence_parallel else 1)
        step_tokens = torch.tensor(max(1, sum(map(len, batch)) - len(batch)), device=meshes.device)
        made = []
        for arrays in micro_batches(
            batch,
            layout.micro_batch,
            layout.dp,
            meshes.dp.get_local_rank(),
            multiple,
            self._task.job.variable_seq_lengths,
        ):
            places = torch.arange(arrays[0].shape[1] if multiple > 1 else 0)[None]
            tokens, labels, positions = (
                torch.as_tensor(each)
                .tensor_split(layout.cp, 1)[meshes.cp.get_local_rank()]
                .contiguous()
                .to(meshes.device)
                for each in (*arrays, places)
            )
            made.append((tokens, {"labels": labels, "positions": positions, "step_tokens": step_tokens}))
        return made

    def _accumulate(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Unsharded gradients are reduced once a step. Sharded ones are too, across hybrid groups."""
        chunk: Any = self.chunks[0]
        total = torch.zeros((), device=self.meshes.device)
        for count, (tokens, rest) in enumerate(batches, 1):
            if self._task.layout.zero:
                chunk.set_requires_all_reduce(count == len(batches))
            else:
                chunk.set_requires_gradient_sync(count == len(batches))
                chunk.set_reshard_after_backward(count == len(batches))
            loss = chunk(tokens, **rest)
            loss.backward()
            total += loss.detach()
        return total
