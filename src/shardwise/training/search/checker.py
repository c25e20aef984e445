"""Asking the rules about partly chosen layouts. Most answers are memoized on the settings that they read."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, get_args

from shardwise.training.config import rules
from shardwise.training.config.declaration import SearchStep
from shardwise.training.config.framework import Rule
from shardwise.training.config.job import Job
from shardwise.training.config.layout import CudaGraphs, Layout
from shardwise.training.config.settings import Settings
from shardwise.training.config.switches import switch_options
from shardwise.training.config.traced import Traced
from shardwise.training.search.savings import GRAPH_MODES, SAVING_SETTINGS

Option = dict[str, Any]  # values for the settings of one step

OVERLAPPING = {"ep_overlap": True, "dp_overlap": False}  # a framework may lack the two together
_STEPS = get_args(SearchStep)


class Checker:
    """For a job's layouts that agree with the `pins`."""

    def __init__(self, job: Job, pins: Settings) -> None:
        self._job, self._pins = job, pins
        self.refusals: dict[int, str] = {}  # the first violation at each step, by the step's number
        self.graph_modes, self.can_save = Traced(self._graph_modes).of, Traced(self._can_save).of
        self.can_overlap, self.overlap = Traced(self._can_overlap).of, Traced(self._overlap).of
        self._lacked = {step: Traced(partial(self._first_lacked, step)) for step in _STEPS}
        self.switches = cache(self._switches)

    def legal(
        self,
        step: SearchStep,
        layout: Layout,
        options: Iterable[Option],
        groups: Sequence[Rule],
        left_out: tuple[str, ...] = (),
    ) -> list[Option]:
        """The options that break none of the rules, each with every combination of the step's switches."""
        legal, switches_of = [], self.switches(step, left_out).of
        for option in options:
            for switches in switches_of(layout, option):
                changed = layout.but(**option, **switches)
                if not (violation := self._lacked[step].of(changed) or self._violation(changed, groups)):
                    legal.append(option | switches)
                elif step != "pipeline" or changed.pp > 1:
                    self._passes(step, violation)
        if step == "experts" and (unlaunched := self._job.framework.launch_rules.get("etp")):
            return [each for each in legal if not any(unlaunched(self._job, layout.but(**each)))] or legal
        return legal

    def suits_experts(self, layout: Layout) -> bool:
        """Whether the experts' copies can be sharded as the rest is."""
        return self._passes("sharding", next(rules.expert_state_violations(self._job, layout), None))

    def _switches(self, step: SearchStep, left_out: tuple[str, ...]) -> Traced[list[Option]]:
        """Those that are `left_out` stay off."""
        return Traced(partial(switch_options, step, pins={**self._pins, **dict.fromkeys(left_out, False)}))

    def _graph_modes(self, layout: Layout) -> tuple[CudaGraphs, ...]:
        """Fastest first. The earlier steps have already checked a pinned mode."""
        if "cuda_graphs" in self._pins:
            return (self._pins["cuda_graphs"],)
        graphed = (layout.but(cuda_graphs=mode) for mode in GRAPH_MODES)
        return tuple(
            each.cuda_graphs
            for each in graphed
            if not any(rules.setting_violations(self._job, each, "cuda_graphs", "dispatcher"))
        )

    def _can_save(self, layout: Layout) -> bool:
        """Whether its recompute and offload can run, under its graphs."""
        violations = chain(
            rules.setting_violations(self._job, layout, "cuda_graphs", *SAVING_SETTINGS),
            rules.module_violations(self._job, layout),
            rules.recompute_violations(self._job, layout),
        )
        return self._passes("recompute", next(violations, None))

    def _can_overlap(self, layout: Layout) -> bool:
        wanted = self._pins.get("ep_overlap", True)
        return wanted and not any(rules.setting_violations(self._job, layout, "ep_overlap"))

    def _overlap(self, layout: Layout) -> Option | None:
        """The changes with which it runs under ep_overlap, if any will do."""
        for change in ({"ep_overlap": True}, OVERLAPPING)[: 1 if "dp_overlap" in self._pins else 2]:
            violations = rules.setting_violations(self._job, layout.but(**change), "ep_overlap")
            if self._passes("pipeline", next(violations, None)):
                return change
        return None

    def _first_lacked(self, step: SearchStep, layout: Layout) -> str | None:
        return next(rules.unsupported(self._job, layout, step), None)

    def _violation(self, layout: Layout, groups: Sequence[Rule]) -> str | None:
        for group in groups:
            for violation in group(self._job, layout):
                return violation
        return None

    def _passes(self, step: SearchStep, violation: str | None) -> bool:
        """Whether there is no violation. A step's first is kept."""
        if violation:
            self.refusals.setdefault(_STEPS.index(step), violation)
        return not violation
