"""The time and memory of one layout."""

from dataclasses import asdict, field, replace
from functools import lru_cache
from typing import Any

from shardwise.costs.calibration import Calibration
from shardwise.costs.constants import Constants
from shardwise.costs.site import Uncertainty
from shardwise.frozen import frozen
from shardwise.models import counts
from shardwise.models.architecture import Model
from shardwise.training.config.adapters import trained_parameters
from shardwise.training.config.features import features_block
from shardwise.training.config.job import DATA_SETTINGS, Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.lengths import Bins, lengths_text
from shardwise.training.config.settings import Settings
from shardwise.training.config.unpriced import Unpriced
from shardwise.training.cost.allocator import Allocator, allocator_for
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.memory import GIB, StageMemory, stage_memory, stage_parameters
from shardwise.training.cost.shares import time_shares
from shardwise.training.cost.step import StepTiming, step_for
from shardwise.training.pipeline.replay import Timings, steady_work_s
from shardwise.training.prices import prices_for
from shardwise.training.results.explain import bottleneck, caveats, extent
from shardwise.training.results.host_memory import host_gib, host_notes
from shardwise.training.results.remedies import Fallback, WayOut
from shardwise.training.results.rows import Launch
from shardwise.training.results.saved import Saved
from shardwise.training.results.whole_run import Terms, WholeRun, has_size, idle_notes, terms_of, whole_run
from shardwise.training.vision.cost import probe_state
from shardwise.training.vision.feed import tower_stage_of
from shardwise.training.vision.parts import VisionEstimate, vision_estimate
from shardwise.training.vision.placement import sample_flops

JOB_SETTINGS = (
    "framework",
    "year",
    "devices",
    "devices_per_node",
    "inter_node_gbit_s",
    "seq_len",
    "global_batch",
)


@frozen(kw_only=True)
class ModelSize:
    name: str
    layers: int
    parameters: int
    active_parameters: int
    trainable_parameters: int  # under LoRA, the adapters', which are not among `parameters`

    @property
    def has_experts(self) -> bool:
        return self.active_parameters != self.parameters


@frozen(kw_only=True)
class Stage:
    """One device of a pipeline stage."""

    layers: int
    parameters: int  # the parameters that it computes with, before ZeRO shards them
    micro_batch_time_s: float
    allocated_gib: float
    reserved_gib: float
    device_gib: float
    needed_gib: float
    fit_chance: float
    peak_at: str  # loss, backward or optimizer
    memory_breakdown_gib: dict[str, float]  # adds up to device_gib


@frozen(kw_only=True)
class Padding:
    """The same layout and lengths, padded and with variable lengths."""

    mean_length: float
    longest: int
    padded_step_time_s: float
    variable_step_time_s: float
    speedup: float  # the speedup of variable lengths over padding
    padded_share: float  # the share of computed tokens that are padding
    variable_share: float


