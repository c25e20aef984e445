"""Whether a space has any layout at all, and if not, why."""

from itertools import chain

from shardwise.training.config import rules
from shardwise.training.config.memo import Scope
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.search.space import Space

_SIZES = Scope(
    plus=("tp", "cp", "micro_batch", "ep", "etp", "cuda_graphs")
)  # only these limit the later steps


def pin_violation(space: Space) -> str | None:
    """Why the pinned settings are invalid on a cluster of any size, if they are."""
    job, pins = space.job, space.pins
    pp = pins.get("pp", 2 if pins.keys() & {"vpp", "schedule"} and pins.get("schedule") != "none" else 1)
    layout = resolve_layout(
        job, {"pp": pp, **pins, "etp": pins.get("etp", 1 if job.framework.free_etp else pins.get("tp", 1))}
    )
    violations = [rules.job_violations(job, layout), rules.schedule_violations(job, layout)]
    if "stage_layers" in pins:
        violations += [rules.split_violations(job, layout), rules.stage_violations(job, layout)]
    if layout.ep > 1 and not job.model.moe:
        return f"ep is {layout.ep}, but {job.model.name} has no experts; leave ep at 1."
    if job.global_batch % layout.micro_batch:
        return f"micro_batch {layout.micro_batch} does not divide global_batch {job.global_batch}."
    return next(chain(*violations), None)


def why_empty(space: Space) -> str | None:
    """Why no layout is legal: the violation from the latest step that the search reached. None if one is."""
    seen = set()
    for attention in space.layer_configs():
        for config in space.expert_configs(attention):
            if (key := _SIZES.key(config)) in seen:
                continue
            seen.add(key)
            for grid in space.grids(config):
                if any(
                    space.pipeline_options(sharded.but(**saving.option))
                    for sharded in space.shardings(grid)
                    for saving in space.savings(sharded)
                ):
                    return None
    if refusals := space.checker.refusals:
        return refusals[max(refusals)]
    job, pins = space.job, space.pins
    given = ", ".join(
        f"{name} {pins.get(name)}"
        for name in ("tp", "pp", "cp", "dp", "micro_batch", "ep", "etp")
        if name in pins
    )
    layout, sized = resolve_layout(job, pins), pins.keys() & {"tp", "cp"}
    violations = rules.layer_violations(job, layout) if sized else rules.unsupported(job, layout, "layers")
    return next(violations, None) or (
        f"No tp * pp * cp * dp makes {job.cluster.devices} devices with dp * micro_batch dividing "
        f"global_batch {job.global_batch}{f', given {given}' if given else ''}."
    )
