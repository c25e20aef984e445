"""A calibration: the constants' values, what is known of the user's site, and what is still unknown."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import field, replace
from functools import cached_property, lru_cache

from shardwise.costs.chips import CHIP_FACTORS
from shardwise.costs.constants import CLASS_PRIORS, FIELDS, PRIORS, Constants, Owner, at_site, capped
from shardwise.costs.evidence import PRIOR_SCATTER, Z_80, Evidence, Extent
from shardwise.costs.site import MEMORY_FACTORS, TIME_FACTORS, Case, Effect, Shares, Site, Uncertainty
from shardwise.frozen import frozen
from shardwise.hardware.device import Device

_CASES_KEPT = 8


def scopes(device: Device, stack: str | None) -> dict[Owner, tuple[str, ...]]:
    """The scopes whose factors apply to each kind of constant, widest first."""
    return {
        "device": (f"class/{device.device_class}", f"device/{device.name}"),
        "stack": (f"stack/{stack}",) if stack else (),
        "common": (),
    }


@frozen(slots=False)
class Calibration:
    """A constant is its common value times the factor of each scope that applies, and then the site's."""

    common: Mapping[str, float] = field(default_factory=dict)
    factors: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    train: Evidence = field(default_factory=lambda: Evidence(scatter=PRIOR_SCATTER["train"]))
    serve: Evidence = field(default_factory=lambda: Evidence(scatter=PRIOR_SCATTER["serve"]))
    site: Site = field(default_factory=Site)

    def own_factors(self, device: Device) -> Mapping[str, float]:
        """The device's factors or, if it has none, those of the first device in `device.like` that has."""
        found = (self.factors.get(f"device/{name}") for name in (device.name, *device.like))
        return next(filter(None, found), {})

    def inherited(self, devices: Iterable[Device]) -> "Calibration":
        """An equivalent calibration with inherited factors copied to each device, for a fit to adjust."""
        taken = {f"device/{each.name}": own for each in devices if (own := self.own_factors(each))}
        return replace(self, factors={**self.factors, **taken})

    def uncapped(self, device: Device, stack: str | None) -> dict[str, float]:
        """Each constant's value, before its physical cap is applied."""
        chains, priors, values = scopes(device, stack), CLASS_PRIORS.get(device.device_class, {}), {}
        by_scope = self.inherited([device]).factors
        for name, constant in FIELDS.items():
            factors = (by_scope.get(scope, {}).get(name, 1) for scope in chains[constant.metadata["owner"]])
            values[name] = math.prod(
                factors, start=priors.get(name, 1) * self.common.get(name, getattr(PRIORS, name))
            )
        of_class = by_scope.get(chains["device"][0], {})
        for name, adjust in CHIP_FACTORS.items():  # a fit of the device itself starts from these
            usual = self.common.get(name, getattr(PRIORS, name)) * of_class.get(name, 1)
            values[name] *= adjust(device, usual)
        return values

    def constants(self, device: Device, stack: str | None) -> Constants:
        """The constants without the site. A prediction takes them from `at`."""
        return capped(self.uncapped(device, stack))

    def at(self, case: Case) -> Constants:
        return self._at(case)

    @cached_property
    def _at(self) -> Callable[[Case], Constants]:
        """A plan asks about one case many times."""
        return lru_cache(_CASES_KEPT)(
            lambda case: at_site(self.constants(case.device, case.stack), self.site.factors_for(case))
        )

    def evidence(self, case: Case) -> Evidence:
        return self.serve if case.work == "serve" else self.train

    def priors(self, case: Case, factors: Collection[str]) -> dict[Effect, float]:
        """The site's effects on these factors of a case, each with its prior sigma."""
        evidence = self.evidence(case)
        effects = evidence.priors(case, self.site.scopes(case))
        return {effect: evidence.scatter[key] for key, effect in effects if effect.factor in factors}

    def spread(self, case: Case, shares: Shares, extent: Extent) -> float:
        """The 80% range of a time runs from the time / (1 + spread) to the time * (1 + spread)."""
        evidence = self.evidence(case)
        if (fixed := evidence.fixed_spread(case)) is not None:
            return fixed
        uncertainty = self.uncertainty(case, TIME_FACTORS, outside=bool(evidence.outside(extent)))
        return math.expm1(Z_80 * uncertainty.sigma(shares))

    def memory_uncertainty(self, case: Case) -> Uncertainty:
        """Of the memory that a layout needs, in which waste has the same share as all tensors.

        A margin that the file fixes is kept free by any layout with a 90% chance to fit.
        """
        margin = self.train.memory_margins.get(case.stack or "", self.train.memory_margin)
        covariance = defaultdict[tuple[str, str], float](float)
        for one, other, value in self.uncertainty(case, (*MEMORY_FACTORS, "waste")).covariance:
            covariance[one.replace("waste", "memory"), other.replace("waste", "memory")] += value
        return Uncertainty(
            tuple((*pair, each) for pair, each in covariance.items()), -math.log1p(-margin) / Z_80
        )

    def uncertainty(self, case: Case, factors: Collection[str], outside: bool = False) -> Uncertainty:
        """Of one new run: what is unknown of the site, and the scatter of runs within a site."""
        return self._uncertainties(case, tuple(factors), outside)

    @cached_property
    def _uncertainties(self) -> Callable[[Case, tuple[str, ...], bool], Uncertainty]:
        return lru_cache(_CASES_KEPT)(self._uncertainty)

    def _uncertainty(self, case: Case, factors: tuple[str, ...], outside: bool) -> Uncertainty:
        evidence, covariance = self.evidence(case), defaultdict[tuple[str, str], float](float)
        for one, other, value in self.site.covariances(self.priors(case, factors)):
            covariance[one.factor, other.factor] += value
        for key, factor in evidence.run_scatter(case, outside):
            if factor in factors:
                covariance[factor, factor] += evidence.scatter[key] ** 2
        return Uncertainty(tuple((*pair, value) for pair, value in covariance.items()))
