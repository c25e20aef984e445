"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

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
