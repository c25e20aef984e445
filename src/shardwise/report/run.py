"""The report of a real run."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from shardwise.report import parts
from shardwise.report.parts import figure
from shardwise.training.run import Run, Step


def step_line(step: Step) -> str:
    return (
        f"step {step.step:>5}  loss {step.loss:8.4f}  grad norm {figure(step.grad_norm):>7}  "
        f"{figure(step.tokens / step.time_s):>9} tokens/s  {figure(step.time_s):>6} s"
    )


def run_report(result: Run) -> Iterator[RenderableType]:
    yield Text(f"\n{result.model} on {result.devices:,} x {result.device}", style="bold")
    facts = {
        "Loss": f"{result.losses[0]:.4f} at step 1, {result.losses[-1]:.4f} at step {len(result.losses):,}"
    }
    yield parts.facts(
        facts | ({"Speed": f"{figure(result.tokens_per_s)} tokens/s"} if result.tokens_per_s else {})
    )
    if result.step_time_s and result.allocated_gib:
        pairs = {
            "step, s": (result.step_time_s, result.predicted_step_time_s),
            "allocated, GiB": (result.allocated_gib, result.predicted_allocated_gib),
        }
        rows = (
            (name, figure(measured), figure(predicted), f"{predicted / measured - 1:+.0%}")
            for name, (measured, predicted) in pairs.items()
        )
        yield ""
        yield parts.table(("", "measured", "predicted", "miss"), rows)
    yield from parts.notes(result.notes)
