"""The answer to "how should this job be laid out?", over one cluster or several."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from shardwise.costs.constants import Calibration
from shardwise.training.estimate import Estimate, estimate
from shardwise.training.explain import MEMORY_MARGIN
from shardwise.training.search import Search
from shardwise.training.shortfall import leanest, smallest_cluster, why_illegal
from shardwise.training.space import Space


@dataclass(frozen=True, kw_only=True, slots=True)
class ClusterPlan:
    """One cluster at one precision. Where nothing fits, the last three fields say how near it comes."""

    device: str
    devices: int
    precision: str
    plans: tuple[Estimate, ...]
    layouts_considered: int
    reason: str | None = None
    nearest_miss: Estimate | None = None
    smallest_devices: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """`plans` is fastest first, and empty when nothing fits."""

    plans: tuple[Estimate, ...]
    layouts_considered: int
    clusters: tuple[ClusterPlan, ...]
    why: str | None = None  # what separates the first from the second
    baseline: Estimate | None = None  # the layout of the script or plan that the job came from
    speedup: float | None = None  # of the first plan over that
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

        def plain(result: Estimate | None) -> dict[str, Any] | None:
            return result.to_dict() if result else None

        def summary(cluster: ClusterPlan) -> dict[str, Any]:
            fields = asdict(replace(cluster, plans=(), nearest_miss=None))
            del fields["plans"]
            return fields | {
                "best": plain(next(iter(cluster.plans), None)),
                "nearest_miss": plain(cluster.nearest_miss),
            }

        return {
            "plans": [plan.to_dict() for plan in self.plans],
            "layouts_considered": self.layouts_considered,
            "why": self.why,
            "baseline": plain(self.baseline),
            "speedup": self.speedup,
            "clusters": [summary(cluster) for cluster in self.clusters],
            "notes": self.notes,
        }


def plan_cluster(space: Space, calibration: Calibration, top: int, headroom_gib: float | None) -> ClusterPlan:
    """Unless told a headroom, leave a margin for the estimate's error, where some layout allows that."""
    job = space.job
    device = job.cluster.device
    constants = calibration.constants(device, job.framework.name)
    for free_gib in (MEMORY_MARGIN * device.hbm_gib, 0) if headroom_gib is None else (headroom_gib,):
        search = Search(space, constants, free_gib)
        if plans := tuple(estimate(job, layout, calibration) for _, layout in search.best(top)):
            break
    result = ClusterPlan(
        device=device.name,
        devices=job.cluster.devices,
        precision=space.pins.get("precision", "bf16"),
        plans=plans,
        layouts_considered=search.considered,
    )
    if plans:
        return result
    layout = leanest(search)
    miss = estimate(job, layout, calibration) if layout else None
    room = f"{device.hbm_gib - free_gib:g} GiB"
    reason = (
        f"The leanest layout needs {miss.needed_gib:.1f} GiB a device, and has {room}."
        if miss
        else why_illegal(space)
    )
    smallest = smallest_cluster(space, constants, free_gib)
    return replace(result, reason=reason, nearest_miss=miss, smallest_devices=smallest)


def ranked(clusters: Sequence[ClusterPlan], top: int) -> tuple[Estimate, ...]:
    plans = (plan for cluster in clusters for plan in cluster.plans)
    return tuple(sorted(plans, key=lambda plan: plan.step_time_s)[:top])
