"""A lower bound on the busiest stage's time, over every split of the layers that could fit in memory.

It counts whole layers, of the kinds that hold most of the parameters, and takes each to be as light as the
lightest of them. Memory gives each stage room for so many, and the rest must go to the other stages.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import Final, NamedTuple

from shardwise.models.architecture import Model
from shardwise.models.operators import Split
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.search.bounds import Hiding, Upkeep, Work
from shardwise.training.search.memory_bounds import Activations, Budget

ALL: Final = 2**20  # more layers than any stage has
_ALIKE: Final = 0.75  # a kind with this share of the main kind's parameters is counted with it


def main_kinds(model: Model) -> tuple[list[int], int]:
    """The indices of the kinds of layer that are counted, and how many layers they have."""
    counts = list(model.layer_counts.values())
    sizes = [
        math.fsum(each.parameters for each in layer.operators(model.backbone, Split()))
        for layer in model.layer_counts
    ]
    _, size = max([(count * size, size) for count, size in zip(counts, sizes, strict=True)])
    main = [kind for kind, own in enumerate(sizes) if own >= _ALIKE * size]
    return main, sum(counts[kind] for kind in main)


class Held:
    """The micro-batches that a stage's layers hold at one point of a step."""

    def __init__(
        self, each: int, more: int = 0, part: int = 0, parts: int = 1, redone_share: float = 0.0
    ) -> None:
        self.each = each  # every layer holds so many
        self.more, self.part, self.parts = more, part, parts  # and of n layers, n * part // parts hold more
        self.redone_share = redone_share  # the most of the stage's recomputed layers that are among those


class Pipeline(NamedTuple):
    """What the bound knows of a schedule. The stage with the head comes last."""

    stages: list[Held]
    shares_ends: bool  # whether that stage also has the embedding
    chunks: int  # a stage recomputes a multiple of so many layers
    redone_share: float  # the least of them that a stage really has, if it has as many layers
    last_redone_share: float  # the same for the stage with the head, whose last chunk may be short


@cache
def pipeline_for(pp: int, vpp: range, v_shaped: bool, count: int, level: bool) -> Pipeline:
    """For any of the values in `vpp`, and `count` micro-batches; more than 2 * pp change nothing.

    If the split is `level`, a stage's chunks differ by a layer at most, but for a shorter last one.
    """
    least, most, stages = vpp[0], vpp[-1], list[Held]()
    for stage in range(pp):
        later = pp - stage
        if v_shaped:  # on the way down the V, and on the way up
            stages.append(Held(stage + 1, 2 * later - 1, 1, 2, 1 / 2) if level else Held(stage + 1))
        elif least == 1 or not level or count < pp:
            stages.append(Held(min(later, count)))
        elif (odd := min(2 * later - 1, count)) >= pp:  # the first chunk holds `odd`, and the others pp
            stages.append(Held(pp, odd - pp, 1, most, 1 / least))
        else:  # the last chunk does
            stages.append(Held(odd, pp - odd, least - 1, least, 1 - 1 / most))
    return Pipeline(
        stages[::-1] if v_shaped else stages,
        v_shaped or pp == 1,
        least if least == most else 1,
        1 if level or most == 1 else 0,
        1 if most == 1 else 1 - 1 / max(2, least) if level else 0,
    )


class Pace:
    """Lower bounds on what a step spends on one layer, on recomputing it, and on the head."""

    def __init__(
        self, layer_s: float, redo_s: float, last_s: float, mean_s: float, hideable_s: float
    ) -> None:
        self.layer_s, self.redo_s, self.last_s = layer_s, redo_s, last_s
        # All that the mean stage spends, but on the layers that it may or may not recompute.
        self.mean_s = mean_s
        self.hideable_s = hideable_s  # the exposed traffic in that, which more work would hide
        self.tower_s = 0.0  # what the first stage spends on a vision tower
        self.stage_s = 0.0  # the mean stage's passes of one micro-batch
        self.passes_share = 0.0  # the least of any stage's step that its passes of one micro-batch take

    def mean_with(self, more_s: float) -> float:
        """The `mean_s` with so much more work."""
        return self.mean_s + max(0.0, more_s - self.hideable_s)

    def slowed(self, more_s: float, layers: float) -> "Pace":
        """With so much more for each layer, of which the mean stage has so many."""
        mean_s, hideable_s = self.mean_with(layers * more_s), max(0.0, self.hideable_s - layers * more_s)
        slower = Pace(self.layer_s + more_s, self.redo_s, self.last_s, mean_s, hideable_s)
        slower.tower_s, slower.stage_s, slower.passes_share = self.tower_s, self.stage_s, self.passes_share
        return slower


