"""Calibration files, the shipped one among them."""

import json
from functools import cache
from importlib import resources
from pathlib import Path

from shardwise.costs.constants import FIELDS, Calibration
from shardwise.errors import InputError, nearest
from shardwise.files import check_version, read_json, write_text

FORMAT_VERSION = 1


@cache
def shipped_calibration() -> Calibration:
    content = json.loads(resources.files("shardwise.costs").joinpath("shipped.json").read_text())
    return Calibration(content["common"], content["factors"])


def load_calibration(path: Path | str | None) -> Calibration:
    """The file's values laid over the shipped ones, so it need hold only what differs."""
    shipped = shipped_calibration()
    if path is None:
        return shipped
    path = Path(path)
    content = read_json(path)
    check_version(content, path, "calibration", FORMAT_VERSION)
    if unknown := content.keys() - {"format_version", "common", "factors"}:
        raise InputError(f"{path}: unknown key {min(unknown)}; a calibration has common and factors.")
    common = {**shipped.common, **_values(content.get("common", {}), path, "common")}
    factors, given = dict(shipped.factors), content.get("factors", {})
    if not isinstance(given, dict):
        raise InputError(f"{path}: factors must map scopes, such as device/h100-sxm, to their factors.")
    for scope, values in given.items():
        owner = {"class": "device", "device": "device", "stack": "stack"}.get(scope.partition("/")[0])
        for name in _values(values, path, scope):
            if FIELDS[name].metadata["owner"] != owner:
                kind = FIELDS[name].metadata["owner"]
                raise InputError(f"{path}: {name} is a {kind} constant, so it has no factor under {scope}.")
        factors[scope] = {**factors.get(scope, {}), **values}
    return Calibration(common, factors)


def save_calibration(calibration: Calibration, path: Path) -> None:
    content = {"format_version": FORMAT_VERSION, "common": calibration.common, "factors": calibration.factors}
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.4g}"))
    write_text(path, json.dumps(rounded, indent=1, sort_keys=True) + "\n")


def _values(values: object, path: Path, scope: str) -> dict[str, float]:
    if not isinstance(values, dict):
        raise InputError(f"{path}: {scope} must map constants' names to numbers.")
    for name, value in values.items():
        if name not in FIELDS:
            raise InputError(f"{path}: {scope} has an unknown constant {name}{nearest(name, FIELDS)}.")
        if not isinstance(value, int | float) or not 1e-12 <= value <= 1e12:
            raise InputError(f"{path}: {name} under {scope} is {value}, but should be from 1e-12 to 1e12.")
    return values
