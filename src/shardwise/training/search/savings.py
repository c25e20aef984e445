"""The ways in which a layout can spend time to keep fewer activations: recompute, and offload."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwise.training.config.job import Job
from shardwise.training.config.layout import CudaGraphs, Layout, OffloadModule
from shardwise.training.config.recompute import recompute_ladder

GRAPH_MODES: tuple[CudaGraphs, ...] = ("full", "partial", "none")  # none is faster than an earlier one
OFFLOAD_SETTINGS = ("activation_offload", "offload_modules", "offload_layers")
SAVING_SETTINGS = ("recompute", "recompute_layers", "recompute_modules", *OFFLOAD_SETTINGS)
_EVERYTHING = frozenset(("layers",))
_Modules = tuple[OffloadModule, ...]
_IN_EXPERTS: _Modules = ("expert_fc1", "moe_act")
_NORMS: _Modules = ("attn_norm", "mlp_norm")
_ATTENTION: _Modules = ("attn_proj", "core_attn", "qkv_linear")


class Saving(NamedTuple):
    """One choice of what to recompute and what to offload."""

    option: dict[str, Any]  # its settings, with the first of `graphs`
    graphs: Sequence[CudaGraphs]  # the modes that it can run under, fastest first
    offloaded: frozenset[str]


def savings_of(
    job: Job, layout: Layout, option: dict[str, Any], graphs: Sequence[CudaGraphs]
) -> list[Saving]:
    """`layout` has the settings in `option`, and can run under these `graphs`.

    Experts keep more under a graph of the whole step, so that mode cannot stand for the others.
    """
    offloaded = frozenset[str]()
    if option.get("activation_offload"):
        offloaded = frozenset(layout.offload_modules) or _EVERYTHING
    parts = (graphs[:1], graphs[1:]) if job.model.moe and graphs[0] == "full" else (graphs,)
    return [Saving(option | {"cuda_graphs": own[0]}, own, offloaded) for own in parts if own]


def recompute_options(job: Job, layout: Layout, pins: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """From the least recompute to the most. How many layers `full` takes is settled with the stages."""
    layers, named = pins.get("recompute_layers"), pins.get("recompute_modules")
    implied = ("full",) if layers is not None else ("selective",) if named else job.framework.recompute
    layers = None if (layers or 0) >= len(job.model.layers) else layers
    for kind in [pins["recompute"]] if "recompute" in pins else implied:
        option = {"recompute": kind if layers != 0 else "none", "recompute_layers": layers or None}
        sets: list[tuple[str, ...]] = [()]
        if option["recompute"] == "selective":
            sets = _module_sets(job, layout) if named is None else [tuple(sorted(set(named)))]
        yield from (option | {"recompute_modules": modules} for modules in sets)


def _module_sets(job: Job, layout: Layout) -> list[tuple[str, ...]]:
    """The ladder, with the framework's default, which names no module, in its place among them."""
    own, ladder = set(_default_modules(job, layout)), recompute_ladder(job, layout.attention == "flash")
    place = next((index for index, rung in enumerate(ladder) if own <= set(rung)), 0)
    return [*ladder[:place], (), *(rung for rung in ladder[place:] if own != set(rung))]


def _default_modules(job: Job, layout: Layout) -> list[str]:
    return job.selective_modules(layout.tp, layout.sequence_parallel, layout.attention == "flash")


def offload_options(job: Job, pins: Mapping[str, Any], recompute: str) -> Iterator[dict[str, Any]]:
    """No offload, a few sets of modules, and the framework's own default.

    A framework that takes memory features has its offload among those.
    """
    if job.framework.takes_features:
        yield {}
        return
    named, layers = pins.get("offload_modules"), pins.get("offload_layers")
    wanted = pins.get("activation_offload", True if named or layers is not None else None)

    def option(modules: Sequence[str]) -> dict[str, Any]:
        modules = tuple(sorted(set(modules)))
        return {"activation_offload": True, "offload_modules": modules, "offload_layers": layers}

    if not wanted:
        yield {"activation_offload": False, "offload_modules": (), "offload_layers": None}
    nothing_left = recompute == "full" and not job.framework.offload_replaces_recompute
    if wanted is False or (nothing_left and not wanted):
        return
    if named is None:
        yield from map(option, (_IN_EXPERTS if job.model.moe else _NORMS, _ATTENTION))
    yield option(named or ())
