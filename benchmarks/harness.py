"""Timing whole `shardwise` processes against their targets."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from typing import NamedTuple

REPEATS = 3


class Usage(NamedTuple):
    cpu_s: float
    mib: float


class Case(NamedTuple):
    name: str
    command: str
    most_cpu_s: float | None = None
    most_mib: float | None = None


def measure(command: str, repeats: int = REPEATS) -> Usage:
    """The median run's CPU time, its children's included, and its peak resident memory."""
    runs = []
    for _ in range(repeats):
        process = subprocess.Popen(
            [sys.executable, "-m", "shardwise", *shlex.split(command)], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"shardwise {command} ended with status {process.returncode}")
        runs.append(
            Usage(
                usage.ru_utime + usage.ru_stime,
                usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
            )
        )
    return sorted(runs)[repeats // 2]


def report(case: Case, usage: Usage) -> bool:
    """Print one line, and say whether the case met its targets."""
    limits = ((usage.cpu_s, case.most_cpu_s, "s"), (usage.mib, case.most_mib, "MiB"))
    met = all(limit is None or value <= limit for value, limit, _ in limits)
    targets = ", ".join(f"{limit:.3g} {unit}" for _, limit, unit in limits if limit)
    verdict = f"{'within' if met else 'PAST'} {targets}" if targets else ""
    print(f"{case.name:52}{usage.cpu_s:7.2f} CPU s{usage.mib:6.0f} MiB  {verdict}", flush=True)
    return met


def run(cases: Iterable[Case]) -> bool:
    verdicts = [report(case, measure(case.command)) for case in cases]
    return all(verdicts)