@frozen(kw_only=True)
class Estimate:
    """docs/training.md explains the less plain fields. Memory is the worst stage's."""

    model: ModelSize
    framework: str
    year: int
    device: str
    devices: int
    devices_per_node: int
    inter_node_gbit_s: float
    seq_len: int
    global_batch: int
    layout: Layout
    micro_batches: int
    step_time_s: float
    step_time_low_s: float
    step_time_high_s: float
    tokens_per_s_per_device: float
    mfu: float
    allocated_gib: float
    reserved_gib: float
    device_gib: float
    needed_gib: float
    capacity_gib: float
    fits: bool | None  # None if something in `unpriced` could change the answer
    fit_chance: float  # as priced, whatever is in `unpriced`
    time_breakdown_s: dict[str, float]
    memory_breakdown_gib: dict[str, float]
    stages: tuple[Stage, ...]
    bottleneck: str
    features: dict[str, Any] | None = None
    host_gib: float = 0
    lengths: str | None = None
    variable_seq_lengths: bool = False
    packing: bool = False
    samples: int | None = None
    epochs: float | None = None
    max_steps: int | None = None
    sample_tokens: float | None = None  # the mean of a sample, if lengths are given
    mtp_layers: int = 0
    padding: Padding | None = None
    vision: VisionEstimate | None = None
    timed_by: str = "model"  # or "run" or "cut-down run", in a search that measures
    if_out_of_memory: Fallback | None = None  # where memory is tight
    ways_out: tuple[WayOut, ...] = ()  # where it does not fit
    days: float | None = None  # with checkpoints and failures
    days_low: float | None = None
    days_high: float | None = None
    cost: float | None = None
    cost_low: float | None = None
    cost_high: float | None = None
    cost_per_million_tokens: float | None = None  # of the steps alone
    whole_run: WholeRun | None = None
    unpriced: tuple[str, ...] = ()  # options of the job that affect memory but are not modelled
    model_like: str | None = None  # the family that stood in for the model's own; the result is approximate
    notes: tuple[str, ...] = ()
    saved: Saved | None = None  # with `save`, the files of a fine-tuning tool
    _timings: Timings = field(repr=False, compare=False)
    _launch: Launch | None = field(default=None, repr=False, compare=False)  # for a page
    _terms: Terms | None = field(default=None, repr=False, compare=False)  # of the whole run

    @property
    def is_fine_tune(self) -> bool:
        """Whether the Trainer runs it, so that tp, pipelines and a large cluster's failures mean nothing."""
        return self.framework == "transformers"

    @property
    def token_s(self) -> float:
        """The cluster's time for a token. Unlike a step's, it compares jobs whose batches differ."""
        return 1 / (self.tokens_per_s_per_device * self.devices)

    def over(self, terms: Terms | None) -> "Estimate":
        """This estimate with the whole run, if there is one."""
        if terms is None:
            return self
        run = whole_run(terms, self.step_time_s, self.step_time_high_s)
        return replace(
            self,
            days=run.days,
            days_low=run.days_low,
            days_high=run.days_high,
            cost=terms.cost(run.days),
            cost_low=terms.cost(run.days_low),
            cost_high=terms.cost(run.days_high),
            whole_run=run,
            _terms=terms,
        )

    def without(self, unpriced: Unpriced) -> "Estimate":
        """This estimate, marked as leaving out the options in `unpriced`."""
        return replace(self, fits=unpriced.verdict(self.fits), unpriced=unpriced.names)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. Its `layout` also repeats the job's settings, so that it stands alone."""
        result = asdict(self)
        del result["_timings"], result["_launch"], result["_terms"]
        if not self.model_like:
            del result["model_like"]
        if not self.saved:
            del result["saved"]
        optional = ("lengths", "variable_seq_lengths", *DATA_SETTINGS)
        names = (*JOB_SETTINGS, *(key for key in optional if result[key]))
        result["layout"] = {**{key: result[key] for key in names}, **result["layout"]}
        result["layout"]["mtp_layers"] = result.pop("mtp_layers")
        if self.vision:
            result["layout"] |= self.vision.settings
        else:
            del result["vision"]
        return result


def price(job: Job, layout: Layout, constants: Constants) -> tuple[StepTiming, list[StageMemory]]:
    """A layout's step and memory, whether or not its framework would run it.

    A vision tower on its own devices counts as a stage after the last.
    """
    step, _, memory = _price(job, layout, constants)
    feed = tower_stage_of(step)
    return (feed.joined(step), [*memory, feed.peak(job, layout)]) if feed else (step, memory)


