"""The three questions: the most traffic on given devices, the least cost for a rate, and the Pareto front."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from shardwise.serving.planning.goal import Targets
from shardwise.serving.planning.space import Candidate, Space
from shardwise.serving.planning.trials import Threshold, Trial, Verdict
from shardwise.serving.settings import MAX_ENGINES, TargetSettings
from shardwise.serving.simulate import Simulation
from shardwise.serving.workload import Workload

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # the built-in, or a pool's
_Item = TypeVar("_Item")

_CHALLENGE = 1.02  # a challenger must beat the best by so much
_DOUBT = 1.2  # how far the steady state may misjudge one candidate against another
_CHALLENGE_WORK, _LEAST_CHALLENGES = 9000, 2  # what is simulated for the challengers of a search
_CHALLENGES_A_SHAPE = 2  # its other limits seldom matter
_HOPE = 1.08  # how far the steady state may underrate a side that has not been tried
_HEADROOM = 1.03
_MOST_SHAPES, _SIZES_A_SHAPE = 16, 4
_SIZING_WORK = 24_000  # of one trial of each shape that is sized, in all
_FRONT_POINTS = 12


@dataclass(frozen=True, slots=True)
class Answer:
    candidate: Candidate
    rate: float
    limit: str | None
    simulation: Simulation
    concurrency: int | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    space: Space
    targets: Targets
    prices: Mapping[str, float]  # of each device's hour; empty if not known
    top: int
    map: Map

    def candidates(self, rate: float | None = None, targets: Targets | None = None) -> list[Candidate]:
        found = self.space.candidates(
            targets or self.targets, rate, lambda device: self.prices.get(device, 1)
        )
        return sorted(
            (each for each in found if each.rate and self._allowed(each)), key=lambda each: -each.rate
        )

    def trial(self, candidate: Candidate) -> Trial:
        settings, targets = candidate.settings, self.targets
        bill = TargetSettings()
        if self.prices:
            bill["price_per_device_hour"] = self.prices[settings["device"]]
            bill["prefill_price_per_device_hour"] = self.prices[
                settings.get("prefill_device", settings["device"])
            ]
        if targets.ttft_s < math.inf:
            bill["ttft_ms"] = 1e3 * targets.ttft_s
        if targets.tpot_s < math.inf:
            bill["tpot_ms"] = 1e3 * targets.tpot_s
        return Trial(
            deployment=self.space.deployment(settings),
            calibration=self.space.calibration,
            traffic=self.space.traffic,
            targets=targets,
            bill=bill,
            guess=candidate.rate,
            e2e_s=candidate.e2e_s,
            prefill_binds=candidate.prefill_rate < candidate.decode_rate,
        )

    def most_traffic(self, candidates: list[Candidate]) -> list[Answer]:
        """Try each mode's likeliest, and learn from them; then the likeliest shapes; then challengers."""
        held: list[tuple[Candidate, Threshold]] = []
        shares: dict[Hashable, float] = {}
        untried = list(candidates)
        for top in (1, self.top):
            ranked = sorted(untried, key=lambda each: -each.corrected(shares).rate)
            shapes = {each.shape for each, _ in held}
            leaders = _leaders(
                [each for each in ranked if each.shape not in shapes], max(1, top - 1), not held
            )
            trials = [self.trial(each.corrected(shares)) for each in leaders]
            for candidate, threshold in zip(leaders, self.map(Trial.threshold, trials), strict=True):
                untried.remove(candidate)
                if threshold:
                    held.append((candidate, threshold))
                    shares |= _lesson(candidate, threshold)
        spent, tried = 0.0, Counter[Hashable]()
        for candidate in sorted((each.corrected(shares) for each in untried), key=lambda each: -each.rate):
            if tried[candidate.shape] == _CHALLENGES_A_SHAPE:
                continue
            trial, best = self.trial(candidate), max((threshold.rate for _, threshold in held), default=0)
            if min(candidate.rate * _DOUBT, trial.ceiling) < best * _CHALLENGE or (
                tried.total() >= _LEAST_CHALLENGES and spent > _CHALLENGE_WORK * (1 if best else 4)
            ):
                break
            tried[candidate.shape] += 1
            spent += trial.work * (1 if best else 8)
            if (not best or trial.meets(best * _CHALLENGE)) and (threshold := trial.threshold()):
                held.append((candidate, threshold))
        return self._confirmed(sorted(held, key=lambda pair: -pair[1].rate))

    def _confirmed(self, held: list[tuple[Candidate, Threshold]]) -> list[Answer]:
        """The best must hold in a long run. What that takes off its rate is taken off the others' too."""
        shown = _leaders([candidate for candidate, _ in held], self.top)
        answers, share = list[Answer](), 0.0
        for candidate, threshold in (pair for pair in held if pair[0] in shown):
            trial = self.trial(candidate)
            if result := trial.confirmed(threshold.rate * (share or 1 / trial.margin), long=not answers):
                answers.append(Answer(candidate, result[0], threshold.limit, result[1]))
                share = share or result[0] / threshold.rate
        return [*answers[:1], *sorted(answers[1:], key=lambda answer: -answer.rate)]

    def least_cost(self, candidates: list[Candidate], rate: float) -> list[Answer]:
        """Size the shape that looks cheapest by simulation, learn from it, and go on to the next."""
        shares: dict[Hashable, float] = {}
        held: list[tuple[Candidate, Threshold]] = []
        untried, spent = [each for each in candidates if not self._limits_seats(each)], 0.0
        for number in range(_MOST_SHAPES):
            if not untried or (held and number > 1 and spent > _SIZING_WORK):
                break
            options = (self._sized(each, rate, shares, _HOPE) for each in untried)
            options_by_cost = sorted(options, key=lambda each: (self.cost(each), -each.rate))
            modes = {each.settings["mode"] for each, _ in held}
            other = [each for each in options_by_cost if each.settings["mode"] not in modes]
            candidate = (other if number == 1 and other else options_by_cost)[0]
            costs = sorted(self.cost(each) for each, _ in held)
            if number > 1 and len(costs) >= self.top and self.cost(candidate) >= costs[0]:
                break
            untried = [each for each in untried if each.shape != candidate.shape]
            spent += self.trial(candidate).work
            held += filter(None, [self._smallest(candidate, rate, shares)])
        held.sort(key=lambda pair: (self.cost(pair[0]), -pair[1].rate))
        shown, answers = _leaders([each for each, _ in held], self.top), list[Answer]()
        for candidate, threshold in (pair for pair in held if pair[0] in shown):
            may_win = all(self.cost(candidate) < self.cost(each.candidate) for each in answers)
            answers += filter(None, [self._serving(candidate, threshold, rate, long=may_win)])
        return sorted(answers, key=lambda answer: self.cost(answer.candidate))

    def _smallest(
        self, candidate: Candidate, rate: float, shares: dict[Hashable, float]
    ) -> tuple[Candidate, Threshold] | None:
        """The cheapest size of one shape that serves the rate in a short trial. It adds to `shares`."""
        passed, tried = [], list[Candidate]()
        while len(tried) < _SIZES_A_SHAPE and candidate not in tried and self._allowed(candidate):
            tried.append(candidate)
            trial = self.trial(candidate.corrected(shares))
            if not (threshold := trial.threshold()):
                break
            shares |= _lesson(candidate, threshold)
            resized = self._sized(candidate, rate, shares)
            if threshold.rate >= rate * trial.margin:
                passed.append((candidate, threshold))
                if self.cost(resized) >= self.cost(candidate):
                    break
            elif resized in tried and not passed:
                resized = self._grown(candidate, threshold)
            candidate = resized
        return min(passed, key=lambda pair: self.cost(pair[0]), default=None)

    def _serving(self, candidate: Candidate, threshold: Threshold, rate: float, long: bool) -> Answer | None:
        """The candidate at its confirmed rate, grown if that falls short."""
        start = threshold.rate / self.trial(candidate).margin
        for _ in range(_SIZES_A_SHAPE):
            result = self.trial(candidate).confirmed(start, long)
            if result and result[0] >= rate * (1 - 1e-3):
                return Answer(candidate, result[0], threshold.limit, result[1])
            grown = self._grown(candidate, threshold)
            if grown == candidate or not self._allowed(grown):
                break
            candidate, start = grown, max(rate, (result[0] if result else 0) * grown.rate / candidate.rate)
        return None

    def _sized(
        self, candidate: Candidate, rate: float, shares: Mapping[Hashable, float], hope: float = 1
    ) -> Candidate:
        """With the replicas that each side needs for the rate. `hope` is the share of an untried side."""
        counts = []
        for side, own in (("", candidate.decode_rate), ("prefill_", candidate.prefill_rate)):
            if now := candidate.settings.get(f"{side}replicas"):
                needed = now * rate * _HEADROOM / own / shares.get(candidate.side(side), hope)
                counts.append(self.space.pins.get(f"{side}replicas") or math.ceil(needed))
        return candidate.scaled(*counts)

    def _grown(self, candidate: Candidate, threshold: Threshold) -> Candidate:
        """With a little more of the side that gave way, unless it is pinned."""
        counts = {name: candidate.settings.get(name, 0) for name in ("replicas", "prefill_replicas")}
        if (name := f"{_weak_side(candidate, threshold)}replicas") not in self.space.pins:
            counts[name] = math.ceil(counts[name] * _HEADROOM)
        return candidate.scaled(*counts.values())

    def under_load(self, workload: Workload) -> list[Answer]:
        """For a closed loop or a batch: the deployments that finish it soonest within the targets."""
        lenient = replace(self.targets, ttft_s=math.inf)
        if slots := workload.concurrency:  # by Little's law, slots allow only so fast a rate
            limits_s = [time_s for time_s in self._tpot_limits_s() if time_s < lenient.tpot_s]
            found = (
                each
                for time_s in (*limits_s, lenient.tpot_s)
                for each in self.candidates(None, replace(lenient, tpot_s=time_s))
            )
            candidates = sorted(found, key=lambda each: -min(each.rate, slots / each.e2e_s))
        else:
            candidates = self.candidates(None, lenient)
        leaders = _leaders([each for each in candidates if not self._limits_seats(each)], 2 * self.top + 2)
        results = self.map(_run, [(self.trial(each), workload) for each in leaders])
        answers = [
            Answer(each, result.requests_per_s, None, result, slots)
            for each, (result, verdict) in zip(leaders, results, strict=True)
            if verdict.strain <= 1
        ]
        return _firsts(sorted(answers, key=lambda each: -each.rate), lambda each: each.candidate.shape)

    def front(self, closed: Callable[[int], Workload]) -> list[Answer]:
        """For a range of speeds a user, the likeliest deployment under a closed loop; less the beaten."""
        points = {}
        for time_s in self._tpot_limits_s():
            candidates = self.candidates(None, Targets(tpot_s=time_s, share=0.5))
            if best := next((each for each in candidates if not self._limits_seats(each)), None):
                points[best.shape, max(1, round(best.rate * best.e2e_s))] = best
        jobs = [(self.trial(each), closed(slots)) for (_, slots), each in points.items()]
        answers = [
            Answer(each, result.requests_per_s, None, result, slots)
            for ((_, slots), each), (result, _) in zip(points.items(), self.map(_run, jobs), strict=True)
        ]
        front, quickest_ms = [], math.inf
        for answer in sorted(
            answers, key=lambda each: -each.simulation.output_tokens_per_s / each.simulation.devices
        ):
            if answer.simulation.tpot_ms.mean < quickest_ms:
                front.append(answer)
                quickest_ms = answer.simulation.tpot_ms.mean
        return front

    def quickest(self) -> Iterator[tuple[Answer, Verdict]]:
        """The deployments with the shortest TTFT and TPOT, each serving one request at a time."""
        lone = [(side, side.model.at(0.01, prefills=True)) for side in self.space.sides()]
        for figure in ("ttft_s", "tpot_s") if lone else ():
            side, steady = min(lone, key=lambda pair: getattr(pair[1], figure))
            pins = {name: value for name, value in self.space.pins.items() if not name.startswith("prefill_")}
            candidate = Candidate(
                {**pins, **side.settings, "mode": "aggregated", "replicas": 1}, steady.rate, steady.rate
            )
            result, verdict = self.trial(candidate).run(self.space.traffic.at(steady.rate, 200))
            yield Answer(candidate, steady.rate, None, result), verdict

    def cost(self, candidate: Candidate) -> float:
        """An hour's price; without prices, the number of devices."""
        settings = candidate.settings
        return sum(
            _devices(settings, side) * self.prices.get(settings.get(f"{side}device", ""), 1)
            for side in ("", "prefill_")
        )

    def _allowed(self, candidate: Candidate) -> bool:
        devices = sum(_devices(candidate.settings, side) for side in ("", "prefill_"))
        return devices <= min(self.space.devices or MAX_ENGINES, MAX_ENGINES)

    def _limits_seats(self, candidate: Candidate) -> bool:
        return "max_seqs" in candidate.settings and "max_seqs" not in self.space.pins

    def _tpot_limits_s(self) -> list[float]:
        """From the quickest that any deployment decodes to the pace of the fullest."""
        models = [side.model for side in self.space.sides()]
        if not models:
            return []
        low_s = min(model.at(1, prefills=False).tpot_s for model in models)
        high_s = max(
            (model.decoding(Targets(share=0.5), prefills=True) for model in models),
            key=lambda each: each.tpot_s,
        ).tpot_s
        ratio = min(high_s / low_s, 50) if low_s else 1
        return [1.05 * low_s * ratio ** (point / (_FRONT_POINTS - 1)) for point in range(_FRONT_POINTS)]


