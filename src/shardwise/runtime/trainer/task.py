"""What the ranks are asked to do, and what they measure."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.formats.features import Features
from shardwise.runtime.trainer.data import Samples
from shardwise.training.job import Job
from shardwise.training.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Task:
    job: Job
    layout: Layout
    config: Mapping[str, Any]  # the model, for transformers
    features: Features
    samples: Samples
    steps: int
    seed: int = 0
    learning_rate: float = 3e-4
    warmup_steps: int = 0
    weight_decay: float = 0.0
    weights: str | None = None
    tokenizer: str | None = None
    checkpoint_dir: Path | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int | None = None
    export: Path | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    step: int  # counted from 1
    loss: float
    grad_norm: float
    tokens: int  # without padding
    time_s: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    losses: tuple[float, ...]  # with those before a resume
    steps: tuple[Step, ...]  # of this run
    timed: tuple[Step, ...]  # those after the warm-up
    allocated_bytes: int  # on the worst rank; 0 if no step ran
