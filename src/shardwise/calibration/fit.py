"""Fitting constants to measurements, with priors that keep a few samples from giving nonsense."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardwise.costs.constants import FIELDS, Calibration, Constants, bounded, scopes
from shardwise.hardware.device import Device

Vector = NDArray[np.float64]
Unknown = tuple[str, str]  # a constant, and the scope of its factor; "" is its common value

_TYPICAL_MISS = 0.04  # misses well past this count in proportion to their size, not its square
_PROBE = 0.02
_SCOPE_DOUBT = {"": 1.0, "class": 0.7, "device": 0.4, "stack": 0.7}  # of the constant's own


@dataclass(frozen=True, kw_only=True, slots=True)
class Observation:
    """One measurement. `miss` is the logarithm of predicted over measured."""

    miss: Callable[[Constants], float]
    device: Device
    stack: str | None = None
    group: str  # measurements that share their errors, such as one source's; each group has an equal say
    informs: tuple[str, ...]  # the constants that it may move


@dataclass(frozen=True, slots=True)
class Fit:
    calibration: Calibration
    misses: Vector
    held_out_misses: Vector  # each with its own group left out of the fit


def fit(start: Calibration, observations: Sequence[Observation], *, say: float, rounds: int = 12) -> Fit:
    """Robust Gauss-Newton on the constants' logarithms. A group weighs as `say` independent measurements."""
    columns: dict[Unknown, int] = {}
    for observation in observations:
        for name in observation.informs:
            for scope in _scopes_of(observation, name):
                columns.setdefault((name, scope), len(columns))
    groups = np.array([observation.group for observation in observations])
    sizes = Counter(groups)
    weights: Vector = np.minimum(1.0, say / np.array([sizes[group] for group in groups]))
    doubts = np.array(
        [FIELDS[name].metadata["doubt"] * _SCOPE_DOUBT[scope.split("/")[0]] for name, scope in columns]
    )

    def loss(offsets: Vector, misses: Vector) -> float:
        robust = np.sqrt(1 + (misses / _TYPICAL_MISS) ** 2) - 1
        return float(weights @ robust + np.sum((offsets / doubts) ** 2) / 2)

    def solve(offsets: Vector, misses: Vector, slopes: Vector, weights: Vector) -> Vector:
        """The best offsets if the misses were linear in them."""
        moved = offsets
        for _ in range(20):
            linear = misses + slopes @ (moved - offsets)
            pulls = weights / _TYPICAL_MISS**2 / np.sqrt(1 + (linear / _TYPICAL_MISS) ** 2)
            normal = slopes.T @ (slopes * pulls[:, None]) + np.diag(doubts**-2)
            moved = np.linalg.solve(normal, slopes.T @ (pulls * (slopes @ offsets - misses)))
        return moved

    offsets, misses = np.zeros(len(columns)), _misses(start, observations)
    for _ in range(rounds):
        slopes = _slopes(_moved(start, columns, offsets), observations, columns, misses)
        step, before = solve(offsets, misses, slopes, weights) - offsets, loss(offsets, misses)
        for share in (1, 0.5, 0.2):
            tried = offsets + share * step
            tried_misses = _misses(_moved(start, columns, tried), observations)
            if loss(tried, tried_misses) < before:
                offsets, misses = tried, tried_misses
                break
        if loss(offsets, misses) > 0.998 * before:
            break

    held_out = np.empty_like(misses)
    for group in sizes:
        inside = groups == group
        without = _moved(start, columns, solve(offsets, misses, slopes, weights * ~inside))
        held_out[inside] = _misses(without, [each for each in observations if each.group == group])
    return Fit(_moved(start, columns, offsets), misses, held_out)


def _scopes_of(observation: Observation, name: str) -> tuple[str, ...]:
    return ("", *scopes(observation.device, observation.stack)[FIELDS[name].metadata["owner"]])


def _moved(start: Calibration, columns: dict[Unknown, int], offsets: Vector) -> Calibration:
    common = {name: start.common.get(name, getattr(Constants(), name)) for name in FIELDS}
    factors = defaultdict(dict, {scope: dict(values) for scope, values in start.factors.items()})
    for (name, scope), offset in zip(columns, offsets, strict=True):
        values = factors[scope] if scope else common
        values[name] = values.get(name, 1.0) * math.exp(offset)
    return Calibration(common, dict(factors))


def _misses(calibration: Calibration, observations: Sequence[Observation]) -> Vector:
    constants = cache(calibration.constants)
    return np.array([each.miss(constants(each.device, each.stack)) for each in observations])


def _slopes(
    calibration: Calibration, observations: Sequence[Observation], columns: dict[Unknown, int], misses: Vector
) -> Vector:
    """A factor of any scope moves an observation alike, so each constant is probed only once."""

    @cache
    def probed(device: Device, stack: str | None, name: str) -> Constants:
        values = calibration.unbounded(device, stack)
        return bounded({**values, name: values[name] * math.exp(-_PROBE)})

    slopes = np.zeros((len(observations), len(columns)))
    for row, each in enumerate(observations):
        for name in each.informs:
            slope = (misses[row] - each.miss(probed(each.device, each.stack, name))) / _PROBE
            for scope in _scopes_of(each, name):
                slopes[row, columns[name, scope]] = slope
    return slopes
