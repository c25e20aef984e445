"""The Chrome traces of PyTorch's profiler, as timed matmuls, attention and collectives."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.formats import large_files, samples
from shardwise.formats.samples import Exchange, Recording, Shape, Timed

Event = dict[str, Any]

_OPERATORS = ("cpu_op", "operator", "user_annotation")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
# Where the left matrix stands among each operator's inputs.
_MATMULS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
# Where `is_causal` stands, forward and backward.
_CAUSAL_AT = {
    "flash_attention": (4, 11),
    "flash_attention_for_cpu": (4, 7),
    "efficient_attention": (6, 11),
    "cudnn_attention": (6, 14),
}
_ATTENTION = re.compile(rf"aten::_scaled_dot_product_({'|'.join(_CAUSAL_AT)})(_backward)?")
_OPS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "send": "send_recv",
    "recv": "send_recv",
}
_DTYPES = {"bfloat16": "bf16", "half": "fp16", "float": "fp32"}
_BYTES = {"bfloat16": 2, "half": 2, "float": 4, "double": 8, "int": 4, "long": 8, "long int": 8}
_BYTES |= dict.fromkeys(("float8", "byte", "char", "bool", "unsigned char", "signed char"), 1)


def recognises(head: str) -> bool:
    return head.lstrip().startswith("{") and bool(re.search(r'"(traceEvents|deviceProperties)"\s*:', head))


def read(path: Path) -> Recording:
    """Times are those of each operator's device kernels; in a trace with none, the operator's own."""
    try:
        return _recording(path, large_files.read_json(path, _if_wanted))
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path}: not a trace as PyTorch's profiler writes it ({error!r:.100}).") from None


def _if_wanted(item: dict[str, Any]) -> dict[str, Any] | None:
    """Events that say nothing of use, which are most of a trace, are dropped as they are parsed."""
    if "ph" not in item:
        return item
    item["cat"] = str(item.get("cat")).lower()
    return item if item["ph"] == "X" and item["cat"] in (*_OPERATORS, *_LAUNCHES, "kernel") else None


def _recording(path: Path, trace: dict[str, Any]) -> Recording:
    events = sorted(filter(None, trace["traceEvents"]), key=lambda event: float(event["ts"]))
    for event in events:
        event.update(ts=float(event["ts"]), dur=float(event["dur"]), args=event.get("args") or {})
    operators = [event for event in events if event["cat"] in _OPERATORS]
    kernels = [event for event in events if event["cat"] == "kernel"]
    cluster = trace.get("distributedInfo") or {}
    found = Recording(rank=int(cluster.get("rank", 0)), on_host=not kernels)
    by_id = {event["args"].get("External id"): event for event in operators if "External id" in event["args"]}
    launched = _launched(events, kernels, by_id)
    for operator in operators:
        if shape := _shape(operator):
            found.kernels.append(Timed(shape, _device_us(operator, launched) if kernels else operator["dur"]))
    if kernels:
        found.exchanges += _on_devices(kernels, by_id, found.rank)
    else:
        found.exchanges += _on_hosts(path, operators, cluster, found.notes)
    if not any("Input Dims" in operator["args"] for operator in operators):
        fault = f"{path}: the trace has no shapes; profile with record_shapes=True and the CPU activity."
        if not found.exchanges:
            raise InputError(fault)
        found.notes.append(f"Only collectives were read from {fault}")
    if not (found.kernels or found.exchanges):
        raise InputError(f"{path}: the trace has none of PyTorch's matmuls, causal attention or collectives.")
    return found


def _launched(
    events: list[Event], kernels: list[Event], by_id: dict[int, Event]
) -> dict[Hashable, list[tuple[float, float]]]:
    """For each host thread, when it launched each kernel and how long that ran."""
    launches = {event["args"].get("correlation"): event for event in events if event["cat"] in _LAUNCHES}
    launches.pop(None, None)
    threads: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)
    for kernel in kernels:
        args = kernel["args"]
        if source := by_id.get(args.get("External id")) or launches.get(args.get("correlation")):
            threads[source["pid"], source["tid"]].append((source["ts"] + source["dur"] / 2, kernel["dur"]))
    return {thread: sorted(each) for thread, each in threads.items()}


def _device_us(operator: Event, launched: dict[Hashable, list[tuple[float, float]]]) -> float:
    """The kernels of the operator, and of those that it called."""
    thread = launched.get((operator["pid"], operator["tid"]), [])
    first = bisect_left(thread, (operator["ts"], 0))
    end = bisect_right(thread, (operator["ts"] + operator["dur"], math.inf))
    return sum(time_us for _, time_us in thread[first:end])


def _type_name(name: str) -> str:
    name = name.lower().removeprefix("c10::")
    return "float8" if name.startswith("float8") else name


def _shape(operator: Event) -> Shape | None:
    name, args = operator["name"], operator["args"]
    attends = _ATTENTION.fullmatch(name)
    if not (attends or name in _MATMULS) or not (dims := args.get("Input Dims")):
        return None
    at = int(bool(attends[2])) if attends else _MATMULS[name]
    if not (dtype := (_DTYPES | {"float8": "fp8"}).get(_type_name(args["Input type"][at]))):
        return None
    if not attends:
        *batch, m, k = map(int, dims[at])
        return samples.matmul(m, int(dims[at + 1][-1]), k, math.prod(batch), dtype)
    query, key, value = ([int(size) for size in each] for each in dims[at : at + 3])
    causal_at = _CAUSAL_AT[attends[1]][at]
    if args.get("Concrete Inputs", [])[causal_at : causal_at + 1] != ["True"] or query[-2] != key[-2]:
        return None
    batch_size = math.prod(query[:-3])
    return samples.attention(batch_size, query[-2], query[-3], key[-3], (key[-1], value[-1]), dtype, bool(at))


def _op(name: str) -> str | None:
    plain = name.lower().replace("_", "")
    return next((op for start, op in _OPS.items() if plain.startswith(start)), None)


def _on_devices(kernels: list[Event], by_id: dict[int, Event], rank: int) -> Iterator[Exchange]:
    """NCCL's kernels, described by themselves or by the operator that launched them."""
    counts = Counter[Hashable]()
    for kernel in kernels:
        if not re.search("[nr]ccl", kernel["name"], re.IGNORECASE):
            continue
        args = by_id.get(kernel["args"].get("External id"), {}).get("args", {}) | kernel["args"]
        op, ranks = _op(args.get("Collective name", "")), int(args.get("Group size", 0))
        width = _BYTES.get(_type_name(args.get("dtype", "")))
        if not op or not width or ranks < 2:
            continue
        members = _members(args, ranks)
        if op == "send_recv":
            sends = args["Collective name"].startswith("send")
            peer = int(args.get("Dst Rank" if sends else "Src Rank", -1))
            if not 0 <= peer < len(members):
                continue
            ranks, members = 2, (rank, members[peer]) if sends else (members[peer], rank)
        series = op, args.get("Process Group Name"), members
        counts[series] += 1
        yield Exchange(
            op=op,
            size_bytes=width * max(int(args["In msg nelems"]), int(args["Out msg nelems"])),
            ranks=ranks,
            members=members,
            call=(series, counts[series]),
            time_us=kernel["dur"],
        )


