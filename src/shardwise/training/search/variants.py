"""Layouts that could stand in for a given one: evenly split, with more recompute, or with fewer switches."""

from collections.abc import Iterator

from shardwise.training.config import rules
from shardwise.training.config.job import Job
from shardwise.training.config.layout import DEFAULTS, Layout
from shardwise.training.config.stages import default_split, split_fault
from shardwise.training.cost.step import step_for
from shardwise.training.search.best_first import Search
from shardwise.training.search.savings import GRAPH_MODES

# What a plan does without if that costs little, each with the settings that go with it.
SWITCHES = {
    "activation_offload": ("offload_modules", "offload_layers"),
    "optimizer_offload": ("optimizer_offload_fraction",),
    "reuse_fp32_param": (),
    "cuda_graphs": (),
    "ep_overlap": (),
    "shard_size": (),
}


def is_even(layout: Layout) -> bool:
    return len(set(layout.stage_layers)) == 1


def even_layouts(search: Search, layout: Layout, below_s: float) -> Iterator[Layout]:
    """Those within the search's limit that may take less than `below_s`.

    Equal chunks come first, fastest first, at any vpp if the layout has virtual stages. Then comes the
    framework's own split at the layout's vpp.
    """
    space, job = search.space, search.space.job
    partitioner = search.partitioner(layout, search.costs(layout))
    if is_even(layout) or not partitioner.may_move(layout):
        return
    counted = layout.recompute_layers if partitioner.pinned_recompute else None
    unsplit = [
        each
        for each in space.pipelines(layout.but(recompute_layers=counted, ep_overlap=False))
        if (each.schedule, each.ep_overlap) == (layout.schedule, layout.ep_overlap)
        and (each.vpp == 1 or layout.vpp > 1)
    ]

    def least_s(whole: Layout) -> float:
        return step_for(search.cost_model, whole, partitioner.costs, partitioner.state).least_time_s()

    def fitted(options: Iterator[Layout]) -> list[Layout]:
        found = (
            (least_s(whole), whole)
            for each in options
            if not any(rules.stage_violations(job, each))
            and not split_fault(job, each.pp, each.stage_layers)
            and least_s(partitioner.least_recompute(each)) < below_s
            for whole in partitioner.but(pinned_split=each.stage_layers).fitted(each)
        )
        return [whole for time_s, whole in sorted(found, key=lambda each: each[0]) if time_s < below_s]

    yield from fitted(each.but(stage_layers=split) for each in unsplit if (split := _equal_split(job, each)))
    own = default_split(job, len(layout.stage_layers))
    if _spread(own) < _spread(layout.stage_layers) and 0 not in own[1:-1]:
        yield from fitted(each.but(stage_layers=own) for each in unsplit if each.vpp == layout.vpp)


def roomier_layouts(search: Search, layout: Layout) -> Iterator[Layout]:
    """With the same split and offload, and of each way to recompute the least that is within the limit."""
    for saving in search.space.savings(layout, layout.activation_offload):
        graphs = layout.cuda_graphs if layout.cuda_graphs in saving.graphs else saving.graphs[-1]
        each = layout.but(**saving.option | {"cuda_graphs": graphs})
        if _offload(each) != _offload(layout) or GRAPH_MODES.index(graphs) < GRAPH_MODES.index(
            layout.cuda_graphs
        ):
            continue
        if not rules.refusal(search.space.job, each):
            partitioner = search.partitioner(each, search.costs(each))
            yield from partitioner.but(pinned_split=layout.stage_layers).fitted(each)


def plainer_layouts(search: Search, layout: Layout, setting: str) -> Iterator[Layout]:
    """With the same split and one of the `SWITCHES` off, recomputing as it must to stay within the limit."""
    names = (setting, *SWITCHES[setting])
    if search.space.pins.keys().isdisjoint(names):
        off = {name: DEFAULTS[name] for name in names}
        if setting == "shard_size":
            off[setting] = layout.dp * layout.cp
        yield from roomier_layouts(search, layout.but(**off))


def switches(layout: Layout) -> list[str]:
    """Those of the `SWITCHES` that are on."""
    on = {name: getattr(layout, name) != DEFAULTS[name] for name in SWITCHES}
    return [
        name for name, value in (on | {"shard_size": layout.hybrid and layout.zero == 1}).items() if value
    ]


def _offload(layout: Layout) -> tuple[object, ...]:
    return layout.activation_offload, layout.offload_modules


def _equal_split(job: Job, layout: Layout) -> tuple[int, ...]:
    """Empty if the chunks do not divide the layers."""
    each, extra = divmod(len(job.model.layers), layout.pp * layout.vpp)
    return () if extra else (each,) * (layout.pp * layout.vpp)


def _spread(split: tuple[int, ...]) -> int:
    return max(split) - min(split)
