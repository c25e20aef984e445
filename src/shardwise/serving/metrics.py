"""What a simulation's requests add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from shardwise.serving.request import Request

_GROWING_WAIT = 0.02  # seconds of further waiting for each second of the run


@dataclass(frozen=True, kw_only=True, slots=True)
class Summary:
    mean: float
    median: float
    p90: float
    p99: float
    max: float


def percentile(ordered: Sequence[float], share: float) -> float:
    """Linear between neighbours, as NumPy's is."""
    index, part = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(index)]
    return low + part * (ordered[int(index) + 1] - low) if part else low


def summary_ms(times_s: Sequence[float]) -> Summary:
    """All zeros where there is nothing to sum up."""
    ordered = sorted(times_s) or [0.0]
    median, p90, p99, most = (1e3 * percentile(ordered, share) for share in (0.5, 0.9, 0.99, 1))
    return Summary(mean=1e3 * fmean(ordered), median=median, p90=p90, p99=p99, max=most)


def falls_behind(served: Sequence[Request]) -> bool:
    """Whether waiting grows through the run, and far past what serving a prompt takes.

    `served` is in order of arrival. Its last fifth is held against its first and its middle one.
    """
    size = max(1, len(served) // 5)
    middle = (len(served) - size) // 2
    first, halfway, last = served[:size], served[middle : middle + size], served[-size:]

    def wait_s(requests: Sequence[Request]) -> float:
        return fmean(request.queue_s for request in requests)

    def grows(early: Sequence[Request]) -> bool:
        between_s = fmean(request.arrival_s for request in last) - fmean(
            request.arrival_s for request in early
        )
        return wait_s(last) - wait_s(early) > _GROWING_WAIT * between_s

    service_s = fmean(request.ttft_s - request.queue_s for request in last)
    return len(served) > 2 and wait_s(last) > 2 * service_s and grows(first) and grows(halfway)
