"""How much memory a layout may need, given the chance to fit and the headroom that are asked for.

The memory really needed is log-normal, so a least chance to fit is a margin of so many standard deviations.
The deviation depends on what a stage's memory is made of, and so each stage has a margin of its own.
"""

import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Final, NamedTuple

from shardwise.costs.constants import Constants
from shardwise.costs.site import MEMORY_FACTORS, Shares, Uncertainty
from shardwise.training.cost.allocator import Allocator, least_scale
from shardwise.training.cost.memory import GIB, StageMemory

EVEN_CHANCE = 0.5  # that of a layout which needs just what the device has
_WHOLE = ("memory", "cache", "runtime")  # the factors whose shares add up to 1
_USUAL_SHARES = {"memory": 0.94, "cache": 0.02, "runtime": 0.04}
_ROUNDING: Final = 1e-12  # so that a layout is within the limit that its own chance sets
_WIDEST_MARGIN = 50  # as a logarithm; it keeps the bounds finite


class Tolls(NamedTuple):
    """The least that each byte on a stage takes of `room_bytes`. A stage past that is not admitted."""

    state: float
    transient: float
    stuck: float
    runtime: float
    room_bytes: float


class _Spread:
    """`Uncertainty.sigma` for a list of the shares of `MEMORY_FACTORS`, which is ten times as quick."""

    def __init__(self, uncertainty: Uncertainty) -> None:
        self._least_sigma = uncertainty.least_sigma
        self._terms: list[tuple[int, int, float]] = [
            (MEMORY_FACTORS.index(one), MEMORY_FACTORS.index(other), value)
            for one, other, value in uncertainty.covariance
            if one in MEMORY_FACTORS and other in MEMORY_FACTORS
        ]

    def sigma(self, shares: list[float]) -> float:
        variance = 0.0
        for one, other, value in self._terms:
            variance += shares[one] * shares[other] * value
        return max(math.sqrt(max(0.0, variance)), self._least_sigma)


@dataclass(frozen=True)
class MemoryLimit:
    """`MemoryLimit(size)` admits whatever needs no more than that."""

    capacity_bytes: float
    most_bytes: float = math.inf  # what the headroom leaves
    deviations: float = 0  # negative for a chance below a half
    uncertainty: Uncertainty = field(default_factory=Uncertainty)
    least_margin: float = 0  # a lower bound on any stage's deviations * sigma
    ceiling_bytes: float = field(init=False, compare=False)  # no stage may need more, whatever it holds
    _spread: "_Spread" = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ceiling_bytes", self._room_bytes(self.least_margin))
        object.__setattr__(self, "_spread", _Spread(self.uncertainty))

    def room_bytes(self, allocator: Allocator, stage: StageMemory) -> float:
        """The most that a stage of this make-up may need."""
        sigma = self._spread.sigma(allocator.needed_share_list(stage)) if self.deviations else 0.0
        return self._room_bytes(max(self.least_margin, self.deviations * sigma))

    def admits(self, allocator: Allocator, stage: StageMemory) -> bool:
        return self.admits_all(allocator, [stage])

    def admits_all(self, allocator: Allocator, stages: list[StageMemory]) -> bool:
        """A stage's own margin is slower to work out, so all are first held to the ceiling."""
        return all(allocator.needed_bytes(stage) <= self.ceiling_bytes for stage in stages) and all(
            allocator.needed_bytes(stage) <= self.room_bytes(allocator, stage) for stage in stages
        )

    def tolls(self, constants: Constants, transient_share: float | None = None) -> Tolls:
        """With a `transient_share`, they are closest to the truth for a stage of that make-up.

        Sigma is a norm of the shares, and so is never below its tangent there. Nor is the exponential. The
        two tangents make the limit linear in the bytes. Without one, they state only `ceiling_bytes`.
        """
        plain = _tolls(constants, dict.fromkeys(_WHOLE, 1), self.ceiling_bytes)
        if transient_share is None or self.deviations <= 0:
            return plain
        shares = {**_USUAL_SHARES, "activations": transient_share}
        if not (sigma := math.sqrt(max(0, self.uncertainty.between(shares, shares)))):
            return plain
        margin = self.deviations * sigma
        weights = {
            name: (1 - margin if name in _WHOLE else 0)
            + self.deviations * self.uncertainty.between(shares, {name: 1}) / sigma
            for name in MEMORY_FACTORS
        }
        tolls = _tolls(constants, weights, self.capacity_bytes * math.exp(_ROUNDING - margin))
        return tolls if min(tolls) > 0 and tolls.room_bytes < self.ceiling_bytes else plain

    def scaled(self, factor: float) -> "MemoryLimit":
        """The same limit on a device with that much more memory."""
        return replace(self, capacity_bytes=factor * self.capacity_bytes, most_bytes=factor * self.most_bytes)

    def _room_bytes(self, margin: float) -> float:
        return min(self.most_bytes, self.capacity_bytes * math.exp(_ROUNDING - margin))


