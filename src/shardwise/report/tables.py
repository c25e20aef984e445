"""Reports of comparisons and catalogues."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from shardwise.calibration.compare import Comparison
from shardwise.report import parts

_ROWS_SHOWN = 20


def comparison_report(result: Comparison) -> Iterator[RenderableType]:
    rows = result.rows
    yield Text(f"Predicted {len(rows) - result.unanswered:,} of {len(rows):,} runs", style="bold")
    answered = [(row.get("id") or number, row) for number, row in enumerate(rows, 1) if not row["error"]]
    if 0 < len(answered) <= _ROWS_SHOWN:
        cells = (
            (
                *(
                    name,
                    row["model"],
                    row.get("step_time_s"),
                    parts.figure(float(row["predicted_step_time_s"] or 0)),
                ),
                *(f"{row['predicted_device_gib']:.1f}", "no" if row["predicted_oom"] else "yes"),
            )
            for name, row in answered
        )
        yield ""
        yield parts.table(("run", "model", "measured s", "predicted s", "GiB", "fits"), cells, words=(0, 1))
    if result.errors:
        yield parts.heading("Against the measurements")
        yield parts.table(
            ("source", "runs", "time error", "bias", "in range", "memory error", "fit right"),
            (
                (
                    *(
                        each.source or "all",
                        each.runs,
                        _share(each.time_error),
                        _share(each.time_bias, "+.1%"),
                    ),
                    *(
                        _share(each.in_range, ".0%"),
                        _share(each.memory_error),
                        _share(each.oom_correct, ".0%"),
                    ),
                )
                for each in result.errors
            ),
        )
    faults = [
        f"Run {row.get('id') or number}: {row['error']}" for number, row in enumerate(rows, 1) if row["error"]
    ]
    more = [f"{len(faults) - _ROWS_SHOWN:,} more runs could not be priced."] * (len(faults) > _ROWS_SHOWN)
    yield from parts.notes([*faults[:_ROWS_SHOWN], *more])


def _share(value: float | None, spec: str = ".1%") -> str:
    return "" if value is None else format(value, spec)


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
