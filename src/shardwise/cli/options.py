"""The arguments and options that several commands share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.errors import InputError

_OUTPUTS = {
    "html": "--html",
    "timeline": "--timeline",
    "requests_csv": "--requests-csv",
    "output_json": "--output_json",
}

MODEL = typer.Argument(
    metavar="MODEL",
    help="A built-in name, a config.json or its folder, or a Hugging Face id.",
    show_default=False,
)
Model = Annotated[str | None, MODEL]
CalibrationFile = Annotated[
    Path | None, typer.Option("--calibration", metavar="CAL.json", help="Constants of your own.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write the report as a page.")]

Runs = Annotated[Path, typer.Argument(metavar="RUNS.csv", help="One run a row, with settings as columns.")]
Models = Annotated[Path | None, typer.Option(metavar="DIR", help="Configs that the model column names.")]
Output = Annotated[Path | None, typer.Option(metavar="OUT.csv", help="The table with predictions added.")]


def check_outputs(arguments: Mapping[str, Any]) -> None:
    """Refuse to write a page, a timeline or a table over a file that the command reads or writes too."""
    files = [
        (name, os.path.realpath(each))
        for name, value in arguments.items()
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, Path) or (isinstance(each, str) and os.path.isfile(each))  # noqa: PTH113
    ]
    for name, path in files:
        if name in _OUTPUTS and sum(other == path for _, other in files) > 1:
            raise InputError(
                f"{_OUTPUTS[name]} {arguments[name]} would replace another of this command's files; "
                "name a new one."
            )