def _price(
    job: Job, layout: Layout, constants: Constants
) -> tuple[StepTiming, LayerCosts, list[StageMemory]]:
    """The mean step's time, with the layer costs and memory of the step with the longest sequences."""
    prices = prices_for(job, constants)
    cost_model, state = prices.cost_model, prices.state(layout)
    if job.vision and job.vision.alone:
        state = probe_state(job, layout, state)
    if job.varlen:
        from shardwise.training.varlen.cost import varlen_model_for  # NumPy is slow to load

        layer_model = varlen_model_for(job, constants)
        step, costs = layer_model.step(layout, state), layer_model.worst_costs(layout)
    else:
        costs = prices.costs(layout)
        step = step_for(cost_model, layout, costs, state)
    return step, costs, stage_memory(cost_model, layout, costs, state)


def estimate(job: Job, layout: Layout, calibration: Calibration) -> Estimate:
    cluster, model = job.cluster, job.model
    case = job.case(layout.precision)
    constants, uncertainty = calibration.at(case), calibration.memory_uncertainty(case)
    allocator = allocator_for(job, layout, constants)
    step, costs, memory = _price(job, layout, constants)
    time_s, breakdown_s = step.time_s(), step.breakdown_s()
    stages = tuple(
        _stage(allocator, uncertainty, round(layers), round(dense + expert), work_s, stage)
        for layers, dense, expert, work_s, stage in zip(
            layout.by_stage(layout.stage_layers),
            *stage_parameters(costs, layout),
            steady_work_s(layout, step.timings),
            memory,
            strict=True,
        )
    )
    held, flops, vision = list(stages), _sample_flops(job, layout) * job.global_batch, None
    if feed := tower_stage_of(step):
        own_s, time_s = time_s, feed.joined(step).time_s()
        breakdown_s["vision"] += time_s - own_s
        held.append(_stage(feed.allocator, uncertainty, 0, 0, feed.pass_s, feed.peak(job, layout)))
    if job.vision and not job.vision.alone:
        vision = vision_estimate(job.vision, step, memory, feed)
        flops += sample_flops(job.vision) * job.global_batch
    tower_parameters = vision.tower.parameters if vision else 0
    trained_tower_parameters = 0 if job.vision and job.vision.frozen else tower_parameters
    worst = max(held, key=lambda stage: (round(stage.device_gib, 6), stage.needed_gib))
    needed_gib = max(stage.needed_gib for stage in held)
    fit_chance = min(stage.fit_chance for stage in held)
    spread = calibration.spread(case, time_shares(step, breakdown_s), extent(job, layout))
    offloaded_gib = host_gib(step.cost_model, layout, costs)
    return Estimate(
        model_like=model.like,
        mtp_layers=model.mtp_layers,
        model=ModelSize(
            name=model.name,
            layers=len(model.layers),
            parameters=counts.parameters(model) + tower_parameters,
            active_parameters=counts.active_parameters(model) + tower_parameters,
            trainable_parameters=sum(trained_parameters(job, layout)) + trained_tower_parameters,
        ),
        framework=job.framework.name,
        year=job.year,
        device=cluster.device.name,
        devices=job.all_devices,
        devices_per_node=cluster.devices_per_node,
        inter_node_gbit_s=cluster.inter_node_gbit_s,
        seq_len=job.seq_len,
        global_batch=job.global_batch,
        layout=layout,
        micro_batches=job.micro_batches(layout),
        step_time_s=time_s,
        step_time_low_s=time_s / (1 + spread),
        step_time_high_s=time_s * (1 + spread),
        tokens_per_s_per_device=job.global_batch
        * layout.sequences_a_sample
        * job.mean_len
        / time_s
        / job.all_devices,
        mfu=flops / time_s / job.all_devices / cluster.device.best_16_bit_flops,
        allocated_gib=worst.allocated_gib,
        reserved_gib=worst.reserved_gib,
        device_gib=worst.device_gib,
        needed_gib=needed_gib,
        capacity_gib=cluster.device.capacity_gib,
        fits=needed_gib <= cluster.device.capacity_gib,
        fit_chance=fit_chance,
        time_breakdown_s=breakdown_s,
        memory_breakdown_gib=worst.memory_breakdown_gib,
        stages=stages,
        bottleneck=bottleneck(breakdown_s),
        features=features_block(job, layout),
        host_gib=offloaded_gib,
        lengths=lengths_text(job.lengths) or None,
        variable_seq_lengths=job.variable_seq_lengths,
        **job.data,
        sample_tokens=job.sample_len if job.lengths else None,
        padding=_padding(job, layout, constants, time_s) if job.lengths and not job.packing else None,
        vision=vision,
        notes=(*caveats(job, layout, calibration, fit_chance), *host_notes(job, layout, offloaded_gib)),
        _timings=step.timings,
    )


