"""Saying why: a layout's bottleneck, and how far to trust its estimate."""

from collections.abc import Iterator, Mapping

from shardwise.costs.constants import Calibration
from shardwise.training.job import Job
from shardwise.training.layout import Layout
from shardwise.training.rules import schedule_faults

# Each part of a step, in words, and what shrinks it.
TIME_PARTS = {
    "matmul": ("matmuls", "only a lower precision or more devices shorten them"),
    "attention": ("attention", "only shorter sequences or more devices shorten it"),
    "small": ("small operators", "fused kernels or sequence_parallel shorten them"),
    "host": ("waiting for the host", "a larger micro_batch, or less tp and cp, keeps the device fed"),
    "recompute": ("recompute", "freeing memory with more pp, tp or zero would allow less"),
    "tp": ("tp traffic", "tp_overlap or less tp shortens it"),
    "cp": ("cp traffic", "less cp, or the other cp_mode, shortens it"),
    "ep": ("expert traffic", "keeping ep * etp inside a node shortens it"),
    "pp": ("pipeline sends", "less vpp or pp shortens them"),
    "bubble": ("pipeline bubble", "more vpp, more micro-batches or better balanced stages shrink it"),
    "dp": ("dp traffic", "more work a step, more pp or a faster network hides it"),
    "optimizer": ("optimizer", "a higher zero stage or a larger global_batch makes it matter less"),
    "overhead": ("stragglers and overhead", "a larger global_batch makes the fixed part matter less"),
}
_USEFUL = ("matmul", "attention")
_NOTABLE_SHARE = 0.1
MEMORY_MARGIN = 0.03  # of a device's memory: about the error of the best-measured runs' allocated peak


def bottleneck(breakdown_s: Mapping[str, float]) -> str:
    """The largest loss, if it takes a tenth of the step; or else the largest part of the model's own work."""
    loss = max((part for part in breakdown_s if part not in _USEFUL), key=breakdown_s.__getitem__)
    if breakdown_s[loss] >= _NOTABLE_SHARE * sum(breakdown_s.values()):
        return loss
    return max(breakdown_s, key=breakdown_s.__getitem__)


def caveats(job: Job, layout: Layout, calibration: Calibration, needed_gib: float) -> Iterator[str]:
    device = job.cluster.device
    yield from (f"{fault} This is what it would gain." for fault in schedule_faults(job, layout))
    if (1 - MEMORY_MARGIN) * device.hbm_gib < needed_gib <= device.hbm_gib:
        yield (
            f"Memory is tight: {needed_gib:.1f} of {device.hbm_gib:g} GiB are needed, which is within the "
            "estimate's error."
        )
    if not calibration.has_runs_on(device):
        yield f"No training run on {device.name} was measured, so the range is wider."
    if job.model.moe:
        yield "Routing is taken to be even; a skewed router costs more time and memory."
    if layout.schedule in ("gpipe", "zero-bubble", "dualpipev"):
        yield f"No measured run used the {layout.schedule} schedule."
