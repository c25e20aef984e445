"""A table of training runs, as jobs and layouts with what was measured of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from shardwise.errors import InputError
from shardwise.formats.table import Table, read_table
from shardwise.hardware.catalogue import load_device
from shardwise.hardware.device import Device
from shardwise.models.architecture import Model
from shardwise.models.catalogue import load_model
from shardwise.training.job import Job
from shardwise.training.layout import Layout
from shardwise.training.resolve import resolve_job, resolve_layout
from shardwise.training.rules import arithmetic_faults
from shardwise.training.settings import Settings
from shardwise.validation import Word, validate

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Measured(TypedDict, total=False):
    step_time_s: _Positive
    peak_memory_gib: _Positive
    memory_kind: Annotated[Literal["allocated", "reserved", "device"], Word]
    memory_stage: Annotated[int, Field(ge=0)]
    oom: bool


_SETTINGS = [name for name in Settings.__annotations__ if name not in ("tokens", "price_per_device_hour")]
_REQUIRED = ("model", "device", "devices", "seq_len", "global_batch")
_TEXT = ("device", "stage_layers")  # where a comma or a point is never part of one number
COLUMNS = ("id", "source", "sweep", "note", "model", *_SETTINGS, *Measured.__annotations__)


@dataclass(frozen=True, slots=True)
class Run:
    job: Job
    layout: Layout
    measured: Measured
    source: str


def read_runs(path: Path) -> Table:
    table = read_table(path, COLUMNS)
    if missing := [name for name in _REQUIRED if name not in table.columns]:
        raise InputError(f"{path}: add the column{'s' * (len(missing) > 1)} {', '.join(missing)}.")
    return table


def runs_of(table: Table, models: Path | None) -> Iterator[Run | InputError]:
    """Each row as a run, or the reason why it is none. A run need not obey its framework's rules."""
    if models and not models.is_dir():
        raise InputError(f"--models {models}: no such folder.")
    model_named, device_named = cache(lambda name: load_model(name, models)), cache(load_device)
    for row in table.rows:
        try:
            yield _run(table, row, model_named, device_named)
        except InputError as error:
            yield error


def _run(
    table: Table,
    row: dict[str, str],
    model_named: Callable[[str], Model],
    device_named: Callable[[str], Device],
) -> Run:
    if missing := [name for name in _REQUIRED if not row[name]]:
        raise InputError(f"{' and '.join(missing)} must not be empty.")

    def cells(names: list[str]) -> dict[str, str]:
        return {
            name: row[name] if name in _TEXT else table.number(row[name]) for name in names if row.get(name)
        }

    settings = validate(Settings, cells(_SETTINGS), str)
    measured = validate(Measured, cells(list(Measured.__annotations__)), str)
    job = resolve_job(model_named(row["model"]), device_named(row["device"]), settings)
    layout = resolve_layout(job, settings)
    if fault := next(arithmetic_faults(job, layout), None):
        raise InputError(fault)
    if measured.get("memory_stage", 0) >= layout.pp:
        raise InputError(
            f"memory_stage is {measured['memory_stage']}, but pp {layout.pp} counts stages from 0."
        )
    return Run(job, layout, measured, row.get("source", ""))