def pace_for(
    cost_model: CostModel,
    costs: LayerCosts,
    main: Sequence[int],
    work: Work,
    upkeep: Upkeep,
    hiding: Hiding,
    pp: int,
    count: float,
) -> Pace:
    """For a step of `count` micro-batches."""
    kinds, kinds_s, shared = costs.kinds, work.kinds_s, costs.shared_parameters
    layer_s = min([count * kinds_s[each] + upkeep.once_s(kinds[each]) for each in main])
    traffic_s, once_s = upkeep.traffic_s(costs.whole, shared), upkeep.once_s(costs.whole, shared)
    mean_s = (count * (work.whole_s + cost_model.exposed_s(traffic_s, work.whole_s)) + once_s) / pp
    hideable_s = count * cost_model.hideable * max(0.0, traffic_s - work.whole_s) / pp
    if pp == 1:  # the one stage has all else too
        whole_s = count * (work.whole_s + cost_model.exposed_s(traffic_s, math.inf)) + once_s
        layers = sum([costs.counts[each] for each in main])
        return Pace(
            layer_s,
            count * min([kind.full_s for kind in kinds]),
            whole_s - layers * layer_s,
            mean_s,
            hideable_s,
        )
    # Another kind of layer may be recomputed in a main one's place, but then the stage has it to run.
    redo_s = count * min(
        [kind.full_s + (0 if each in main else kinds_s[each]) for each, kind in enumerate(kinds)]
    )
    last_s = count * work.last_s + upkeep.once_s(costs.last, shared)
    if hiding.v_share:  # they may hide traffic that the layers' own work does not
        if any(kinds[each].ep_s > kinds[each].forward_s for each in main):
            last_s *= 1 - hiding.v_share
        if any(kinds[each].ep_s > kinds[each].backward_s for each in main):
            redo_s *= 1 - hiding.v_share
    share = 1 / count
    for passes_s, step_s in ((min([kinds_s[each] for each in main]), layer_s), (work.last_s, last_s)):
        if passes_s < share * step_s:
            share = passes_s / step_s
    pace = Pace(layer_s, redo_s, last_s, mean_s, hideable_s)
    pace.tower_s = count * costs.tower.work_s if costs.tower else 0.0
    pace.stage_s, pace.passes_share = work.whole_s / pp, share
    return pace


