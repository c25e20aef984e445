"""Logs of nccl-tests and rccl-tests, as a table of collectives."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardwise.errors import InputError
from shardwise.formats.table import Table

MAX_RANKS = 2**14  # tried against the bandwidths, in a log that lists no ranks

_BUS_FACTORS: dict[str, Callable[[int], float]] = {  # busbw / algbw on so many ranks
    "all_reduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "all_gather": lambda ranks: (ranks - 1) / ranks,
    "reduce_scatter": lambda ranks: (ranks - 1) / ranks,
    "all_to_all": lambda ranks: (ranks - 1) / ranks,
    "send_recv": lambda ranks: 1,
}
_OPS = {op.replace("_", ""): op for op in _BUS_FACTORS}
_NAMES = (
    r"all[-_]?(?:reduce|gather|to[-_]?all(?:v(?![a-z]))?)|reduce[-_]?scatter|send[-_]?recv"
    r"|broadcast|hypercube|reduce|gather|scatter"
)
_PROGRAM = re.compile(rf"test starting: (\w+?)(?:_perf)?\b|\b({_NAMES})_perf\b")
_HEADER = re.compile(r"\bsize\s+count\s+type\b.{0,80}\balgbw\s+busbw\b")
_PREFIX = re.compile(r"\s*(?:\[[^\]]*\](?:<\w+>)?:?|\d+:(?!\d))")  # of mpirun or srun
_DEBUG = re.compile(r"[A-Za-z][\w.-]{0,99}:\d+:\d+ \[\d+\] .{0,99}?[NR]CCL (?:INFO|WARN)")
_RANK = re.compile(
    r"Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[.{0,40}?\](.*)"
)
_START = re.compile(r"(?<!\S)(\d{1,19})\s+\d+\s+(?:u?int|half|b?float|double|char|fp?8)\w*")
_REST = re.compile(
    r"\s+(?:(?P<redop>[a-z]+)\s+)?(?:(?P<root>-?\d{1,9})\s+)?(?:N/A\s+N/A\s+N/A|"
    r"(?P<time>\d+(?:\.\d+)?(?:e\+\d\d)?)\s+(?P<algbw>\d{1,9}\.\d\d+)\s+(?P<busbw>\d{1,9}\.\d\d+))(?!\S)"
)


class _Result(NamedTuple):
    line: int
    size_bytes: str
    time_us: str
    algbw: float
    busbw: float
    reduces: bool
    rooted: bool


@dataclass
class _Test:
    program: str = ""
    hosts: dict[str, str] = field(default_factory=dict)  # of each rank in the first group
    device_label: str = ""
    results: list[_Result] = field(default_factory=list)


def read(path: Path, text: str) -> Table | None:
    """A row for each size, timed out of place. None if the text is not such a log."""
    if not (_HEADER.search(text) or "Collective test starting" in text or "# nThread " in text):
        return None
    rows, lines = [], []
    for test in _tests(path, text):
        op, ranks = _collective(path, test)
        nodes = len(set(test.hosts.values())) if ranks == len(test.hosts) else 0
        shared = {"op": op, "ranks": ranks, "nodes": nodes, "device_label": test.device_label}
        for result in test.results:
            cells = {
                "source": path.stem,
                **shared,
                "size_bytes": result.size_bytes,
                "time_us": result.time_us,
            }
            rows.append({name: str(cell or "") for name, cell in cells.items()})
            lines.append(result.line)
    if not rows:
        last = text.rstrip().count("\n") + 1
        raise InputError(f"{path}, line {last}: the nccl-tests log ends with no timings; run the test again.")
    columns = tuple(name for name in rows[0] if any(row[name] for row in rows))
    return Table(columns, tuple({name: row[name] for name in columns} for row in rows), lines=lines)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines without NCCL's debug messages, which can land in the middle of a result."""
    begun, number = "", 0
    for number, line in enumerate(text.split("\n"), 1):
        line = line[prefix.end() :] if (prefix := _PREFIX.match(line)) else line
        if "CCL " in line and (debug := _DEBUG.search(line)):
            begun += line[: debug.start()]
        elif _START.search(begun) and not _START.search(line):
            yield number, f"{begun} {line}"
            begun = ""
        else:
            yield from ((number - 1, begun), (number, line))
            begun = ""
    yield number, begun


