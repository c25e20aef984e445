"""Finding the fastest layouts for sequences that differ in length.

Pricing every length of every layout would take too long. So the search gives a layout the memory of the
longest sequences and the time of its own mean micro-batch, and the finalists are then priced in full.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardwise.costs.constants import Constants
from shardwise.training.batching import batches
from shardwise.training.blocks import split_of
from shardwise.training.fitting import Fitter
from shardwise.training.layers import Cost, LayerCosts
from shardwise.training.layout import Layout
from shardwise.training.replay import steady_work_s
from shardwise.training.search import CUT_SWITCHES, Node, Search
from shardwise.training.space import Space
from shardwise.training.step import step_for, with_overheads_s
from shardwise.training.uneven import LengthPricer

_FINALISTS = 24  # beyond those that are asked for
_SLACK = 1.05  # how far the search's time may overstate the full price
_BYTES = tuple(name for name in Cost._fields if name.endswith("_bytes"))


class _Load(NamedTuple):
    """Mean lengths of the slowest replica's micro-batches."""

    mean: int
    first: float  # the longest, as a multiple of the mean
    opening: float  # those that fill the pipeline, likewise


class UnevenSearch(Search):
    def __init__(self, space: Space, constants: Constants, headroom_gib: float = 0) -> None:
        super().__init__(space, constants, headroom_gib, seq_len=max(1, int(space.job.mean_len)))
        self._lengths = LengthPricer(replace(self.machine, job=space.job))
        self._loads: dict[Hashable, _Load] = {}

    def best(self, top: int) -> list[tuple[float, Layout]]:
        """Finalists come in the search's order, until none can be among the fastest."""
        timed: list[tuple[float, Layout]] = []
        for guess_s, layout in islice(self.fastest(), top + _FINALISTS):
            if len(timed) >= top and guess_s > _SLACK * timed[top - 1][0]:
                break
            timed.append(self._timed(layout))
            timed.sort(key=lambda each: each[0])
        return sorted(map(self._polished, timed[:top]), key=lambda each: each[0])

    def costs(self, layout: Layout) -> LayerCosts:
        length = self._load(layout).mean
        key = (length, split_of(self.space.job, layout), *(getattr(layout, name) for name in CUT_SWITCHES))
        if key not in self._costs:
            usual, worst = self._lengths.costs(layout, length), self._lengths.worst_costs(layout)
            self._costs[key] = replace(
                worst,
                kinds=tuple(map(_with_bytes, usual.kinds, worst.kinds)),
                first=_with_bytes(usual.first, worst.first),
                last=_with_bytes(usual.last, worst.last),
                boundary_bytes=usual.boundary_bytes,
            )
        return self._costs[key]

    def _timed(self, layout: Layout) -> tuple[float, Layout]:
        return self._lengths.step(layout, self.state(layout)).time_s(), layout

    def _polished(self, timed: tuple[float, Layout]) -> tuple[float, Layout]:
        _, layout = timed
        _, moved = self.fitter(layout, self.costs(layout)).polished(layout)
        return timed if moved == layout else min(timed, self._timed(moved), key=lambda each: each[0])

    def _load(self, layout: Layout) -> _Load:
        job = self.space.job
        key = (layout.micro_batch * layout.dp, layout.pp, layout.length_multiple)
        if key not in self._loads:
            kinds = batches(job, layout)
            mean = float(kinds.shares @ kinds.lengths)

            def leading(count: int) -> float:
                counts = kinds.chances @ np.diff(np.minimum(kinds.counts.cumsum(axis=1), count), prepend=0)
                return max(1.0, float(counts @ kinds.lengths / counts.sum()) / mean)

            self._loads[key] = _Load(job.padded(round(mean), layout), leading(1), leading(layout.pp))
        return self._loads[key]

    def _grid_costs(self, costs: LayerCosts, grid: Layout) -> LayerCosts:
        return self.costs(grid)

    def _wait_s(self, layout: Layout, stage_s: float) -> float:
        """The bubble that long micro-batches add. The longest must pass every stage, whatever the vpp."""
        load, chunks = self._load(layout), math.inf if layout.schedule == "none" else layout.vpp
        return stage_s * (layout.pp - 1) * (load.first - load.opening + (load.opening - 1) / chunks)

    def _step_s(self, layout: Layout, stage_s: float, rest_s: float) -> float:
        wait_s = self._wait_s(layout, stage_s) if stage_s < math.inf else 0
        return super()._step_s(layout, stage_s, rest_s + wait_s)

    def _splits(self, fitter: Fitter, rest_s: float, unsplit: Layout) -> Iterator[Node]:
        wait_s = self._wait_s(unsplit, fitter.costs.whole.work_s / unsplit.pp)
        return super()._splits(fitter, rest_s + wait_s, unsplit)

    def _fit(self, fitter: Fitter, split: Layout) -> Iterator[Node]:
        """The finalists are replayed with their real lengths, so none is replayed here."""
        for layout in fitter.fitted(split):
            step = step_for(self.machine, layout, fitter.costs, fitter.state)
            wait_s = self._wait_s(layout, max(steady_work_s(layout, step.timings)))
            straggling_s = with_overheads_s(self.machine, wait_s) - with_overheads_s(self.machine, 0)
            yield step.least_time_s() + straggling_s, layout, None


def _with_bytes(times: Cost, memory: Cost) -> Cost:
    return times._replace(**{name: getattr(memory, name) for name in _BYTES})
