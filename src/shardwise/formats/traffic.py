"""The load that a search scales, from a load's settings."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, cast

from shardwise.formats.load import workload_from
from shardwise.serving.metrics import percentile
from shardwise.serving.planning.goal import Traffic
from shardwise.serving.settings import LoadSettings
from shardwise.serving.workload import Workload

_PACING = ("request_rate", "concurrency", "num_requests", "rate_multiplier")
_SAMPLE = 2000


def is_paced(settings: LoadSettings) -> bool:
    """Whether requests come at times of their own, so that a search can try other rates."""
    return "concurrency" not in settings and settings.get("load") not in ("closed", "offline", "static")


def traffic_from(settings: LoadSettings, share: float) -> Traffic:
    """`share` is the targets' percentile."""
    open_loop: Any = {name: value for name, value in settings.items() if name not in _PACING}
    if not is_paced(settings):
        open_loop.pop("load", None)
    if traced := "trace" in settings:
        own_times = is_paced(settings) and settings.keys().isdisjoint(("load", "burstiness"))
        count = {"num_requests": settings["num_requests"]} if "num_requests" in settings else {}
        sample = workload_from(open_loop | count | ({} if own_times else {"request_rate": 1}))
        sample = sample if sample.request_rate else workload_from(open_loop | count | {"request_rate": 1})
    else:
        sample = _generated(open_loop, 1, _SAMPLE)
    inputs, outputs, computed = sample.input_tokens, sample.output_tokens, 1 - sample.prefix_hit_rate
    return Traffic(
        at=partial(_scaled, sample) if traced else partial(_generated, open_loop),
        replays=traced,
        input_tokens=max(1, computed * fmean(inputs)),
        long_input_tokens=max(1, computed * percentile(sorted(inputs), share)),
        context_tokens=fmean(
            [prompt + output / 2 for prompt, output in zip(inputs, outputs, strict=True)], outputs
        ),
        output_tokens=fmean(outputs),
        longest=max(map(sum, zip(inputs, outputs, strict=True))),
    )


def closed_loop(settings: LoadSettings, slots: int) -> Workload:
    """Few requests a slot where slots are many, since each is simulated."""
    lengths = {
        name: value for name, value in settings.items() if name not in (*_PACING, "load", "burstiness")
    }
    count = slots * min(10, max(3, 2000 // slots))
    return workload_from(cast(LoadSettings, {**lengths, "concurrency": slots, "num_requests": count}))


def _generated(settings: LoadSettings, rate: float, count: int) -> Workload:
    return workload_from({**settings, "request_rate": rate, "num_requests": count})


def _scaled(workload: Workload, rate: float, _: int) -> Workload:
    stretch = (workload.request_rate or rate) / rate
    return replace(workload, arrivals_s=[time_s * stretch for time_s in workload.arrivals_s])