def _tests(path: Path, text: str) -> list[_Test]:
    tests = [_Test()]
    for number, line in _lines(text):
        program = _PROGRAM.search(line) if "test concluded" not in line else None
        rank = _RANK.search(line)
        if tests[-1].results and (program or rank or _HEADER.search(line)):
            tests.append(_Test())
        test = tests[-1]
        if program:
            test.program = program[1] or program[2]
        elif "nThread " in line and not test.results:
            test.hosts.clear()  # of a test that failed
        elif rank and rank[2] in (None, "0"):
            test.hosts[rank[1]], test.device_label = rank[3], rank[4].strip()
        elif start := _START.search(line):
            if not (rest := _REST.match(line, start.end())):
                raise InputError(f"{path}, line {number}: a result is cut short or garbled; delete the line.")
            if int(start[1]) and float(rest["time"] or 0):
                bandwidths = float(rest["algbw"]), float(rest["busbw"])
                reduces, rooted = rest["redop"] not in (None, "none"), int(rest["root"] or -1) >= 0
                test.results.append(_Result(number, start[1], rest["time"], *bandwidths, reduces, rooted))
    return [test for test in tests if test.results]


def _collective(path: Path, test: _Test) -> tuple[str, int]:
    """The operation and its ranks; 0 ranks if nothing tells."""
    place = f"{path}, line {test.results[0].line}"
    if len(test.hosts) == 1:
        raise InputError(f"{place}: the test ran on one rank, so it sent nothing; run it on two or more.")
    best = max(test.results, key=lambda result: result.algbw)
    counts = [len(test.hosts)] if test.hosts else range(2, MAX_RANKS + 1)
    fitting = {  # both bandwidths are rounded to a hundredth
        op: [n for n in counts if abs(factor(n) * best.algbw - best.busbw) <= 0.0051 * (1 + factor(n))]
        for op, factor in _BUS_FACTORS.items()
    }
    op = _op(test.program) or _inferred(path, best, [op for op in fitting if fitting[op]])
    if op not in _BUS_FACTORS:
        raise InputError(f"{place}: {op} is not modelled; give logs of {', '.join(_BUS_FACTORS)}.")
    if test.hosts and not fitting[op]:
        raise InputError(
            f"{place}: busbw is not that of {op} on the {len(test.hosts)} ranks listed above it."
        )
    if len(fitting[op]) == 1:
        return op, fitting[op][0]
    named = re.search(r"(\d{1,6})[-_]?(?:ranks|gpus)", path.stem.lower())
    return op, int(named[1]) if named and int(named[1]) in fitting[op] else 0


def _inferred(path: Path, best: _Result, fitting: list[str]) -> str:
    named = {_op(name) for name in re.findall(_NAMES, path.stem.lower())}
    others = named - _BUS_FACTORS.keys()
    if best.rooted:
        return "reduce" if best.reduces else min(others, default="broadcast, gather or scatter")
    if others and best.busbw <= best.algbw:
        return min(others)
    # sendrecv_perf prints a redop in some releases only.
    possible = [op for op in fitting if op == "send_recv" or ("reduce" in op) == best.reduces]
    chosen = [op for op in possible if op in named or not named or best.busbw > best.algbw]
    if len(chosen) != 1:
        raise InputError(
            f"{path}, line {best.line}: cannot tell which collective this is"
            f"{' (' + ' or '.join(possible) + ')' if possible else ''}; keep the whole log, and put the "
            "program's name, such as all_gather_perf, in the file's name or on a line above the results."
        )
    return chosen[0]


def _op(name: str) -> str:
    return _OPS.get(re.sub("[-_]", "", name), name)
