"""Reports of comparisons, calibrations and catalogues."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from shardwise.calibration.results import Calibrated
from shardwise.calibration.rows import Cell, Comparison
from shardwise.calibration.serving_runs import ServingErrors
from shardwise.calibration.training_runs import TrainingErrors
from shardwise.report import parts

_ROWS_SHOWN = 20


def training_comparison_report(result: Comparison[TrainingErrors]) -> Iterator[RenderableType]:
    shown = {
        "step_time_s": "measured s",
        "predicted_step_time_s": "predicted s",
        "predicted_device_gib": "GiB",
        "predicted_oom": "OOM",
    }
    return _comparison(result, shown, ("time error", "bias", "in range", "memory error", "fit right"))


def serving_comparison_report(result: Comparison[ServingErrors]) -> Iterator[RenderableType]:
    shown = {
        "ttft_ms": "TTFT ms\nmeasured",
        "predicted_ttft_ms": "\nours",
        "tpot_ms": "TPOT ms\nmeasured",
        "predicted_tpot_ms": "\nours",
        "predicted_output_tokens_per_s": "tokens/s\nours",
    }
    return _comparison(
        result, shown, ("TTFT\nerror", "TPOT\nerror", "end to\nend", "through-\nput", "in range")
    )


def _comparison(
    result: Comparison[Any], shown: Mapping[str, str], figures: Sequence[str]
) -> Iterator[RenderableType]:
    """Each run, if they are few; each source's errors; and the rows that have no answer."""
    rows = [(row.get("id") or number, row) for number, row in enumerate(result.rows, 1)]
    yield Text(f"Predicted {len(rows) - result.unanswered:,} of {len(rows):,} runs", style="bold")
    answered = [
        (name, row["model"], *(_cell(row.get(key)) for key in shown))
        for name, row in rows
        if not row["error"]
    ]
    if 0 < len(answered) <= _ROWS_SHOWN:
        yield ""
        yield parts.table(("run", "model", *shown.values()), answered, words=(0, 1))
    if result.errors:
        yield parts.heading("Against the measurements")
        sources = (
            (source or "all", runs, *map(_share, shares))
            for source, runs, *shares in map(astuple, result.errors)
        )
        yield parts.table(("source", "runs", *figures), sources)
    faults = [f"Run {name}: {row['error']}" for name, row in rows if row["error"]]
    more = [f"{len(faults) - _ROWS_SHOWN:,} more runs could not be priced."] * (len(faults) > _ROWS_SHOWN)
    yield from parts.notes([*faults[:_ROWS_SHOWN], *more])


def _cell(value: Cell) -> str | None:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return parts.figure(value) if isinstance(value, int | float) else value


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def calibration_report(result: Calibrated) -> Iterator[RenderableType]:
    yield Text("Error against the measurements", style="bold")
    rows = (
        (name, source, f"{count:,}", *map(_share, errors))
        for name, source, count, *errors in map(astuple, result.figures)
    )
    yield parts.table(("measured", "source", "rows", "before", "fitted", "left out"), rows, words=(0, 1))
    yield Text("Left out is the one to trust: each row predicted by a fit that did not see it.")
    if result.unpinned:
        yield parts.heading("Not pinned down by these measurements")
        yield Text(", ".join(result.unpinned))
    yield from parts.notes(result.notes)


def devices_report(devices: Sequence[Mapping[str, Any]]) -> Iterator[RenderableType]:
    figures = (
        "bf16_tflops",
        "fp8_tflops",
        "hbm_gib",
        "hbm_gb_per_s",
        "intra_node_gb_per_s",
        "inter_node_gb_per_s",
    )
    yield parts.table(
        ("device", "bf16\nTFLOPS", "fp8\nTFLOPS", "GiB", "memory\nGB/s", "link\nGB/s", "net\nGB/s"),
        ((each["name"], *(each[name] and f"{each[name]:,.0f}" for name in figures)) for each in devices),
    )


def models_report(models: Sequence[Mapping[str, Any]]) -> Iterator[RenderableType]:
    yield parts.table(
        ("model", "size", "active", "Hugging Face id"),
        (
            (
                each["name"],
                parts.count(each["parameters"]),
                parts.count(each["active_parameters"]),
                each["hub_id"],
            )
            for each in models
        ),
        words=(0, 3),
    )