class Stages:
    """A pipeline's stages, for layers that keep so many `times` the `kept` activations."""

    def __init__(
        self,
        pipeline: Pipeline,
        layers: int,
        budget: Budget,
        kept: Activations,
        times: int = 1,
        paired: bool = False,
    ) -> None:
        self.pipeline, self.layers, self.budget, self.kept, self.times = pipeline, layers, budget, kept, times
        self._paired = paired
        working = times * budget.working_share * (kept.working + (kept.paired if paired else 0.0))
        last_bytes = budget.last_bytes + times * kept.head + max(0.0, budget.loss_bytes - working)
        # What a stage has for its layers, and how much less the one with the head has.
        self._free_bytes = budget.free_bytes - working
        self._last_bytes = last_bytes - (budget.shared_bytes if pipeline.shares_ends else 0.0)
        self._least_rooms: list[int] | None = None  # this and the next: with no recompute, and with all
        self._most_rooms: list[int] | None = None

    def keeping(self, kept: Activations) -> "Stages":
        """The same stages, for layers that keep something else."""
        if kept is self.kept:
            return self
        return Stages(self.pipeline, self.layers, self.budget, kept, self.times, self._paired)

    def holds(self, redone: int) -> bool:
        """Whether the layers may fit, if each stage recomputes so many of its own."""
        return self._hold(self.rooms(redone))

    def _hold(self, rooms: list[int]) -> bool:
        held = 0
        for room in rooms:
            held += room
        return rooms[-1] >= 0 and held >= self.layers

    def least_redone(self) -> int:
        return bisect_left(range(self.layers), True, 1, key=self.holds)

    def busiest_s(self, pace: Pace, fewest: int, most: int) -> float:
        """Where each stage recomputes the same number of layers, from `fewest` to `most`."""
        step, pp = self.pipeline.chunks, len(self.pipeline.stages)
        if fewest != 1:
            return self._busiest_s(pace, fewest, most)
        best_s, enough = math.inf, -(-self.layers // (pp * step))
        spans = [(1, enough)]  # in units of `step`; `enough` stands for any more
        while spans:
            low, high = spans.pop()
            time_s = self._busiest_s(pace, low * step, ALL if high == enough else high * step)
            if time_s < best_s and low == high:
                best_s = time_s
            elif time_s < best_s:
                middle = (low + high) // 2
                spans.append((middle + 1, high))
                spans.append((low, middle))
        return best_s

    def _busiest_s(self, pace: Pace, fewest: int, most: int) -> float:
        """With the time of recomputing `fewest` layers a stage, and the room that `most` leave."""
        rooms, pipeline, layers = self.rooms(most), self.pipeline, float(self.layers)
        if not self._hold(rooms):
            return math.inf
        layer_s, redo_s, others = pace.layer_s, pace.redo_s, len(rooms) - 1
        redone = last_redone = float(fewest)
        if fewest < ALL:
            redone, last_redone = fewest * pipeline.redone_share, fewest * pipeline.last_redone_share
        spared_s = (min(redone, layers) - min(last_redone, layers)) * redo_s
        # A tower takes the place of so many of the first stage's layers.
        each_s = layer_s + (redo_s if redone else 0.0)
        displaced = 0.0 if pipeline.shares_ends else float(math.floor(pace.tower_s / each_s))
        # `each` is the most layers on another stage. With fewer than at first, the last is the busiest.
        best_s, each = math.inf, max(displaced, float(math.floor((layers - spared_s / layer_s) / len(rooms))))
        while (other_s := each * layer_s + min(each, redone) * redo_s if others else 0.0) < best_s:
            held = 0.0
            for stage in range(others):
                held += min(float(rooms[stage]), each if stage else each - displaced)
            left = max(0.0, layers - held)
            if left > rooms[-1]:
                each += math.ceil((left - rooms[-1]) / others)
                continue
            own_s = pace.last_s + left * layer_s + min(left, last_redone) * redo_s
            best_s = min(best_s, max(other_s, own_s))
            if not others or each >= layers + displaced:
                break
            each += 1
        return best_s

    def rooms(self, redone: int) -> list[int]:
        """The most layers that each stage can hold."""
        kept = self.kept
        if redone == ALL:
            self._most_rooms = self._most_rooms or self._fitting(kept.redone, kept.lightest_redone, 0)
            return self._most_rooms
        if not redone:
            self._least_rooms = self._least_rooms or self._fitting(kept.layer, kept.lightest, 0)
            return self._least_rooms
        rooms = self._fitting(kept.layer, kept.lightest, redone)
        return [min(rooms[stage], most) for stage, most in enumerate(self.rooms(ALL)[: len(rooms)])]

    def pooled(self, costs: LayerCosts, chunk_layers: int) -> tuple[int, float]:
        """The least that the stages must recompute together, in layers and in time for one micro-batch.

        It is for a pipeline in which each chunk but a stage's last holds pp micro-batches, and has at most
        `chunk_layers`. It counts every kind of layer. The time is infinite if no recompute will do.
        """
        pp, kinds = len(self.pipeline.stages), self.kept.kinds
        free_bytes = (
            pp * self._free_bytes - self._last_bytes - self.budget.first_bytes - self.budget.layers_bytes
        )
        spared = chunk_layers * (pp * pp // 4)  # passes of a layer that the last chunks hold fewer
        kept_bytes = left_bytes = most_kept = most_left = 0.0
        for kind, count in enumerate(costs.counts):
            size, left = kinds[kind]
            kept_bytes, left_bytes = kept_bytes + count * size, left_bytes + count * left
            most_kept, most_left = max(most_kept, size), max(most_left, left)
        over_bytes = kept_bytes - (free_bytes / self.times + spared * most_kept) / pp
        if over_bytes <= 0:
            return 0, 0.0
        if self.times * (pp * left_bytes - spared * most_left) > free_bytes:
            return ALL, math.inf
        freeing: list[tuple[float, float]] = []
        for kind, cost in enumerate(costs.kinds):
            size, left = kinds[kind]
            if size > left:
                freeing.append((cost.full_s / (size - left), costs.counts[kind] * (size - left)))
        layers, time_s = math.ceil(over_bytes / most_kept), 0.0
        for byte_s, freed_bytes in sorted(freeing):  # the cheapest bytes first
            time_s += byte_s * max(0.0, min(over_bytes, freed_bytes))
            over_bytes -= freed_bytes
        return layers, time_s

    def _fitting(self, layer: float, lightest: float, redone: int) -> list[int]:
        budget, kept, times, stages = self.budget, self.kept, float(self.times), self.pipeline.stages
        last = len(stages) - 1
        first = last if self.pipeline.shares_ends else 0
        freed, lightest_freed = (
            redone * times * (layer - kept.redone),
            redone * times * (lightest - kept.lightest_redone),
        )
        rooms: list[int] = []
        state, layer, lightest = budget.layer_bytes, times * layer, times * lightest
        for stage, held in enumerate(stages):
            each, more, part, parts = held.each, held.more, held.part, held.parts
            free = self._free_bytes - (self._last_bytes if stage == last else 0.0)
            if stage == first:
                free -= budget.first_bytes + (each + more) * budget.tower_bytes
            if free < 0:
                return [-1]
            size, free = state + each * layer, free + each * freed
            if more:
                extra, free = more * lightest, free + more * held.redone_share * lightest_freed
                room = int((free * parts + extra * (parts - 1)) / (size * parts + extra * part))
                rooms.append(room - 1 if room * size + room * part // parts * extra > free else room)
            else:
                rooms.append(int(free / size) if size else ALL)
        return rooms
