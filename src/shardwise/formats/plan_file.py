"""plan.yaml: one job and its layout, complete enough to be read on any machine."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import InputError
from shardwise.files import check_version, read_yaml
from shardwise.hardware.catalogue import device_from_datasheet, load_device, to_datasheet
from shardwise.hardware.device import Device
from shardwise.models.catalogue import find_config
from shardwise.training.estimate import JOB_SETTINGS, Estimate
from shardwise.training.job import Job
from shardwise.training.settings import Settings
from shardwise.validation import validate

FORMAT_VERSION = 1
Flags = tuple[tuple[str, tuple[str, ...]], ...]

_PREDICTED = ("step_time_s", "mfu", "allocated_gib", "device_gib", "fits")


@dataclass(frozen=True, kw_only=True, slots=True)
class Origin:
    """Where a job's model came from, in the words of the file that described it."""

    name: str
    config: Mapping[str, Any] | None = None  # a Hugging Face config; without one, the flags are the model
    script_flags: Flags = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class PlanFile:
    origin: Origin | None
    device: Device | None
    settings: Settings


def plan_text(job: Job, result: Estimate, origin: Origin, vocab_size: int | None) -> str:
    """Settings that follow from others are left out, so that a plan is easy to edit."""
    layout = asdict(result.layout) | {"stage_layers": list(result.layout.stage_layers)}
    derived = {
        "dp": True,
        "shard_size": not result.layout.hybrid,
        "etp": not job.model.moe,
        "stage_layers": result.layout.pp == 1,
    }
    settings = {
        "format_version": FORMAT_VERSION,
        "device": to_datasheet(job.cluster.device),
        **{name: getattr(result, name) for name in JOB_SETTINGS},
        "vocab_size": vocab_size,
        **{name: value for name, value in layout.items() if not derived.get(name)},
    }
    rest = {
        "predicted": {name: _rounded(getattr(result, name)) for name in _PREDICTED},
        "model": {"name": origin.name, **({"config": dict(origin.config)} if origin.config else {})},
        "script_flags": [[flag, *values] for flag, values in origin.script_flags] or None,
    }
    content = {key: value for key, value in (settings | rest).items() if value is not None}
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)


def read_plan(path: Path) -> PlanFile:
    """A name that a plan gives for its model or device may be a path from the plan's own folder."""
    content = {key.strip().lower().replace("-", "_"): value for key, value in read_yaml(path).items()}
    check_version(content, path, "plan", FORMAT_VERSION)
    model, device, flags = (content.pop(key, None) for key in ("model", "device", "script_flags"))
    for key in ("format_version", "predicted"):
        content.pop(key, None)
    settings = validate(Settings, content, lambda key: f"{path}: {key}")
    if isinstance(device, dict):
        device = device_from_datasheet(device, path)
    elif device is not None:
        device = load_device(_beside(path, str(device)))
    return PlanFile(origin=_origin(path, model, flags or []), device=device, settings=settings)


def _origin(path: Path, model: object, flags: object) -> Origin | None:
    if not isinstance(flags, list) or not all(isinstance(words, list) and words for words in flags):
        raise InputError(f"{path}: script_flags must be a list, with each flag and its values as a list.")
    script_flags = tuple((str(flag), tuple(map(str, values))) for flag, *values in flags)
    if model is None:
        return Origin(name=path.stem, script_flags=script_flags) if script_flags else None
    if isinstance(model, str):
        name, config = find_config(_beside(path, model))
        return Origin(name=name, config=config, script_flags=script_flags)
    if not isinstance(model, dict) or not (isinstance(model.get("config"), dict) or script_flags):
        raise InputError(f"{path}: model must be a name, or have a name and a config.")
    stored = model["config"] if isinstance(model.get("config"), dict) else None
    return Origin(name=str(model.get("name", path.stem)), config=stored, script_flags=script_flags)


def _beside(path: Path, name: str) -> str:
    candidate = path.parent.absolute() / name
    return str(candidate) if len(name) < 256 and candidate.exists() else name


def _rounded(value: float) -> float:
    return value if isinstance(value, bool) else float(f"{value:.4g}")
