"""Simulating and comparing, from users' options to results and saved files."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

from shardwise.calibration.rows import Comparison
from shardwise.calibration.serving_runs import ServingErrors, compare_serving, serving_rows
from shardwise.errors import InputError, flag
from shardwise.files import write_text
from shardwise.formats.calibration import load_calibration
from shardwise.formats.deployment_file import deployment_text, read_deployment
from shardwise.formats.origin import Origin
from shardwise.formats.table import write_table
from shardwise.formats.timeline import Timeline
from shardwise.models.architecture import Model
from shardwise.models.catalogue import find_config
from shardwise.models.huggingface import model_from_config
from shardwise.serve.inputs import prepare
from shardwise.serving.cluster import Progress
from shardwise.serving.settings import LoadSettings, PoolSettings, ServeSettings
from shardwise.serving.simulate import Simulation
from shardwise.serving.simulate import simulate as simulate_load
from shardwise.validation import validate

_ARRIVALS = {"load", "request_rate", "burstiness", "concurrency", "trace", "rate_multiplier"}


def simulate(
    model: str | Path | None = None,
    *,
    from_file: str | Path | None = None,
    calibration: str | Path | None = None,
    save: str | Path | None = None,
    requests_csv: str | Path | None = None,
    timeline: str | Path | None = None,
    progress: Progress | None = None,
    **settings: Unpack[ServeSettings],
) -> Simulation:
    """Latency and throughput of one deployment. `progress` hears how many requests have ended."""
    given = validate(ServeSettings, settings, flag)
    stored = read_deployment(Path(from_file)) if from_file is not None else None
    origin = _origin(model) or (stored.model if stored else None)
    if not origin:
        raise InputError("Missing MODEL; name one from `shardwise list models`, or a config.json.")
    draft = _origin(given.get("draft_model")) or (stored.draft if stored else None)
    merged = _under(stored.settings, given) if stored else given
    constants = load_calibration(calibration)
    ready = prepare(
        _model(origin),
        merged,
        constants,
        _model(draft) if draft else None,
        stored.devices if stored else None,
    )
    deployment = ready.deployment

    recorder = (
        Timeline([pool.role for pool in deployment.pools for _ in range(pool.replicas)]) if timeline else None
    )
    result = simulate_load(
        deployment, ready.replicas, ready.workload, merged, recorder.watch if recorder else None, progress
    )
    notes = list(result.notes)
    if timeline and recorder:
        notes += recorder.save(Path(timeline), result._requests)
    if requests_csv:
        write_table(Path(requests_csv), list(next(result.request_rows())), result.request_rows())
    if save is not None:
        write_text(path := Path(save) / "deployment.yaml", deployment_text(deployment, origin, draft))
        notes.append(f"Saved {path}.")
    return replace(result, notes=tuple(notes))


def compare(
    runs: str | Path,
    *,
    models: str | Path | None = None,
    output: str | Path | None = None,
    calibration: str | Path | None = None,
) -> Comparison[ServingErrors]:
    """Predictions for each row of a table of runs, and their errors where the table has measurements."""
    rows = serving_rows(Path(runs), None if models is None else Path(models))
    result = compare_serving(rows, load_calibration(calibration))
    if output is not None:
        write_table(Path(output), result.columns, result.rows)
    return result


def _origin(spec: str | Path | None) -> Origin | None:
    if spec is None:
        return None
    name, config = find_config(str(spec))
    return Origin(name=name, config=config)


def _model(origin: Origin) -> Model:
    return model_from_config(origin.config or {}, origin.name)


def _under(stored: ServeSettings, given: ServeSettings) -> ServeSettings:
    """The file's settings, less those that the options replace or contradict."""
    kept: dict[str, Any] = dict(stored)
    if given.keys() & _ARRIVALS - {"rate_multiplier", "burstiness"}:
        lost = LoadSettings.__annotations__.keys() - {"seed"} if "trace" in given else _ARRIVALS
        kept = {name: value for name, value in kept.items() if name not in lost}
    if given.get("weight_dtype", kept.get("weight_dtype")) != kept.get("weight_dtype"):
        for name in ("activation_dtype", "weight_group_size", "experts_only"):
            kept.pop(name, None)
    if given.get("mode") == "aggregated":
        kept = {name: value for name, value in kept.items() if not name.startswith("prefill_")}
    elif any(name.startswith("prefill_") for name in given):
        kept.pop("mode", None)
    if "pools" in kept:
        common = given.keys() & PoolSettings.__annotations__.keys()
        kept["pools"] = [
            {name: value for name, value in pool.items() if name not in common} for pool in kept["pools"]
        ]
    return cast(ServeSettings, kept | dict(given))