def _tolls(constants: Constants, weights: Shares, room_bytes: float) -> Tolls:
    """From a weight for the bytes behind each of `Allocator.shares`."""
    scale, memory = constants.memory_scale, weights["memory"]
    offset = min(0, memory * (constants.offset_scale - 1) + weights.get("offset", 0) * constants.offset_scale)
    transient = constants.activation_scale * (memory + weights.get("activations", 0))
    return Tolls(
        max(0, scale * (memory + offset)),
        max(0, scale * (transient + offset)),
        weights["cache"],
        weights["runtime"],
        room_bytes,
    )


def memory_limit(
    capacity_gib: float,
    constants: Constants,
    uncertainty: Uncertainty,
    min_fit_chance: float,
    headroom_gib: float | None = None,
) -> MemoryLimit:
    deviations = NormalDist().inv_cdf(min(max(min_fit_chance, math.ulp(0)), math.nextafter(1, 0)))
    sigma = _least_sigma(uncertainty) if deviations >= 0 else _most_sigma(uncertainty, constants)
    return MemoryLimit(
        capacity_bytes=capacity_gib * GIB,
        most_bytes=math.inf if headroom_gib is None else (capacity_gib - headroom_gib) * GIB,
        deviations=deviations,
        uncertainty=uncertainty,
        least_margin=max(-_WIDEST_MARGIN, deviations * sigma),
    )


def _least_sigma(uncertainty: Uncertainty) -> float:
    """The least sigma of any shares in which those of `_WHOLE` add up to 1.

    Gram-Schmidt, under the covariance, takes from one such set of shares every change that keeps the sum.
    """

    def without(shares: Shares, change: Shares) -> Shares:
        variance = uncertainty.between(change, change)
        weight = uncertainty.between(shares, change) / variance if variance > _ROUNDING else 0
        return {name: shares.get(name, 0) - weight * change.get(name, 0) for name in MEMORY_FACTORS}

    first, *_ = _WHOLE
    shares: Shares = {first: 1}
    changes: list[Shares] = [
        {name: 1, first: -1 if name in _WHOLE else 0} for name in MEMORY_FACTORS if name != first
    ]
    while changes:
        change = changes.pop()
        shares, *changes = (without(each, change) for each in (shares, *changes))
    return uncertainty.sigma(shares)


def _most_sigma(uncertainty: Uncertainty, constants: Constants) -> float:
    """The triangle inequality, with each share outside `_WHOLE` at its largest."""
    alone = {name: uncertainty.sigma({name: 1}) for name in MEMORY_FACTORS}
    most_scale = constants.memory_scale * max(constants.activation_scale, constants.offset_scale)
    others = math.fsum(sigma for name, sigma in alone.items() if name not in _WHOLE)
    return max(alone[name] for name in _WHOLE) + others * most_scale / max(least_scale(constants), _ROUNDING)
