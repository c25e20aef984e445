"""What other tools recorded of a training run: its log, or a profiler's files."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from shardwise.calibration.training_runs import Measured, TrainingRun
from shardwise.errors import InputError
from shardwise.formats import ascend, large_files, samples, torch_trace
from shardwise.formats.megatron import listed, log
from shardwise.formats.samples import Exchange, Recording, Timed
from shardwise.formats.table import Table
from shardwise.hardware.catalogue import load_device
from shardwise.hardware.device import Device
from shardwise.models.catalogue import load_model
from shardwise.training.resolve import resolve_job, resolve_layout
from shardwise.training.rules import arithmetic_faults
from shardwise.training.settings import Settings
from shardwise.validation import validate

_OF_THE_CLUSTER = ("devices_per_node", "inter_node_gbit_s", "year")


class Recorded:
    """Gathers such files. A profile's ranks are pooled, so that each shape counts once."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.runs: list[tuple[TrainingRun, dict[str, str]]] = []
        self.notes: list[str] = []
        self._given = given
        self._kernels: list[Timed] = []
        self._calls: dict[Hashable, list[Exchange]] = defaultdict(list)
        self._files_of = Counter[int]()  # by rank

    def add(self, path: Path) -> bool:
        """Take the file, if it is of these kinds."""
        head = large_files.read_head(path) if path.is_file() else ""  # a pipe can be read only once
        if torch_trace.recognises(head):
            self._add_recording(path, self._device(path), torch_trace.read(path))
        elif ascend.has_collectives(head):
            ranks = int(self._given.get("ranks", 0))
            self._add_recording(path, self._device(path), ascend.read_collectives(path, ranks))
        elif ascend.has_kernels(head):
            self._add_recording(path, self._device(path), ascend.read_kernels(path))
        elif log.recognises(head):
            self._add_log(path, self._device(path))
        else:
            return False
        return True

    def tables(self) -> Iterator[Table]:
        """The kernels and collectives, as a table of each kind."""
        if not (self._kernels or self._calls):
            return
        each = int(self._given.get("devices_per_node", load_device(self._given["device"]).devices_per_node))
        transfers, bounded = samples.transfer_times(self._calls.values(), each)
        if bounded:
            self.notes.append(
                f"Not every rank's trace is here, so {bounded} of the collectives count by their shortest "
                "repeat, which may still include waiting."
            )
        shared = {name: self._given[name] for name in ("device", "inter_node_gbit_s") if name in self._given}
        kinds = defaultdict(list)
        for timed in (*samples.kernel_times(self._kernels), *transfers):
            row = shared | {name: str(value) for name, value in timed.shape}
            if "op" in row and "nodes" in self._given:
                row.setdefault("nodes", self._given["nodes"])
            kinds[tuple(row)].append(row | {"time_us": f"{timed.time_us:.6f}"})
        yield from (Table((*columns, "time_us"), tuple(rows)) for columns, rows in kinds.items())

    def _device(self, path: Path) -> Device:
        if "device" not in self._given:
            raise InputError(f"{path} does not say its device; give --device.")
        return load_device(self._given["device"])

    def _add_recording(self, path: Path, device: Device, recording: Recording) -> None:
        if recording.on_host and device.is_accelerator:
            raise InputError(
                f"{path}: it has no device kernels, so its times are not those of {device.name}; "
                "profile the device's activity too, or give a CPU as --device."
            )
        if not (recording.on_host or device.is_accelerator):
            raise InputError(f"{path}: it timed an accelerator, but {device.name} is a CPU; change --device.")
        self._kernels += recording.kernels
        self.notes += recording.notes
        # Each rank's first file is of one recording, its second of the next, and so on.
        self._files_of[recording.rank] += bool(recording.exchanges)
        for exchange in recording.exchanges:
            self._calls[self._files_of[recording.rank], exchange.call].append(exchange)

    def _add_log(self, path: Path, device: Device) -> None:
        parts, faults = log.split_runs(path, large_files.read_all(path)), []
        for number, text in enumerate(parts, 1):
            suffix = f", run {number}" * (len(parts) > 1)
            try:
                self._add_run(f"{path}{suffix}", path.stem, path.stem + suffix, text, device)
            except InputError as error:
                faults.append(error)
        if len(faults) == len(parts):
            raise faults[0]
        self.notes += [f"Left out {fault}" for fault in faults]

    def _add_run(self, place: str, source: str, name: str, text: str, device: Device) -> None:
        vocab = load_model(self._given["model"]).vocab if "model" in self._given else None
        logged = log.read_run(place, text, vocab)
        cluster = {key: self._given[key] for key in _OF_THE_CLUSTER if key in self._given}
        settings = logged.settings | validate(Settings, cluster, str)
        job = resolve_job(logged.model, device, settings)
        layout = resolve_layout(job, settings)
        if fault := next(arithmetic_faults(job, layout), None):
            raise InputError(f"{place}: {fault}")
        if logged.unmodelled:
            self.notes.append(f"{place} ran with {listed(logged.unmodelled)}, which the fit does not model.")
        for label, measured in _measurements(logged):
            cells = {"id": name + label, "source": source, "device": device.name, **settings, **measured}
            run = TrainingRun(job, layout, cast(Measured, measured), source, "")
            self.runs.append((run, {key: _cell(value) for key, value in cells.items()}))


def _measurements(logged: log.LoggedRun) -> Iterator[tuple[str, dict[str, Any]]]:
    """A run that trained for a while and then ran out of memory says nothing of whether it fits."""
    if logged.step_time_s is None:
        yield "", {"oom": True}
        return
    yield "", {"step_time_s": logged.step_time_s} | ({} if logged.out_of_memory else {"oom": False})
    for stage, peak_gib in logged.allocated_gib.items():
        yield (
            f", stage {stage}",
            {"peak_memory_gib": peak_gib, "memory_kind": "allocated", "memory_stage": stage},
        )


def _cell(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