def with_run(job: Job, result: Estimate, settings: Settings) -> Estimate:
    """The estimate with the whole run's days and cost, if the settings give its size."""
    if price := settings.get("price_per_device_hour"):
        result = replace(result, cost_per_million_tokens=1e6 * result.token_s / 3600 * result.devices * price)
    if has_size(settings):
        tower = result.vision.tower.parameters if result.vision else 0
        return result.over(terms_of(job, result.layout, tower, settings))
    return replace(result, notes=(*result.notes, *idle_notes(job, settings)))


def _sample_flops(job: Job, layout: Layout) -> float:
    """The FLOPs that the mean sample needs, without its padding. Adapters' own are too few to count."""
    bins = job.lengths or ((job.seq_len, 1),)
    passes = 4 if layout.objective == "dpo" else 3  # with the reference model's
    flops = _weighted_flops(job.model, bins, passes, layout.has_adapters)
    sequences = layout.sequences_a_sample * job.mean_len / job.sample_len  # a packed row has several
    return sequences * flops / sum(weight for _, weight in bins)


@lru_cache(maxsize=8)  # every estimate of a plan asks for the same
def _weighted_flops(model: Model, bins: Bins, passes: int, is_frozen: bool) -> float:
    flops = sum(weight * passes * counts.forward_flops(model, length) for length, weight in bins)
    if is_frozen:  # such weights have no gradient
        flops -= sum(weight * counts.weight_flops(model, length) for length, weight in bins)
    return flops


def _padding(job: Job, layout: Layout, constants: Constants, time_s: float) -> Padding:
    from shardwise.training.varlen.batching import padding_share

    padded, variable = (replace(job, variable_seq_lengths=mode) for mode in (False, True))
    padded_s, variable_s = (
        time_s if each == job else price(each, layout, constants)[0].time_s() for each in (padded, variable)
    )
    return Padding(
        mean_length=job.mean_len,
        longest=job.lengths[-1][0],
        padded_step_time_s=padded_s,
        variable_step_time_s=variable_s,
        speedup=padded_s / variable_s,
        padded_share=padding_share(padded, layout),
        variable_share=padding_share(variable, layout),
    )


def _stage(
    allocator: Allocator,
    uncertainty: Uncertainty,
    layers: int,
    parameters: int,
    work_s: float,
    memory: StageMemory,
) -> Stage:
    allocated_gib, reserved_gib = (
        allocator.allocated_bytes(memory) / GIB,
        allocator.reserved_bytes(memory) / GIB,
    )
    runtime_gib, capacity_gib = allocator.runtime_bytes / GIB, allocator.capacity_bytes / GIB
    needed_gib = allocator.needed_bytes(memory) / GIB
    device_gib = reserved_gib + runtime_gib
    return Stage(
        layers=layers,
        parameters=parameters,
        micro_batch_time_s=work_s,
        allocated_gib=allocated_gib,
        reserved_gib=reserved_gib,
        device_gib=min(device_gib, capacity_gib) if needed_gib <= capacity_gib else device_gib,
        needed_gib=needed_gib,
        fit_chance=allocator.fit_chance(memory, uncertainty),
        peak_at=memory.peak_point,
        memory_breakdown_gib={
            **{name: size / GIB for name, size in allocator.tensors(memory).items()},
            "allocator": reserved_gib - allocated_gib,
            "runtime": runtime_gib,
        },
    )
