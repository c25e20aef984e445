"""Small pieces that every report is made of. Users' names are always plain text here, never markup."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwise.files import write_text

Report = Iterable[RenderableType]

_BAR_WIDTH = 24


def show(report: Report) -> None:
    console = _console()
    with console.capture() as capture:
        console.print(Group(*report))
    text = "\n".join(line.rstrip() for line in capture.get().splitlines())
    print(text.encode(console.encoding, "replace").decode(console.encoding))


def save_html(report: Report, path: Path) -> None:
    """The same report as one page that needs no network."""
    console = _console(file=io.StringIO(), record=True, width=100)
    console.print(Group(*report))
    write_text(path, console.export_html(inline_styles=True))


def _console(**options: object) -> Console:
    return Console(markup=False, highlight=False, emoji=False, **options)  # type: ignore[arg-type]


def heading(text: str) -> Text:
    return Text(f"\n{text}", style="bold")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], words: Sequence[int] = (0,)) -> Table:
    """The columns at `words` are set left, and the figures right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, name in enumerate(header):
        result.add_column(name, justify="left" if index in words else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    return result


def facts(rows: Mapping[str, str | Text]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows.items():
        grid.add_row(Text(name), Text(value) if isinstance(value, str) else value)
    return grid


def shares(parts: Mapping[str, float], unit: str) -> Table:
    """Parts of a whole as bars, without those too small to show."""
    total, grid = sum(parts.values()), Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        grid.add_column(justify=justify)
    decimals = 1 if total >= 20 else 2 if total >= 2 else 3
    for name, value in parts.items():
        if (share := value / total) >= 0.0005:
            bar = Text("■" * round(_BAR_WIDTH * share), style="cyan")
            grid.add_row(f"  {name:24}", f"{value:,.{decimals}f} {unit}", f"{share:.1%}", bar)
    return grid


def notes(sentences: Iterable[str]) -> Iterator[RenderableType]:
    if unique := list(dict.fromkeys(sentences)):
        grid = Table.grid(padding=(0, 1))
        grid.add_column()
        grid.add_column(overflow="fold")
        for sentence in unique:
            grid.add_row("-", Text(sentence))
        yield heading("Notes")
        yield grid


def count(number: float) -> str:
    """70.6B, 135M."""
    if number < 1000:
        return f"{number:.0f}"
    size, suffix = next(
        ((size, suffix) for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if number >= size),
        (1e3, "k"),
    )
    return f"{number / size:.3g}{suffix}" if number / size < 999.5 else f"{number / size:,.0f}{suffix}"


def figure(number: float) -> str:
    """Three significant digits, and never an exponent for a large number."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"
