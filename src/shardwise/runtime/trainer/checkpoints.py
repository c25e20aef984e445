"""Checkpoints: a folder for each, which gets its name only once it is whole."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shardwise.errors import InputError
from shardwise.files import check_version, read_json, write_text
from shardwise.models import counts
from shardwise.runtime.trainer.task import Task

FORMAT_VERSION = 1
_RECORD = "shardwise.json"
_NAME = re.compile(r"step-(\d{8,})")


def whole_checkpoints(folder: Path | None) -> list[Path]:
    """Oldest first."""
    found = (each for each in (folder.glob("step-*") if folder else ()) if _NAME.fullmatch(each.name))
    return sorted(found, key=lambda each: (len(each.name), each.name))


def earlier_losses(task: Task) -> list[float]:
    """Those of the newest checkpoint, which must be of this same run."""
    for newest in whole_checkpoints(task.checkpoint_dir)[-1:]:
        record = read_json(newest / _RECORD)
        check_version(record, newest / _RECORD, "checkpoint", FORMAT_VERSION)
        for name, value in _identity(task).items():
            if record.get(name) != value:
                raise InputError(
                    f"{newest} is of another run: its {name} is {record.get(name)}, not {value}; "
                    "give another --checkpoint-dir."
                )
        if not isinstance(record.get("losses"), list):
            raise InputError(f"{newest / _RECORD}: it has no list of losses; delete {newest.name}.")
        return list(record["losses"])
    return []


def save(task: Task, folder: Path, state: Mapping[str, Tensor], losses: Sequence[float]) -> None:
    whole, partial = folder / f"step-{len(losses):08}", folder / "saving"
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)  # what a kill left
    dist.barrier()
    try:
        dcp.save(dict(state), checkpoint_id=partial)
    except dcp.CheckpointException as error:
        raise RuntimeError(f"cannot save a checkpoint in {folder}: {_cause(error)}") from error
    if dist.get_rank() == 0:
        record = {"format_version": FORMAT_VERSION, **_identity(task), "losses": list(losses)}
        write_text(partial / _RECORD, json.dumps(record))
        partial.rename(whole)
        for old in whole_checkpoints(folder)[: -task.keep_checkpoints] if task.keep_checkpoints else ():
            shutil.rmtree(old.rename(partial))
    dist.barrier()


def load(folder: Path, state: Mapping[str, Tensor]) -> None:
    """Each rank reads its own shares into `state`, whatever layout saved them."""
    newest = whole_checkpoints(folder)[-1]
    try:
        dcp.load(dict(state), checkpoint_id=newest)
    except dcp.CheckpointException as error:
        raise InputError(f"{newest} does not load into this plan: {_cause(error)}") from None


def _identity(task: Task) -> dict[str, Any]:
    """What must stay the same for a resume to continue the run."""
    return {
        "parameters": counts.parameters(task.job.model),
        "seed": task.seed,
        "global_batch": task.job.global_batch,
        "data": task.samples.fingerprint,
    }


def _cause(error: Any) -> str:
    first, _ = next(iter(error.failures.values()))
    return f"{type(first).__name__}: {first}"
