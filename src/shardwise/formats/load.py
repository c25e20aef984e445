"""The workload that a load's settings describe."""

import random
from itertools import accumulate

from shardwise.serving.settings import LoadSettings
from shardwise.serving.workload import Workload


def workload_from(settings: LoadSettings) -> Workload:
    rng, slots = random.Random(settings.get("seed", 0)), settings.get("concurrency")
    count = settings.get("num_requests", 10 * slots if slots else 1000)
    spread, rate = settings.get("length_spread", 0), settings.get("request_rate")
    inputs, outputs = (
        [max(1, round(mean * rng.uniform(1 - spread, 1 + spread))) for _ in range(count)]
        for mean in (settings["input_tokens"], settings["output_tokens"])
    )
    gaps = (rng.expovariate(rate) if rate else 0.0 for _ in range(count - 1))
    arrivals_s = list(accumulate(gaps, initial=0.0))
    return Workload(input_tokens=inputs, output_tokens=outputs, arrivals_s=arrivals_s, concurrency=slots)