def _members(args: dict[str, Any], ranks: int) -> tuple[int, ...]:
    """A long list is cut short in the middle, so its first two ranks give the stride."""
    listed = [int(rank) for rank in re.findall(r"\d+", str(args.get("Process Group Ranks", "")))]
    if len(listed) == ranks:
        return tuple(listed)
    if len(listed) < 2 or ranks > 2**20:
        return ()
    return tuple(listed[0] + index * (listed[1] - listed[0]) for index in range(ranks))


def _on_hosts(
    path: Path, operators: list[Event], cluster: dict[str, Any], notes: list[str]
) -> Iterator[Exchange]:
    """Gloo's events do not name their group, and those of its sends do not last until the data arrives."""
    calls = [
        (op, event)
        for event in operators
        if event["name"].startswith("gloo:") and (op := _op(event["name"][5:])) and op != "send_recv"
    ]
    everyone = range(min(int(cluster.get("world_size", 0)), 2**20))
    groups = {tuple(group.get("ranks") or everyone) for group in cluster.get("pg_config") or [{}]}
    groups = {group for group in groups if len(group) > 1}
    if len(groups) != 1:
        notes += [
            f"{path}: Gloo's collectives are left out, since it does not say which group ran them."
        ] * bool(calls)
        return
    members, counts = groups.pop(), Counter[Hashable]()
    for op, event in calls:
        args = event["args"]
        if not args.get("Input Dims") or not (width := _BYTES.get(_type_name(args["Input type"][0]))):
            continue
        size_bytes = (
            width * sum(map(math.prod, args["Input Dims"])) * (len(members) if op == "all_gather" else 1)
        )
        counts[op, size_bytes] += 1
        yield Exchange(
            op=op,
            size_bytes=size_bytes,
            ranks=len(members),
            members=members,
            call=(op, size_bytes, counts[op, size_bytes]),
            time_us=event["dur"],
        )
