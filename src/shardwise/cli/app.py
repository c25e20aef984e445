"""The command's tree, and its exit statuses: 0 done, 1 no answer or a failed run, 2 bad input."""

import gc
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from shardwise import catalogues
from shardwise.cli import serve, train
from shardwise.cli.calibrate import calibrate
from shardwise.cli.options import Json, spell_switches
from shardwise.cli.output import emit
from shardwise.errors import InputError, RunError
from shardwise.report.tables import devices_report, models_report
from shardwise.serving.settings import ServeSettings
from shardwise.training.measuring import SearchSettings

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
listing = typer.Typer(help="The built-in catalogues.", no_args_is_help=True)
app.add_typer(train.app, name="train")
app.add_typer(serve.app, name="serve")
app.command()(calibrate)
app.add_typer(listing, name="list")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardwise {metadata.version('shardwise')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the fastest way to train or serve a large model on a given cluster."""


@listing.command()
def devices(json: Json = False) -> None:
    """Devices that --device takes by name."""
    rows = catalogues.devices()
    emit(lambda: devices_report(rows), (lambda: {"devices": rows}) if json else None)


@listing.command()
def models(json: Json = False) -> None:
    """Models that need no config file and no network."""
    rows = catalogues.models()
    emit(lambda: models_report(rows), (lambda: {"models": rows}) if json else None)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(100_000)  # a search keeps many small objects alive, and none in a cycle
    try:
        app(
            spell_switches(sys.argv[1:] if arguments is None else arguments, [SearchSettings, ServeSettings]),
            prog_name="shardwise",
        )
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        print(f"Error: {error}" + f" Its output is in {error.log}." * bool(error.log), file=sys.stderr)
        sys.exit(1)
