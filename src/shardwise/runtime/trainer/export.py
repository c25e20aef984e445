"""Writing the trained weights as a folder that transformers loads."""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardwise.runtime.trainer.replica import Replica
from shardwise.runtime.trainer.task import Task
from shardwise.runtime.trainer.tokenizing import load_tokenizer
from shardwise.runtime.trainer.weights import empty_model


def export(task: Task, folder: Path, replica: Replica) -> None:
    """Each stage's first rank collects its weights on the host; rank 0 then joins the stages' files."""
    partial, stage = folder / ".partial", replica.meshes.pp.get_local_rank()
    leads, gathered = dist.get_rank() % (task.layout.devices // task.layout.pp) == 0, {}
    for name, tensor in replica.stored().items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if leads:
            gathered[name] = whole.detach().cpu()
    if leads:
        partial.mkdir(parents=True, exist_ok=True)
        torch.save(gathered, partial / f"stage-{stage}.pt")
    del gathered
    dist.barrier()
    if dist.get_rank() == 0:
        _join(task, partial)
        # The config comes last, since it is what makes the folder a model.
        for path in sorted((partial / "model").iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)
        shutil.rmtree(partial)
    dist.barrier()


def _join(task: Task, partial: Path) -> None:
    model = empty_model(task)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    stages = (torch.load(partial / f"stage-{stage}.pt", mmap=True) for stage in range(task.layout.pp))
    state = {name: tensor.reshape(shapes[name]) for stage in stages for name, tensor in stage.items()}
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    shutil.rmtree(partial / "model", ignore_errors=True)
    model.save_pretrained(partial / "model")
    if task.tokenizer:
        load_tokenizer(task.tokenizer).save_pretrained(partial / "model")
