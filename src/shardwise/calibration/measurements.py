"""Any mix of files, as the measurements that a fit takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from shardwise.calibration import kernel_tables, serving_runs, training_runs
from shardwise.calibration.fit import Observation
from shardwise.calibration.recorded import Recorded
from shardwise.calibration.rows import Rows
from shardwise.calibration.serving_runs import ServingRun
from shardwise.calibration.training_runs import TrainingRun
from shardwise.errors import InputError, flag
from shardwise.files import read_text
from shardwise.formats import ascend, guidellm, nccl_tests, vllm_bench
from shardwise.formats.table import MAX_TABLE_BYTES, Table, read_table
from shardwise.models.catalogue import load_model

Run = TypeVar("Run", TrainingRun, ServingRun)

_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_IN_FOLDERS = (*_TABLES, ".json", ".txt", ".log", ".out", ".json.gz", ".log.gz")
_KNOWN = (*kernel_tables.Cells.__annotations__, *training_runs.COLUMNS, *serving_runs.COLUMNS)


@dataclass(slots=True)
class Measurements:
    """A run stands with its row's own cells."""

    kernels: list[Observation] = field(default_factory=list)
    training: list[tuple[TrainingRun, dict[str, str]]] = field(default_factory=list)
    serving: list[tuple[ServingRun, dict[str, str]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def gather(
    paths: Sequence[Path], models: Path | None, given: Mapping[str, str], pooled: bool
) -> Measurements:
    """`given` fills the cells that a file leaves empty. `pooled` data comes from many clusters, not one."""
    found, recorded = Measurements(), Recorded(given)
    for path, named in _files(paths):
        try:
            if not recorded.add(path) and not _add(found, path, _table(path, given), models, pooled):
                raise InputError(f"{path}: it has no measured runs, kernels or collectives.")
        except InputError as error:
            if named:
                raise
            found.notes.append(f"Skipped {error}")
    for table in recorded.tables():
        _add_kernels(found, paths[0], table, pooled)
    found.training += recorded.runs
    found.notes += recorded.notes
    if not (found.kernels or found.training or found.serving):
        raise InputError(
            " ".join([f"Found no measurements in {', '.join(map(str, paths))}.", *found.notes[:1]])
        )
    return found


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether the user named it; in a folder, those that are not models or prose."""
    for path in dict.fromkeys(paths):
        if not path.is_dir():
            yield path, True
            continue
        for each in sorted(path.rglob("*")):
            wanted = each.name.lower().endswith(_IN_FOLDERS) and each.is_file()
            if (
                wanted
                and "models" not in each.relative_to(path).parts
                and not each.name.startswith("LICENSE")
                and not ascend.is_by_product(each)
            ):
                yield each, False


def _table(path: Path, given: Mapping[str, str]) -> Table:
    text = "" if path.suffix.lower() == ".parquet" else read_text(path, MAX_TABLE_BYTES)
    result = next(filter(None, (each.read(path, text) for each in (nccl_tests, vllm_bench, guidellm))), None)
    table = result or read_table(path, _KNOWN)
    if result and "model" not in given:
        for name in {row["model"] for row in result.rows if row.get("model")}:
            try:
                load_model(name)
            except InputError as error:
                raise InputError(f"{path} needs --model, since its own cannot be read. {error}") from None
    # A benchmark names the model as its server did, often by a path on another machine.
    wins = {"model": given["model"]} if result and "model" in given else {}
    rows = tuple(
        {
            **dict.fromkeys(table.columns, ""),
            "source": path.stem,
            **given,
            **{key: cell for key, cell in row.items() if cell},
            **wins,
        }
        for row in table.rows
    )
    return replace(table, columns=tuple(dict.fromkeys((*table.columns, "source", *given))), rows=rows)


def _add(found: Measurements, path: Path, table: Table, models: Path | None, pooled: bool) -> bool:
    columns = set(table.columns)
    if "time_us" in columns or columns & {*serving_runs.FIGURES}:
        missing = [
            name
            for name in ("device", *["model"] * ("time_us" not in columns), *["ranks"] * ("op" in columns))
            if name not in columns
        ]
        if missing:
            raise InputError(
                f"{path} does not say its {' or '.join(missing)}; give {' and '.join(map(flag, missing))}."
            )
    if "time_us" in columns:
        return _add_kernels(found, path, table, pooled)
    if columns & {"step_time_s", "peak_memory_gib", "oom"}:
        rows = Rows(table, path, models, training_runs.required_columns(table))
        found.training += _runs(
            found, path, rows, training_runs.training_run, ("step_time_s", "peak_memory_gib", "oom")
        )
    elif columns & {*serving_runs.FIGURES}:
        rows = Rows(table, path, models, serving_runs.REQUIRED)
        found.serving += _runs(
            found,
            path,
            rows,
            serving_runs.serving_run if pooled else serving_runs.fitting_run,
            serving_runs.FIGURES,
        )
    else:
        return False
    return True


def _runs(
    found: Measurements,
    path: Path,
    rows: Rows,
    run_of: Callable[[Rows, dict[str, str]], Run],
    figures: Sequence[str],
) -> list[tuple[Run, dict[str, str]]]:
    """A row that is no run is named and left out, unless every row is so."""
    runs: list[tuple[Run, dict[str, str]]] = []
    faults = []
    for number, (row, run) in enumerate(zip(rows.table.rows, rows.each(run_of), strict=True), 1):
        if isinstance(run, InputError):
            faults.append(f"{path}, run {row.get('id') or number}: {run}")
        elif not run.measured.keys().isdisjoint(figures):
            runs.append(
                (run, {"id": f"{path.stem} {number}", **{key: cell for key, cell in row.items() if cell}})
            )
    if not runs:
        raise InputError(faults[0] if faults else f"{path}: no row has a measured {' or '.join(figures)}.")
    found.notes += [f"{path}: {note}" for note in rows.unread(_KNOWN, figures)]
    found.notes += [f"Left out {fault}" for fault in faults]
    return runs


def _add_kernels(found: Measurements, path: Path, table: Table, pooled: bool) -> bool:
    needed = next((needed for needed in kernel_tables.KINDS if set(needed) <= set(table.columns)), None)
    if not needed:
        return False

    def checked(rows: Rows, row: dict[str, str]) -> Any:
        cells = rows.settings(row, kernel_tables.Cells, kernel_tables.Cells.__annotations__)
        return {**cells, "device": rows.device(row["device"])}

    rows = []
    for number, row in enumerate(Rows(table, path, None, ("device", "time_us", *needed)).each(checked), 1):
        if isinstance(row, InputError):
            raise InputError(f"{path}, row {number}: {row}")
        rows.append(row)
    if "op" in needed:
        rows = [row for row in (kernel_tables.as_built(rows) if pooled else rows) if row["ranks"] > 1]
    found.kernels += filter(None, map(kernel_tables.KINDS[needed], rows))
    return True
