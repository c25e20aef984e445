"""Options made from a settings schema, so that a flag, its help and its checks are stated once."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import typer

from shardwise.errors import flag

Command = Callable[..., None]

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

_FILE_ONLY = ("pools",)
_METAVARS = {"lengths": "LENGTHS"}
_SHORT_FLAGS = {"price_per_device_hour": ("--price",)}


def with_settings(schema: type, repeatable: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command's `**settings` an option for each key. Values arrive as text, for the schema."""

    def decorate(command: Command) -> Command:
        first, *rest, _ = inspect.signature(command).parameters.values()
        rest = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in rest]
        command.__signature__ = inspect.Signature([first, *_parameters(schema, repeatable), *rest])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameters(schema: type, repeatable: Sequence[str]) -> Iterator[inspect.Parameter]:
    plain, hints = get_type_hints(schema), get_type_hints(schema, include_extras=True)
    for name in sorted(
        (name for name in hints if name not in _FILE_ONLY), key=lambda name: name not in ("device", "devices")
    ):
        text, spelt = hints[name].__metadata__[-1].description, flag(name)
        kind: Any = list[str] if name in repeatable else str
        if plain[name] is bool:
            kind, option = (
                bool,
                typer.Option(None, f"{spelt}/--no-{spelt[2:]}", help=text, show_default=False),
            )
        else:
            choices = _choices(plain[name])
            text = f"{', '.join(choices)}. {text}" if choices else text
            metavar = "NAME" if choices or plain[name] is str or name == "device" else "N"
            metavar = _METAVARS.get(name, metavar)
            option = typer.Option(None, spelt, *_SHORT_FLAGS.get(name, ()), metavar=metavar, help=text)
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)


def _choices(hint: object) -> tuple[str, ...]:
    if get_origin(hint) is Literal:
        return get_args(hint)
    return next(filter(None, map(_choices, get_args(hint))), ())


def spell_switches(arguments: Sequence[str], schemas: Sequence[type]) -> list[str]:
    """`--compile true` and `--compile=false`, as `--compile` and `--no-compile`."""
    switches = {
        flag(name) for schema in schemas for name, hint in get_type_hints(schema).items() if hint is bool
    }
    spelt: list[str] = []
    for argument in arguments:
        for word in argument.split("=", 1) if argument.partition("=")[0] in switches else [argument]:
            if not (spelt and spelt[-1] in switches and word.lower() in ("true", "false")):
                spelt.append(word)
            elif word.lower() == "false":
                spelt[-1] = f"--no-{spelt[-1][2:]}"
    return spelt
