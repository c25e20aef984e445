"""Reports of comparisons, calibrations and catalogues."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from statistics import fmean, median, quantiles
from typing import Any

from shardwise.calibration.pairs import Pair
from shardwise.calibration.results import Calibrated
from shardwise.calibration.rows import Cell, Comparison
from shardwise.calibration.serving_runs import ServingErrors
from shardwise.calibration.training_runs import TrainingErrors
from shardwise.report import parts
from shardwise.report.accuracy_charts import errors_chart, pair_charts
from shardwise.report.parts import Answer, Block, Heading, OnPage, Text

_ROWS_SHOWN = 20
_HEADLINES = {
    "step_time_s": "a step's time",
    "tpot_ms": "TPOT",
    "output_tokens_per_s": "throughput",
    "e2e_ms": "the time from end to end",
    "ttft_ms": "TTFT",
    "peak_memory_gib": "peak memory",
}


def training_comparison_report(result: Comparison[TrainingErrors]) -> Iterator[Block]:
    shown = {
        "step_time_s": "measured s",
        "predicted_step_time_s": "predicted s",
        "predicted_device_gib": "GiB",
        "predicted_oom": "OOM",
    }
    return _comparison(result, shown, ("time error", "bias", "in range", "memory error", "fit right"))


def serving_comparison_report(result: Comparison[ServingErrors]) -> Iterator[Block]:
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


def _comparison(result: Comparison[Any], shown: Mapping[str, str], figures: Sequence[str]) -> Iterator[Block]:
    """Each run, if they are few; each source's errors; and the rows that have no answer."""
    rows = [(row.get("id") or number, row) for number, row in enumerate(result.rows, 1)]
    title = f"Predicted {len(rows) - result.unanswered:,} of {len(rows):,} runs"
    yield OnPage(lambda: [Answer(f"{title}{_typical_miss(result._pairs)}.")])
    yield Text(title, style="bold")
    yield parts.charts(lambda: pair_charts(result._pairs))
    answered = [
        (name, row["model"], *(_cell(row.get(key)) for key in shown))
        for name, row in rows
        if not row["error"]
    ]
    if 0 < len(answered) <= _ROWS_SHOWN:
        yield parts.GAP
        yield parts.table(("run", "model", *shown.values()), answered, words=(0, 1))
    if result.errors:
        yield Heading("Against the measurements")
        sources = (
            (source or "all", runs, *map(_share, shares))
            for source, runs, *shares in map(astuple, result.errors)
        )
        yield parts.table(("source", "runs", *figures), sources)
    faults = [f"Run {name}: {row['error']}" for name, row in rows if row["error"]]
    more = [f"{len(faults) - _ROWS_SHOWN:,} more runs could not be priced."] * (len(faults) > _ROWS_SHOWN)
    yield from parts.notes([*faults[:_ROWS_SHOWN], *more])


def _typical_miss(pairs: Sequence[Pair]) -> str:
    """Of the first of the headline figures that was measured."""
    for kind, name in _HEADLINES.items():
        if misses := [each.predicted / each.measured - 1 for each in pairs if each.kind == kind]:
            text = f": the median miss of {name} is {median(map(abs, misses)):.1%}"
            if len(misses) == 1:
                return text
            low, *_, high = quantiles(misses, n=10, method="inclusive")
            return f"{text} (80% range {low:+.1%} to {high:+.1%})"
    return ", with no measurements to hold them against"


def _cell(value: Cell) -> str | None:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return parts.figure(value) if isinstance(value, int | float) else value


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def calibration_report(result: Calibrated) -> Iterator[Block]:
    counts, unseen = [each.rows for each in result.figures], [each.error_held_out for each in result.figures]
    before = fmean([each.error_before for each in result.figures], counts)
    spread = f" (from {min(unseen):.1%} to {max(unseen):.1%} by kind and source)" * (len(unseen) > 1)
    yield Answer(
        f"The error over {sum(counts):,} measurements was {before:.1%}, and is now "
        f"{fmean(unseen, counts):.1%}{spread} for those that the fit did not see."
    )
    yield Text("Error against the measurements", style="bold")
    rows = (
        (name, source, f"{count:,}", *map(_share, errors))
        for name, source, count, *errors in map(astuple, result.figures)
    )
    yield parts.table(("measured", "source", "rows", "before", "fitted", "left out"), rows, words=(0, 1))
    yield Text("Left out is the one to trust: each row predicted by a fit that did not see it.")
    yield parts.charts(
        lambda: [*pair_charts(result.pairs, "predicted, left out"), errors_chart(result.figures)]
    )
    if result.unpinned:
        yield Heading("Not pinned down by these measurements")
        yield Text(", ".join(result.unpinned))
    yield from parts.notes(result.notes)


def devices_report(devices: Sequence[Mapping[str, Any]]) -> Iterator[Block]:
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


def models_report(models: Sequence[Mapping[str, Any]]) -> Iterator[Block]:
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