def _run(job: tuple[Trial, Workload]) -> tuple[Simulation, Verdict]:
    return job[0].run(job[1])


def _devices(settings: Mapping[str, Any], side: str) -> int:
    return int(
        math.prod(settings.get(f"{side}{name}", 0) for name in ("replicas", "tp", "pp", "attention_dp"))
    )


def _weak_side(candidate: Candidate, threshold: Threshold) -> str:
    decode_failed = threshold.limit in ("KV memory", "the TPOT target")
    return "prefill_" if "prefill_replicas" in candidate.settings and not decode_failed else ""


def _lesson(candidate: Candidate, threshold: Threshold) -> dict[Hashable, float]:
    """The share of its steady rate that the side which gave way really reached."""
    if _weak_side(candidate, threshold):
        return {candidate.side("prefill_"): min(1, threshold.rate / candidate.prefill_rate)}
    return {candidate.side(""): threshold.rate / candidate.decode_rate}


def _leaders(candidates: Sequence[Candidate], top: int, each_mode: bool = True) -> list[Candidate]:
    """The first of each of the first shapes, and the first of each mode."""
    firsts = _firsts(candidates, lambda each: each.shape)[:top]
    modes = {each.settings["mode"]: each for each in reversed(candidates) if each_mode}
    return [*firsts, *(each for each in modes.values() if each not in firsts)]


def _firsts(items: Sequence[_Item], key: Callable[[_Item], Hashable]) -> list[_Item]:
    """The first item of each key, in their order."""
    firsts: dict[Hashable, _Item] = {}
    for item in items:
        firsts.setdefault(key(item), item)
    return list(firsts.values())
