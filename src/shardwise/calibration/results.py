"""What calibrating reports."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Figure:
    """Means of |predicted - measured| / measured, each capped at 1; medians for heavy-tailed TTFT."""

    measured: str
    source: str
    rows: int
    error_before: float
    error_fitted: float
    error_held_out: float  # with each row predicted by a fit that did not see it


@dataclass(frozen=True, kw_only=True, slots=True)
class Calibrated:
    figures: tuple[Figure, ...]
    unpinned: tuple[str, ...]  # constants that the data touched, but could not pin down
    notes: tuple[str, ...]
    held_out: Mapping[str, Sequence[Mapping[str, Any]]] = field(
        repr=False
    )  # runs' rows with those predictions

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"figures": list(map(asdict, self.figures)), "unpinned": self.unpinned, "notes": self.notes}
