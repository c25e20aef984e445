"""The chart of a pipeline's schedule, with its bubbles."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardwise.report import plots
from shardwise.report.parts import Chart
from shardwise.training.estimate import Estimate
from shardwise.training.passes import Pass, passes_of

_MAX_BARS = 6000
_ROWS, _COLUMNS = 64, 500  # of the grid that stands in for more bars than that
_COLOURS = {
    "forward": (plots.BLUE, "#5288c6"),
    "backward": ("#8fcbb0", "#abdac5"),
    "input gradient": ("#8fcbb0", "#abdac5"),
    "weight gradient": (plots.PURPLE, "#a282c8"),
}
_BUBBLE = "#f7b267"


def pipeline_chart(result: Estimate) -> Chart:
    passes, caveats = passes_of(result)
    stages, end_s = result.layout.pp, max(each.end_s for each in passes)
    idle = 1 - sum(each.end_s - each.start_s for each in passes) / (stages * end_s)
    few = len(passes) <= _MAX_BARS
    key = "Shades alternate by micro-batch." if few else "Passes are too many to draw apart: blue is work."
    return Chart(
        f"The pipeline's timeline ({result.layout.schedule})",
        list(_bars(passes)) if few else [_grid(passes, stages, end_s)],
        plots.layout(
            plots.axis("s", range=[0, end_s], showgrid=False),
            plots.axis("stage", range=[stages - 0.5, -0.5], dtick=-(-stages // 8), showgrid=False),
            *(_divider(stage) for stage in range(1, stages) if stages <= 32),
            barmode="overlay",
            bargap=0,
            plot_bgcolor=_BUBBLE,
        ),
        " ".join((f"Orange gaps are bubbles: the mean stage idles {idle:.1%} of this time.", key, *caveats)),
        wide=True,
    )


def _divider(stage: int) -> plots.Spec:
    ends = {"xref": "paper", "x0": 0, "x1": 1, "y0": stage - 0.5, "y1": stage - 0.5}
    return {"type": "line", **ends, "line": {"color": "white", "width": 2}}


def _bars(passes: Sequence[Pass]) -> Iterator[plots.Spec]:
    groups = defaultdict[tuple[str, int], list[Pass]](list)
    for each in passes:
        groups[each.name, each.micro_batch % 2].append(each)
    for (name, shade), own in groups.items():
        yield {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "legendgroup": name,
            "showlegend": not shade,
            "y": [each.stage for each in own],
            "base": plots.numbers(each.start_s for each in own),
            "x": plots.numbers(each.end_s - each.start_s for each in own),
            "hovertext": [f"{name}: micro-batch {each.micro_batch}, chunk {each.chunk}" for each in own],
            "hoverinfo": "text",
            "marker": {"color": _COLOURS[name][shade], "line": {"width": 0}},
        }


def _grid(passes: Sequence[Pass], stages: int, end_s: float) -> plots.Spec:
    """The share of each interval in which a stage, or a run of neighbouring stages, works."""
    height, width_s = math.ceil(stages / _ROWS), end_s / _COLUMNS
    busy = [[0.0] * _COLUMNS for _ in range(0, stages, height)]
    for each in passes:
        row, start, end = busy[each.stage // height], each.start_s / width_s, each.end_s / width_s
        for column in range(int(start), min(math.ceil(end), _COLUMNS)):
            row[column] += min(end, column + 1) - max(start, column)
    return {
        "type": "heatmap",
        "z": [
            [round(100 * cell / min(height, stages - index * height)) for cell in row]
            for index, row in enumerate(busy)
        ],
        **{"x0": width_s / 2, "dx": width_s, "y0": (height - 1) / 2, "dy": height, "zmin": 0, "zmax": 100},
        "colorscale": [[0, _BUBBLE], [1, plots.BLUE]],
        "showscale": False,
        "hovertemplate": "%{z}% busy<extra></extra>",
    }
