"""Predictions beside a table of training runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from shardwise.calibration.runs import Run, read_runs, runs_of
from shardwise.costs.constants import Calibration
from shardwise.training.estimate import estimate

Cell = str | float | bool | None

_TIMES = ("step_time_s", "step_time_low_s", "step_time_high_s")
_MEMORIES = ("allocated_gib", "reserved_gib", "device_gib")
ADDED_COLUMNS = (*(f"predicted_{name}" for name in (*_TIMES, *_MEMORIES, "oom")), "error")


@dataclass(frozen=True, kw_only=True, slots=True)
class Errors:
    """How far one source's predictions miss. A figure is None where nothing of its kind was measured."""

    source: str
    runs: int
    time_error: float | None  # mean of |predicted - measured| / measured
    time_bias: float | None  # the same with its sign: above 0, predictions are too slow
    in_range: float | None  # share of step times inside their 80% range
    memory_error: float | None
    oom_correct: float | None  # share of runs whose fitting or not was foreseen


@dataclass(frozen=True, kw_only=True, slots=True)
class Comparison:
    columns: tuple[str, ...]
    rows: tuple[dict[str, Cell], ...]  # the table's own cells as text, and the added ones
    errors: tuple[Errors, ...]
    unanswered: int

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)


def compare_runs(path: Path, models: Path | None, calibration: Calibration) -> Comparison:
    table = read_runs(path)
    rows: list[dict[str, Cell]] = []
    by_source = defaultdict(list)
    for row, run in zip(table.rows, runs_of(table, models), strict=True):
        added: dict[str, Cell] = dict.fromkeys(ADDED_COLUMNS)
        if isinstance(run, Run):
            predicted = _predict(run, calibration)
            added |= {f"predicted_{name}": value for name, value in predicted.items()}
            by_source[run.source].append((run, predicted))
        else:
            added["error"] = str(run)
        rows.append({**row, **added})
    return Comparison(
        columns=tuple(dict.fromkeys((*table.columns, *ADDED_COLUMNS))),
        rows=tuple(rows),
        errors=tuple(
            _errors(source, runs)
            for source, runs in sorted(by_source.items())
            if any(run.measured.keys() & {"step_time_s", "peak_memory_gib", "oom"} for run, _ in runs)
        ),
        unanswered=sum(row["error"] is not None for row in rows),
    )


def _predict(run: Run, calibration: Calibration) -> dict[str, float]:
    result = estimate(run.job, run.layout, calibration)
    stage = run.measured.get("memory_stage")
    memory = result if stage is None else result.stages[stage]
    return {
        **{name: getattr(result, name) for name in _TIMES},
        **{name: getattr(memory, name) for name in _MEMORIES},
        "oom": not result.fits,
    }


def _errors(source: str, runs: Sequence[tuple[Run, dict[str, float]]]) -> Errors:
    def average(values: Sequence[float]) -> float | None:
        return float(mean(values)) if values else None

    timed = [(run.measured["step_time_s"], each) for run, each in runs if "step_time_s" in run.measured]
    misses = [each["step_time_s"] / time_s - 1 for time_s, each in timed]
    memory_misses = [
        each[f"{run.measured.get('memory_kind', 'allocated')}_gib"] / run.measured["peak_memory_gib"] - 1
        for run, each in runs
        if "peak_memory_gib" in run.measured
    ]
    return Errors(
        source=source,
        runs=len(runs),
        time_error=average([abs(miss) for miss in misses]),
        time_bias=average(misses),
        in_range=average(
            [each["step_time_low_s"] <= time_s <= each["step_time_high_s"] for time_s, each in timed]
        ),
        memory_error=average([abs(miss) for miss in memory_misses]),
        oom_correct=average(
            [each["oom"] == run.measured["oom"] for run, each in runs if "oom" in run.measured]
        ),
    )
