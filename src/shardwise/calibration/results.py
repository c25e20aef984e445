"""The results of `calibrate` and `train profile`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, field, replace
from pathlib import Path
from typing import Any

from shardwise.calibration.observations.pairs import Pair
from shardwise.costs.calibration import Calibration
from shardwise.frozen import frozen
from shardwise.training.results.plan import Plan


@frozen()
class Figure:
    """The error of one metric on one source's rows.

    An error is the mean of |predicted - measured| / measured, with each row capped at 1. For TTFT, which
    is heavy-tailed, it is the median.
    """

    measured: str  # the metric's name
    source: str
    rows: int
    error_before: float
    error_fitted: float
    error_held_out: float  # cross-validated: each row is predicted by a fit that did not see it


def saved_note(output: str | Path | None) -> str:
    """Where a fit's calibration went."""
    if output is None:
        return "The calibration was not saved; give --output to keep it."
    return f"Saved {output}; pass it to any command as --calibration."


@frozen(kw_only=True)
class Calibrated:
    figures: tuple[Figure, ...]
    learnt: tuple[str, ...] = ()  # sentences on how the site differs from what was assumed
    next_run: str | None = None  # the measurement that would teach the most
    unpinned: tuple[str, ...]  # constants that affect these measurements, but that they cannot identify
    notes: tuple[str, ...]
    # Under "train" and "serve", the runs' rows with their held-out predictions.
    held_out: Mapping[str, Sequence[Mapping[str, Any]]] = field(repr=False)
    pairs: tuple[Pair, ...] = field(default=(), repr=False)  # their measurements beside those predictions
    _inputs: tuple[str | Path, ...] = field(default=(), repr=False)
    # For a fit from the priors: under "train" and "serve", the calibration that left out each fold.
    _refits: Mapping[str, Mapping[str, Calibration]] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        others = ("learnt", "next_run", "unpinned", "notes")
        return {"figures": list(map(asdict, self.figures)), **{name: getattr(self, name) for name in others}}


@frozen()
class Sample:
    """One measurement, and its predictions before and after the fit. In seconds unless `kind` has a unit."""

    kind: str
    name: str
    measured: float
    before: float
    fitted: float

    @property
    def residual(self) -> float:
        return self.fitted / self.measured - 1


@frozen(kw_only=True)
class ProbeResult:
    name: str
    settings: Mapping[str, Any]  # a training probe's sizes and layout, or a sweep's number of `shapes`
    status: str  # planned, done, out of memory or failed
    cached: bool = False
    error: str | None = None
    log: str | None = None


@frozen(kw_only=True)
class Profile:
    """What `train profile` measured, what it fitted to that, and the plan that follows."""

    device: str
    probe_devices: int
    probes: tuple[ProbeResult, ...]
    dropped: tuple[tuple[str, str], ...]  # each one's name, and the reason
    samples: tuple[Sample, ...] = ()
    figures: tuple[Figure, ...] = ()
    learnt: tuple[str, ...] = ()
    unpinned: tuple[str, ...] = ()
    calibration: str | None = None  # the file that was written
    plan: Plan | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(replace(self, plan=None)) | {
            "plan": self.plan and self.plan.to_dict(),
            "dropped": [{"name": name, "reason": reason} for name, reason in self.dropped],
            "samples": [asdict(each) | {"residual": each.residual} for each in self.samples],
        }
