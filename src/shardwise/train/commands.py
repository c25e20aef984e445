"""The commands that run nothing: `estimate`, `compare`, and `plan` by the model alone."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Unpack, cast

from shardwise.calibration.rows import Comparison
from shardwise.calibration.training_runs import TrainingErrors, compare_training, training_rows
from shardwise.costs.constants import Calibration
from shardwise.errors import InputError, flag
from shardwise.formats.calibration import load_calibration
from shardwise.formats.schedule_timeline import save_schedule
from shardwise.formats.table import write_table
from shardwise.train.inputs import FeatureSource, gather, with_features_file
from shardwise.train.saving import save_plan, with_flags
from shardwise.training import rules
from shardwise.training.contrast import contrast, count_too_close
from shardwise.training.estimate import Estimate
from shardwise.training.estimate import estimate as estimate_layout
from shardwise.training.job import Job
from shardwise.training.plan import ClusterPlan, Plan, plan_cluster, ranked
from shardwise.training.resolve import resolve_job, resolve_layout
from shardwise.training.settings import LayoutSettings, PlanSettings, Settings
from shardwise.training.space import Space
from shardwise.training.vision.placement import placed
from shardwise.validation import validate

MAX_CLUSTERS = 64  # device types * cluster sizes * precisions in one plan
_SECONDS_A_DAY = 86_400


def estimate(
    model: str | Path | None = None,
    *,
    from_file: str | Path | None = None,
    features: FeatureSource | None = None,
    calibration: str | Path | None = None,
    save: str | Path | None = None,
    timeline: str | Path | None = None,
    **settings: Unpack[Settings],
) -> Estimate:
    """Time and memory of one layout. Raises `InputError` if the layout cannot be built."""
    given = validate(Settings, settings, flag)
    inputs, given = with_features_file(gather(model, from_file, given), features, given)
    merged = inputs.under(given)
    job = resolve_job(inputs.model, inputs.device(given.get("device")), merged)
    result = _with_bill(_estimate(job, merged, load_calibration(calibration)), merged)
    saved = save_plan(Path(save), job, result, inputs) if save is not None else ()
    saved += save_schedule(Path(timeline), result) if timeline else ()
    result = with_flags(job, result, inputs)
    return replace(result, notes=tuple(dict.fromkeys((*inputs.notes, *result.notes, *saved))))


def plan(
    model: str | Path | None = None,
    *,
    from_file: str | Path | None = None,
    features: FeatureSource | None = None,
    calibration: str | Path | None = None,
    save: str | Path | None = None,
    timeline: str | Path | None = None,
    **settings: Unpack[PlanSettings],
) -> Plan:
    """The search by the model alone, which `searching.plan` and `profile` build on."""
    options: dict[str, Any] = dict(validate(PlanSettings, settings, flag))
    top, headroom_gib = options.pop("top", 5), options.pop("headroom_gib", None)
    inputs, options = with_features_file(gather(model, from_file, options), features, options)
    if "lengths" in options:  # a file is read once for all clusters
        lengths = {name: options[name] for name in ("lengths", "seq_len") if name in options}
        options = options | {"lengths": inputs.under(cast(Settings, lengths))["lengths"]}
    constants = load_calibration(calibration)
    pins = {name: options.pop(name) for name in LayoutSettings.__annotations__ if name in options}

    clusters: list[ClusterPlan] = []
    jobs: dict[int, tuple[Job, Settings]] = {}
    for given in _each_cluster(options):
        own = inputs.under(given)
        kept = {name: value for name, value in own.items() if name not in LayoutSettings.__annotations__}
        job = resolve_job(inputs.model, inputs.device(given.get("device")), cast(Settings, kept | pins))
        cluster = plan_cluster(Space(job, cast(Settings, kept | pins)), constants, top, headroom_gib)
        cluster = replace(
            cluster, plans=tuple(with_flags(job, _with_bill(each, own), inputs) for each in cluster.plans)
        )
        jobs |= {id(each): (job, own) for each in cluster.plans}
        clusters.append(cluster)
    # With no legal layout anywhere, the fault lies in the options, unless it is only the cluster's size.
    if not any(each.plans or each.nearest_miss or (each.usable_devices and not pins) for each in clusters):
        raise InputError(clusters[0].reason)

    plans, baseline, notes = ranked(clusters, top), None, list(inputs.notes)
    if plans:
        job, own = jobs[id(plans[0])]
    if plans and "seq_len" not in own and job.seq_len % 16:
        notes.append(
            f"seq_len is the longest length, {job.seq_len}; a rounder --seq-len allows more layouts "
            "with sequence_parallel or cp."
        )
    if from_file is not None:
        try:
            baseline = _with_bill(_estimate(placed(job, own), own, constants), own)
        except InputError as error:
            notes.append(f"The layout in {Path(from_file).name} cannot run here: {error}")
    too_close = count_too_close(plans, constants.train.tie)
    if plans and save is not None:
        notes += save_plan(Path(save), job, plans[0], inputs)
    if plans and timeline:
        notes += save_schedule(Path(timeline), plans[0])
    return Plan(
        plans=plans,
        layouts_considered=sum(cluster.layouts_considered for cluster in clusters),
        clusters=tuple(clusters),
        too_close=too_close,
        why=contrast(plans[0], plans[1], too_close) if len(plans) > 1 else None,
        baseline=baseline,
        speedup=baseline.step_time_s / plans[0].step_time_s if baseline and plans else None,
        notes=tuple(notes),
    )


def compare(
    runs: str | Path,
    *,
    models: str | Path | None = None,
    output: str | Path | None = None,
    calibration: str | Path | None = None,
) -> Comparison[TrainingErrors]:
    """Predictions for each row of a table of runs, and their errors where the table has measurements."""
    rows = training_rows(Path(runs), None if models is None else Path(models))
    result = compare_training(rows, load_calibration(calibration))
    if output is not None:
        write_table(Path(output), result.columns, result.rows)
    return result


def _estimate(job: Job, settings: Settings, calibration: Calibration) -> Estimate:
    layout = resolve_layout(job, settings)
    if fault := rules.refusal(job, layout):
        raise InputError(fault)
    return estimate_layout(job, layout, calibration)


def _each_cluster(options: Mapping[str, Any]) -> list[Settings]:
    """One set of settings for each device type, cluster size and precision."""

    def values(name: str) -> list[Any]:
        return list(options.get(name, ())) or [None]

    devices, prices = values("device"), values("price_per_device_hour")
    if len(prices) not in (1, len(devices)):
        raise InputError(
            f"--price-per-device-hour has {len(prices)} values; "
            f"give one, or one for each of the {len(devices)} --device."
        )
    priced = zip(devices, prices * len(devices), strict=False)
    choices = list(dict.fromkeys(product(priced, values("devices"), values("precision"))))
    if len(choices) > MAX_CLUSTERS:
        raise InputError(
            f"{len(choices)} clusters and precisions are past the limit of {MAX_CLUSTERS} in one plan."
        )
    merged = (
        {
            **options,
            "device": device,
            "price_per_device_hour": price,
            "devices": count,
            "precision": precision,
        }
        for (device, price), count, precision in choices
    )
    return [
        cast(Settings, {name: value for name, value in each.items() if value is not None}) for each in merged
    ]


def _with_bill(result: Estimate, settings: Settings) -> Estimate:
    """With the days and the cost of the whole run, leaving out checkpoints, evaluation and failures."""
    price = settings.get("price_per_device_hour")
    if "tokens" not in settings:
        return (
            replace(result, notes=(*result.notes, "Give --tokens too, to see the cost.")) if price else result
        )
    days = settings["tokens"] / (result.tokens_per_s_per_device * result.devices) / _SECONDS_A_DAY
    return replace(result, days=days, cost=days * 24 * result.devices * price if price else None)
