"""Producing the shipped constants: `python -m shardwise.calibration.shipped MEASURED_DIR OUTPUT.json`."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardwise.calibration import observations
from shardwise.calibration.fit import Fit, Observation, fit
from shardwise.calibration.runs import Run, read_runs, runs_of
from shardwise.costs.constants import Calibration
from shardwise.formats.calibration import save_calibration
from shardwise.formats.table import read_table

_UNMEASURED_WIDENING = 1.5  # a judgement: the range's width for a device that no run was measured on


def fit_shipped(measured: Path) -> Calibration:
    """Kernels and collectives first; then whole runs settle only what those cannot show."""

    def rows(*names: str) -> list[dict[str, str]]:
        tables = (read_table(measured / "kernels" / f"{name}.csv", ("device", "time_us")) for name in names)
        return [row for table in tables for row in table.rows]

    runs = [
        run
        for run in runs_of(read_runs(measured / "training/runs.csv"), measured / "training/models")
        if isinstance(run, Run)
    ]
    bursts = [
        *(observations.burst_matmul(row) for row in rows("gemm") if row["dtype"] != "nvfp4"),
        *(observations.attention(row) for row in rows("attention_prefill") if row["dtype"] == "bf16"),
        *observations.collectives(rows("collectives", "collectives_b200_multinode")),
    ]
    lasting = [
        *map(observations.training_matmul, rows("train_gemm", "train_grouped_gemm")),
        *map(observations.attention, rows("train_attention")),
    ]
    memory = [
        *(observations.peak_memory(run) for run in runs if "peak_memory_gib" in run.measured),
        *(observations.outcome(run) for run in runs if "oom" in run.measured),
    ]
    steps = [observations.step_time(run) for run in runs if "step_time_s" in run.measured]
    calibration = Calibration()
    for title, seen, say in (
        ("bursts", bursts, 200),
        ("lasting", lasting, 5),
        ("memory", memory, 40),
        ("steps", steps, 10),
    ):
        result = fit(calibration, seen, say=say)
        calibration = result.calibration
        _report(title, seen, result)
    return _with_ranges(result, steps)


def _with_ranges(result: Fit, steps: Sequence[Observation]) -> Calibration:
    """The range holds 80% of the misses on sources that were left out, each source counting alike."""
    _, source, sizes = np.unique([step.group for step in steps], return_inverse=True, return_counts=True)
    misses = np.abs(result.held_out_misses)
    order = np.argsort(misses)
    covered = np.cumsum(1 / sizes[source][order]) / len(sizes)
    spread = math.expm1(misses[order][np.searchsorted(covered, 0.8)])
    factors = {scope: dict(values) for scope, values in result.calibration.factors.items()}
    for step in steps:
        factors[f"device/{step.device.name}"]["time_spread"] = 1 / _UNMEASURED_WIDENING
    return Calibration({**result.calibration.common, "time_spread": spread * _UNMEASURED_WIDENING}, factors)


def _report(title: str, seen: Sequence[Observation], result: Fit) -> None:
    print(f"\n{title + ': mean error, %':44}{'rows':>6}{'fitted':>8}{'left out':>10}")
    groups = np.array([observation.group for observation in seen])
    for group in np.unique(groups):
        fitted, held_out = (
            np.abs(np.expm1(misses[groups == group])) for misses in (result.misses, result.held_out_misses)
        )
        print(
            f"  {group:42}{len(fitted):6}{100 * fitted.mean():8.1f}{100 * held_out.mean():10.1f}", flush=True
        )


if __name__ == "__main__":
    save_calibration(fit_shipped(Path(sys.argv[1])), Path(sys.argv[2]))
