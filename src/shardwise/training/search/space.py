"""The layouts that a search looks through, chosen a few settings at a time.

Each step takes a layout whose earlier settings are fixed, and yields its legal ways to fix the next.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Any, Literal, TypeVar, get_args

from shardwise.training.config import rules
from shardwise.training.config.features import pinned_features
from shardwise.training.config.job import Job
from shardwise.training.config.layout import DEFAULTS, CudaGraphs, Dispatcher, Layout, Schedule, settings_of
from shardwise.training.config.memo import Scope
from shardwise.training.config.settings import Settings
from shardwise.training.config.sizes import MAX_BATCH, MAX_CHUNKS, MAX_STAGES
from shardwise.training.config.trainer_defaults import dtypes
from shardwise.training.search.checker import OVERLAPPING, Checker, Option
from shardwise.training.search.savings import (
    GRAPH_MODES,
    OFFLOAD_SETTINGS,
    SAVING_SETTINGS,
    Saving,
    offload_options,
    recompute_options,
    savings_of,
)

Choice = TypeVar("Choice")
Pairing = Literal["none", "dualpipev", "ep_overlap"]  # how a schedule runs one pass beside another

MAX_MICRO_BATCH = 256

# What each step's options and rules may read. Many layouts agree on these, and share one list of options.
EXPERTS = Scope("job", "experts", plus=("tp", "sequence_parallel", "cuda_graphs", *OFFLOAD_SETTINGS))
_GRID = Scope("grid", plus=("tp", "cp", "micro_batch", "ep", "etp", *OFFLOAD_SETTINGS))
_SHARDING = Scope("job", "grid", "sharding", plus=("tp", "cp"))
_SAVINGS = Scope("job", "pipeline", plus=("tp", "sequence_parallel", "pp", "cuda_graphs", *SAVING_SETTINGS))
_UNCHOSEN = {name: DEFAULTS[name] for name in settings_of("pipeline")}
_OVERLAPPED = {name: value for name, value in DEFAULTS.items() if name not in EXPERTS.names} | OVERLAPPING
_OVERLAPPED_UNCHUNKED = _OVERLAPPED | {"pp": 2}
_PIPELINE = Scope(
    "job", "grid", "recompute", "pipeline", plus=("micro_batch", "cp", "dp_overlap", "activation_offload")
)


@cache
def divisors(number: int) -> tuple[int, ...]:
    low = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return tuple(sorted({*low, *(number // factor for factor in low)}))


def pairing_of(layout: Layout) -> Pairing:
    return "dualpipev" if layout.schedule == "dualpipev" else "ep_overlap" if layout.ep_overlap else "none"


class Space:
    """A job's layouts that agree with the layout settings in `pins`."""

    def __init__(self, job: Job, pins: Settings) -> None:
        self.job, self.pins = job, pins
        self.checker = Checker(job, pins)
        # `savings` will set these.
        self._later = (
            {} if job.framework.takes_features else {name: DEFAULTS[name] for name in OFFLOAD_SETTINGS}
        )
        self._pins_pipeline = not pins.keys().isdisjoint(("schedule", "vpp", "stage_layers", "ep_overlap"))
        self._sized = cache(lambda size: {"micro_batch": size, **pinned_features(pins, size), **self._later})
        self._experts = EXPERTS.memoize(self._expert_options)
        self._rivals = EXPERTS.memoize(self._same_experts)
        self._grids = _GRID.memoize(self._grid_options)
        self._shardings = _SHARDING.memoize(self._sharding_options)
        self._sizes = cache(self._micro_batches)
        self._savings = _SAVINGS.memoize(self._saving_options)
        self._pipelines = _PIPELINE.memoize(self._pipeline_options)

    @cached_property
    def savers(self) -> tuple[str, ...]:
        """The switches that a search may turn on where memory is short. Memory features are apart."""
        framework, pins = self.job.framework, self.pins
        names = ["optimizer_offload", "reuse_fp32_param"]
        if not (framework.takes_features or pins.get("offload_modules") or "offload_layers" in pins):
            names.append("activation_offload")
        return tuple(name for name in names if name in framework.optional_settings and name not in pins)

    def layer_configs(self) -> Iterator[Layout]:
        """tp and cp with their switches, and the micro-batch."""
        return chain.from_iterable(map(self.micro_batches, self.layer_splits()))

    def layer_splits(self) -> Iterator[Layout]:
        """tp and cp with their switches."""
        job, pins, devices = self.job, self.pins, self.job.cluster.devices
        fixed = {name: value for name, value in pins.items() if name in settings_of("job")}
        base = Layout(dp=0, attention=job.attention(pins.get("precision", "bf16")))  # `grids` will set dp
        base = base.but(**fixed, **pinned_features(pins, MAX_BATCH))
        base = base.but(cuda_graphs=pins.get("cuda_graphs", "none"))
        base = base.but(fused_loss=pins.get("fused_loss", job.fuses_loss(base)))
        base = base.but(**dtypes(job.framework, base, pins))
        if any(rules.job_violations(job, base)):
            return
        base = base.but(**self._later)
        for tp in self._divisors("tp", devices):
            if any(rules.width_violations(job, tp)):
                continue
            for cp in self._divisors("cp", devices // tp):
                if any(rules.length_violations(job, cp)):
                    continue
                sized = base.but(tp=tp, cp=cp, etp=1 if job.model.moe and job.framework.free_etp else tp)
                for switches in self.checker.switches("layers", ()).of(sized):
                    config = sized.but(**switches)
                    starts = "cp" in pins or not any(rules.context_launch_violations(job, config))
                    if starts and not any(rules.layer_violations(job, config)):
                        yield config

    def micro_batches(self, layout: Layout) -> Iterator[Layout]:
        return (self.with_micro_batch(layout, size) for size in self.micro_batch_sizes(layout))

    def micro_batch_sizes(self, layout: Layout) -> list[int]:
        """Those of `micro_batches`, smallest first."""
        return self._sizes(layout.tp * layout.cp)

    def with_micro_batch(self, layout: Layout, size: int) -> Layout:
        return layout.but(**self._sized(size))

    def runs(self, grid: Layout, only: Schedule | None) -> bool:
        """Whether a grid that was legal with a smaller micro-batch still has a pipeline."""
        return not (only or self._pins_pipeline) or bool(self.pipeline_options(grid, only))

    def expert_configs(self, layout: Layout) -> Iterator[Layout]:
        """ep, etp and the dispatcher, with the fastest CUDA graphs that they can run under."""
        return _applied(layout, self.expert_options(layout))

    def expert_options(self, layout: Layout) -> list[Option]:
        """The values that `expert_configs` gives those settings."""
        return self._experts(layout)

    def may_overlap(self, layout: Layout, saving: Saving | None = None) -> bool:
        """Whether some pipeline could have ep_overlap with these experts. None allows more than pp 1 does."""
        changes = _OVERLAPPED | saving.option if saving else _OVERLAPPED
        return layout.ep > 1 and self.checker.can_overlap(layout, changes)

    def overlaps_unchunked(self, layout: Layout) -> bool:
        """Whether a pipeline could have ep_overlap with one chunk a stage."""
        return layout.ep > 1 and self.checker.can_overlap(layout, _OVERLAPPED_UNCHUNKED)

    def grids(self, layout: Layout) -> Iterator[Layout]:
        """pp, and with it dp."""
        grids = _applied(layout, self._grids(layout))
        return (grid for grid in grids if any(self.pipelines(grid))) if self._pins_pipeline else grids

    def shardings(self, layout: Layout) -> Iterator[Layout]:
        """zero, shard_size, dp_overlap, and what saves the optimizer's memory."""
        return _applied(layout, self.sharding_options(layout))

    def sharding_options(
        self, layout: Layout, hybrids: bool = True, left_out: tuple[str, ...] = ()
    ) -> list[Option]:
        """The values that `shardings` gives those settings, but for any with a switch that is `left_out`.

        Without `hybrids`, they are hybrid only if that is pinned.
        """
        options = self._shardings(layout, hybrids, left_out)
        if not self.job.model.moe or not (hybrids or "shard_size" in self.pins):
            return options
        ranks = layout.dp * layout.cp
        return [
            each
            for each in options
            if each["shard_size"] == ranks or self.checker.suits_experts(layout.but(**each))
        ]

    def overlaps_dp(self, layout: Layout) -> bool:
        """Overlapping dp traffic costs nothing, so it is on wherever it can be."""
        return self.pins.get("dp_overlap", layout.pp == 1 or self.job.framework.dp_overlap)

    def savings(self, layout: Layout, offloads: bool = True) -> list[Saving]:
        """What to recompute and, if it `offloads` or must, to offload. The fastest graphs come first."""
        return self.savings_under(layout, self.graph_modes(layout), offloads)

    def graph_modes(self, layout: Layout) -> Sequence[CudaGraphs]:
        """Those that the experts can run under, fastest first."""
        return self.checker.graph_modes(layout)

    def savings_under(self, layout: Layout, modes: Sequence[CudaGraphs], offloads: bool) -> list[Saving]:
        """As `savings`, given the `graph_modes`."""
        return self._savings(layout.but(**_UNCHOSEN), modes, offloads)

    def alternatives(self, layout: Layout, saving: Saving) -> Iterator[Layout]:
        """With each other dispatcher, and with the saving's other graphs. Some need less memory."""
        for option, modes in self._rivals(layout):
            is_own = option.get("dispatcher", layout.dispatcher) == layout.dispatcher
            for mode in saving.graphs:
                if mode in modes and not (is_own and mode == layout.cuda_graphs):
                    yield layout.but(**option | {"cuda_graphs": mode})

    def pipelines(self, layout: Layout, only: Schedule | None = None) -> Iterator[Layout]:
        """The schedule, vpp and ep_overlap."""
        return _applied(layout, self.pipeline_options(layout, only))

    def pipeline_options(self, layout: Layout, only: Schedule | None = None) -> list[Option]:
        """The values that `pipelines` gives those settings."""
        plain, wanted = self._pipelines(layout, only), self.pins.get("ep_overlap")
        if layout.ep == 1 or wanted is False or not (wanted or self.may_overlap(layout)):
            return plain
        overlapped = [option | change for option in plain if (change := self.checker.overlap(layout, option))]
        return overlapped if wanted else plain + overlapped

    def options_for(self, layout: Layout, pairing: Pairing) -> list[Option]:
        """Those of the `pipeline_options` that pair their passes in this way.

        With ep_overlap, each has yet to be checked by `Checker.overlap`.
        """
        if pairing == "dualpipev":
            return self.pipeline_options(layout, "dualpipev")
        if pairing == "none" and layout.ep > 1 and self.pins.get("ep_overlap"):
            return []
        plain = [each for each in self._pipelines(layout, None) if each["schedule"] != "dualpipev"]
        if pairing == "none":
            return plain
        fewest = 1 if layout.pp == 1 or self.overlaps_unchunked(layout) else 2
        return [option | {"ep_overlap": True} for option in plain if option["vpp"] >= fewest]

    def _expert_options(self, layout: Layout) -> list[Option]:
        """An expert is split across nodes only where attention is too."""
        job, moe, devices = self.job, self.job.model.moe, self.job.cluster.devices
        legal: list[Option] = [{}] if self.pins.get("ep", 1) == 1 else []
        if moe:
            widest = max(layout.tp, self.pins.get("etp", job.cluster.fast_domain))
            options = (
                {"ep": ep, "etp": etp, "dispatcher": dispatcher}
                for ep in self._divisors("ep", math.gcd(moe.experts, devices))
                for etp in self._divisors("etp", devices // ep)
                if etp <= widest
                for dispatcher in self._dispatchers(ep, etp)
            )
            legal = self.checker.legal("experts", layout, options, [rules.expert_violations])
        return [each | {"cuda_graphs": self.checker.graph_modes(layout, each)[0]} for each in legal]

    def _same_experts(self, layout: Layout) -> list[tuple[Option, Sequence[CudaGraphs]]]:
        """The `expert_options` that divide the experts as the layout does, each with its `graph_modes`."""
        sizes = layout.ep, layout.etp
        return [
            (option, self.checker.graph_modes(layout, option))
            for option in self.expert_options(layout)
            if (option.get("ep", 1), option.get("etp", layout.etp)) == sizes
        ]

    def _dispatchers(self, ep: int, etp: int) -> Sequence[str]:
        """The framework's default comes first, and so wins a tie."""
        every = dict.fromkeys((self.job.dispatcher(ep, etp), *get_args(Dispatcher)))
        usable = [name for name in every if self.job.suits_racks(name, ep * etp)]
        return self._open("dispatcher", usable) if ep > 1 else ["alltoall"]

    def _grid_options(self, layout: Layout) -> list[Option]:
        ranks = self.job.cluster.devices // (layout.tp * layout.cp)
        options = ({"pp": pp, "dp": dp} for pp, dp in self._pipelines_and_replicas(ranks))
        return self.checker.legal("grid", layout, options, [rules.grid_violations])

    def _sharding_options(self, layout: Layout, hybrids: bool, left_out: tuple[str, ...]) -> list[Option]:
        framework, ranks = self.job.framework, layout.dp * layout.cp
        per_domain = self.job.cluster.fast_domain // layout.tp
        overlap = self.overlaps_dp(layout)

        def shard_sizes(zero: int) -> Sequence[int]:
            """Hybrid sharding helps only with groups of whole nodes, or of a rack's fast domain."""
            smaller = divisors(ranks)[1:-1] if hybrids and zero in framework.hybrid_zero_stages else ()
            inside = max((size for size in smaller if size <= per_domain), default=ranks)
            groups = (size for size in reversed(smaller) if size >= inside and ranks > per_domain)
            return self._open("shard_size", [ranks, *groups] if zero else [1])

        stages = sorted(framework.zero_stages, key=lambda zero: zero != framework.zero)
        if layout.pp > 1 and framework.zero > 1:  # in a pipeline, zero 2 and 3 do the same
            stages = [framework.zero, *(zero for zero in stages if zero < 2)]
        options = (
            {"zero": zero, "shard_size": size, "dp_overlap": overlap}
            for zero in self._open("zero", stages)
            for size in shard_sizes(zero)
            if size <= ranks
        )
        legal = self.checker.legal("sharding", layout, options, [rules.dense_state_violations], left_out)
        if framework.wrapped:  # the wrapper decides unset dtypes, and one device shards only to offload
            useful = (each for each in legal if ranks > 1 or each["optimizer_offload"] or not each["zero"])
            legal = [each | dtypes(framework, layout.but(**each), self.pins) for each in [*useful] or legal]
        elif layout.moment_dtype != "fp32" and "optimizer_offload" not in self.pins:  # it would widen them
            legal = [each for each in legal if not each["optimizer_offload"]]
        return sorted(legal, key=lambda each: (each["optimizer_offload"], each["reuse_fp32_param"]))

    def _saving_options(self, layout: Layout, modes: Sequence[CudaGraphs], offloads: bool) -> list[Saving]:
        found: list[Saving] = []
        unwanted = not offloads and "activation_offload" in self.savers
        pins = {**self.pins, "activation_offload": False} if unwanted else self.pins
        for recompute in recompute_options(self.job, layout, self.pins):
            for offload in offload_options(self.job, pins, recompute["recompute"]):
                changed = layout.but(**(option := recompute | offload))
                if graphs := [
                    mode for mode in modes if self.checker.can_save(changed, {"cuda_graphs": mode})
                ]:
                    found += savings_of(self.job, changed, option, graphs)
        return sorted(found, key=lambda each: GRAPH_MODES.index(each.graphs[0]))

    def _pipeline_options(self, layout: Layout, only: Schedule | None) -> list[Option]:
        job, pp, split = self.job, layout.pp, self.pins.get("stage_layers")
        most = min(len(job.model.layers) + 2, MAX_CHUNKS) // pp
        in_a_v = (
            {} if job.framework.dualpipev_dp_overlap else {"dp_overlap": self.pins.get("dp_overlap", False)}
        )
        given = {"stage_layers": tuple(split)} if split else {}
        chunks = {
            "interleaved": range(2, most + 1),
            "zero-bubble": range(1, most + 1),
            "dualpipev": range(2, 3),
        }
        options = (
            {"schedule": schedule, "vpp": vpp, **(in_a_v if schedule == "dualpipev" else {}), **given}
            for schedule in self._open("schedule", job.framework.schedules if pp > 1 else ("none",))
            for vpp in self._open("vpp", chunks.get(schedule, [1]))
            if only in (None, schedule)
            and (vpp == 1 or schedule in chunks or "schedule" in self.pins)
            and (not split or len(split) == pp * vpp)
        )
        groups = [
            rules.schedule_violations,
            rules.schedule_shape_violations,
            rules.pipeline_violations,
            rules.recompute_violations,
            rules.stage_violations if split else rules.lead_violations,
        ]
        return self.checker.legal("pipeline", layout, options, groups)

    def _pipelines_and_replicas(self, ranks: int) -> Iterator[tuple[int, int]]:
        for pp in self._divisors("pp", ranks):
            if (
                pp <= min(MAX_STAGES, len(self.job.model.layers) + 2)
                and self.pins.get("dp", ranks // pp) == ranks // pp
            ):
                yield pp, ranks // pp

    def _micro_batches(self, model_ranks: int) -> list[int]:
        batch = self.job.global_batch
        replicas = [dp for _, dp in self._pipelines_and_replicas(self.job.cluster.devices // model_ranks)]
        sizes = self._open("micro_batch", [size for size in divisors(batch) if size <= MAX_MICRO_BATCH])
        return [size for size in sizes if any(batch % (dp * size) == 0 for dp in replicas)]

    def _open(self, name: str, choices: Sequence[Choice]) -> Sequence[Choice]:
        pins: Any = self.pins
        return [pins[name]] if name in pins else choices

    def _divisors(self, name: str, number: int) -> list[int]:
        return [size for size in self._open(name, divisors(number)) if number % size == 0]


def _applied(layout: Layout, options: Iterable[Option]) -> Iterator[Layout]:
    return (layout.but(**option) for option in options)
