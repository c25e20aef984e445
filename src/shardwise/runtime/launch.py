"""Running work on all of a job's ranks: those that torchrun started, or else new ones on this machine."""

import os
import pickle
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import InputError, RunError
from shardwise.runtime.ranks import device_kind, joined, under_torchrun

TIMEOUT_S = 1800.0
_CPU_RANKS = 8  # are allowed however few cores there are, so that a layout can be tried out
_LAST_WORDS_S = 0.5  # a rank's failure makes its neighbours fail, and the first may not be heard first


def check_ranks(ranks: int) -> None:
    """Refuse a job that the devices at hand cannot run."""
    if under_torchrun():
        if (started := int(os.environ["WORLD_SIZE"])) != ranks:
            raise InputError(f"The plan is for {ranks:,} devices, but torchrun started {started:,} ranks.")
        return
    kind = device_kind()
    most = max(_CPU_RANKS, os.cpu_count() or 1) if kind == "cpu" else torch.accelerator.device_count()
    if ranks > most:
        raise InputError(
            f"The plan is for {ranks:,} devices, but this machine can run {most} on {kind}; "
            "plan for fewer, or start it with torchrun on each machine."
        )


def launch(
    function: str,
    payloads: Sequence[Any],
    ranks: int,
    progress: Callable[[Any], None] = lambda _: None,
    timeout_s: float = TIMEOUT_S,
    limit_s: float | None = None,
) -> Iterator[Any]:
    """Rank 0's result of `function(payload, device, progress)` for each payload, as it is ready.

    `function` is `module:name`, so that this process need not import it. A collective may wait `timeout_s`,
    and on ranks started here a payload may take `limit_s`. A failure raises `RunError`, and ends every rank.
    """
    if under_torchrun():
        return _in_this_process(pkgutil.resolve_name(function), payloads, progress, timeout_s)
    return _in_new_processes((function, payloads, timeout_s), ranks, progress, limit_s)


def launch_each(
    function: str, payloads: Sequence[Any], ranks: int, limit_s: float | None = None
) -> Iterator[Any]:
    """As `launch`, but a failure is the result of its own payload, and new ranks take up the rest."""
    done = 0
    while done < len(payloads):
        try:
            for result in launch(
                function, payloads[done:], ranks, timeout_s=limit_s or TIMEOUT_S, limit_s=limit_s
            ):
                done += 1
                yield result
        except RunError as error:
            if done < len(payloads):
                done += 1
                yield error


def _in_this_process(
    function: Callable[..., Any], payloads: Sequence[Any], progress: Callable[[Any], None], timeout_s: float
) -> Iterator[Any]:
    try:
        with joined(timeout_s) as device:
            for payload in payloads:
                yield function(payload, device, progress)
    except RuntimeError as error:
        raise _failure(int(os.environ["RANK"]), type(error).__name__, str(error), None) from error


def _in_new_processes(
    work: tuple[Any, ...], ranks: int, progress: Callable[[Any], None], limit_s: float | None
) -> Iterator[Any]:
    folder, keeps_logs = Path(tempfile.mkdtemp(prefix="shardwise-")), False
    try:
        (folder / "work.pickle").write_bytes(pickle.dumps(work))
        with ExitStack() as stack:
            started = dict(_start(rank, ranks, folder, stack) for rank in range(ranks))
            yield from _follow(started, folder, progress, limit_s)
    except RunError:
        keeps_logs = True
        raise
    finally:
        (folder / "work.pickle").unlink(missing_ok=True)
        if not keeps_logs:
            shutil.rmtree(folder, ignore_errors=True)


def _start(
    rank: int, ranks: int, folder: Path, stack: ExitStack
) -> tuple[Connection, subprocess.Popen[bytes]]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    env = {"OMP_NUM_THREADS": "1", **os.environ, **{name: str(value) for name, value in place.items()}}
    heard, told = os.pipe()
    command = [sys.executable, "-P", "-m", "shardwise.runtime.worker", str(folder), str(told)]
    with _log(folder, rank).open("wb") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, pass_fds=[told]
        )
    os.close(told)
    stack.enter_context(process)
    stack.callback(process.kill)
    return stack.enter_context(Connection(heard)), process


def _follow(
    started: dict[Connection, subprocess.Popen[bytes]],
    folder: Path,
    progress: Callable[[Any], None],
    limit_s: float | None,
) -> Iterator[Any]:
    pipes, running, deadline_s = list(started), set(started), None
    failures: dict[int, tuple[str, str]] = {}
    while running:
        ready = wait(running, None if deadline_s is None else max(0, deadline_s - time.monotonic()))
        if not ready and not failures:
            raise RunError(f"It took longer than {limit_s:g} s.", _log(folder, 0), timed_out=True)
        if not ready:
            break
        for pipe in (pipe for pipe in pipes if pipe in ready):
            try:
                kind, value = pipe.recv()
            except EOFError:
                running.remove(pipe)
                status = started[pipe].wait()
                kind, value = ("failed", ("", _ending(status))) if status else ("ended", None)
            if kind == "failed":
                deadline_s = deadline_s if failures else time.monotonic() + _LAST_WORDS_S
                failures.setdefault(pipes.index(pipe), value)
            elif kind == "started" and limit_s and not failures:
                deadline_s = time.monotonic() + limit_s
            elif kind == "progress":
                progress(value)
            elif kind == "done":
                yield value
    if failures:
        rank = min(failures, key=lambda rank: _lost_contact(failures[rank][1]))
        raise _failure(rank, *failures[rank], _log(folder, rank))


def _failure(rank: int, kind: str, message: str, log: Path | None) -> Exception:
    if kind == InputError.__name__:
        return InputError(message)
    line = (message.strip().splitlines() or [""])[0][:300]
    if _lost_contact(message):
        return RunError(f"Rank {rank} lost contact with another rank, which has died or hangs: {line}", log)
    out_of_memory = kind in ("OutOfMemoryError", "MemoryError") or "can't allocate memory" in message
    what = "ran out of memory: " if out_of_memory else f"failed with {kind}: " if kind else ""
    return RunError(f"Rank {rank} {what}{line}", log, out_of_memory=out_of_memory)


def _lost_contact(message: str) -> bool:
    signs = ("connection closed", "connection reset", "broken pipe", "timed out", "remote process exited")
    return any(sign in message.lower() for sign in signs)


def _ending(status: int) -> str:
    if status > 0:
        return f"ended with status {status}."
    hint = ", perhaps for lack of memory" * (status == -signal.SIGKILL)
    return f"was killed by {signal.Signals(-status).name}{hint}."


def _log(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.log"
