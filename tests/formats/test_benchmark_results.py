import csv
import io
import json
from pathlib import Path

import pytest

from shardwise.errors import InputError
from shardwise.formats import guidellm, nccl_tests, vllm_bench
from shardwise.formats.load import workload_from
from shardwise.serving.settings import LoadSettings
from shardwise.validation import validate
from tests.support import SHARED, needs_shared

READERS = (nccl_tests, vllm_bench, guidellm)
HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"
RANKS = "".join(
    f"#  Rank {n} Group 0 Pid 7 on node{n // 2} device {n % 2} [0x1b] Some GPU\n" for n in range(4)
)
RESULT = {
    "backend": "vllm",
    "model_id": "org/model",
    "request_rate": "inf",
    "completed": 2,
    "total_input_tokens": 200,
    "total_output_tokens": 40,
    "mean_ttft_ms": 50.0,
    "mean_tpot_ms": 10.0,
}
MEANS = {
    "prompt_token_count": 100,
    "output_token_count": 20,
    "request_latency": 0.25,
    "inter_token_latency_ms": 10,
    "time_per_output_token_ms": 12.5,
}


def rows_of(text, name="run.txt"):
    (table,) = filter(None, (reader.read(Path(name), text) for reader in READERS))
    assert all(tuple(row) == table.columns for row in table.rows)
    for row in table.rows if "load" in table.columns else ():
        cells = {name: row[name] for name in LoadSettings.__annotations__ if row.get(name)}
        assert len(workload_from(validate(LoadSettings, cells, str)).input_tokens) == int(row["num_requests"])
    return table.rows


def has(row, **cells):
    return {name: row.get(name, "") for name in cells} == {name: str(cell) for name, cell in cells.items()}


def timing(words, factor):
    return (
        f"  1000000  250000  float  {words}  10.00  100.00  {100 * factor:.2f}  N/A  11.0  90.91  1.00  N/A\n"
    )


def report(strategy, early=False):
    metrics = {name: {"successful": {"mean": mean}} for name, mean in MEANS.items()}
    totals = {"request_totals": {"successful": 30}}
    benchmark = (
        {"args": {"strategy": strategy}, "worker": {"backend_model": "m"}, "metrics": metrics, **totals}
        if early
        else {"config": {"strategy": strategy, "backend": {"model": "m"}}, "metrics": metrics | totals}
    )
    return json.dumps({"benchmarks": [{"type_": "generative_benchmark", **benchmark}]})


@needs_shared
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        (
            "h100_8ranks_aws_p5_all_reduce.txt",
            {"op": "all_reduce", "ranks": 8, "size_bytes": 8, "time_us": "12.90"},
        ),
        (
            "h100_16ranks_aws_p5_all_reduce.txt",
            {"op": "all_reduce", "ranks": 16, "nodes": "", "size_bytes": 2**26},
        ),
        ("vllm_bench_serve_2025.json", {"concurrency": 32, "output_tokens": 667, "tpot_ms": 10.47962113}),
        ("benchmark_serving_2026.json", {"load": "closed", "stat": "median", "tpot_ms": 33.61491505}),
        (
            "guidellm_poisson.csv",
            {
                "model": "microsoft/phi-4-mini-instruct",
                "request_rate": 8,
                "tpot_ms": 9.166144122,
                "e2e_ms": 2111.843134,
            },
        ),
    ],
)
def test_published_files_whatever_their_names(name, cells):
    assert has(rows_of(next(SHARED.glob(f"inputs/*/{name}")).read_text())[0], **cells)


@pytest.mark.parametrize(
    ("words", "factor", "name", "op"),
    [
        ("sum -1", 1.5, "log", "all_reduce"),
        ("sum", 0.75, "log", "reduce_scatter"),
        ("", 0.75, "allgather", "all_gather"),
        ("none -1", 0.75, "alltoall_perf", "all_to_all"),
        ("sum -1", 1, "log", "send_recv"),
    ],
)
def test_a_collective_is_told_from_its_numbers(words, factor, name, op):
    (row,) = rows_of(RANKS + HEADER + timing(words, factor), name)
    assert has(row, op=op, ranks=4, nodes=2, time_us="10.00", device_label="Some GPU", source=name)


def test_several_tests_with_prefixes_and_debug_lines():
    debug = "node0:7:7 [0] NCCL INFO Connected all rings\n"
    text = "".join(
        f"# Collective test starting: {name}_perf\n{RANKS}{debug}{HEADER}"
        f"{timing('none -1' + debug + debug, 0.75)}# Collective test concluded: {name}_perf\n"
        for name in ("alltoall", "all_gather")
    )
    rows = rows_of("".join(f" 0: {line}\n" for line in text.splitlines()))
    assert [(row["op"], row["time_us"]) for row in rows] == [("all_to_all", "10.00"), ("all_gather", "10.00")]


@pytest.mark.parametrize(
    ("given", "cells"),
    [
        (
            {},
            {"load": "offline", "engine": "", "input_tokens": 100, "output_tokens": 20, "length_spread": ""},
        ),
        ({"request_rate": 4, "burstiness": 1.0}, {"load": "poisson", "request_rate": 4, "burstiness": ""}),
        ({"request_rate": 4, "burstiness": 0.5}, {"load": "gamma", "burstiness": 0.5}),
        ({"request_rate": 4, "burstiness": float("inf")}, {"load": "even"}),
        (
            {"request_rate": 4, "max_concurrency": 8, "mean_client_queue_time_ms": 5},
            {"max_concurrency": 8, "concurrency": "", "ttft_ms": 55, "tpot_ms": 10},
        ),
        ({"input_lens": [90, 110, 900], "output_lens": [18, 22, 0]}, {"length_spread": 0.17}),
        ({"tp": "2", "engine": "sglang", "colour": "red"}, {"tp": 2, "engine": "sglang", "colour": ""}),
    ],
)
def test_vllm_loads_and_metadata(given, cells):
    assert has(rows_of(json.dumps(RESULT | given))[0], **cells)


def test_appended_vllm_results_skip_a_failed_one():
    rows = rows_of("\n".join(json.dumps(RESULT | {"completed": count}) for count in (2, 0, 4)))
    assert [(row["id"], row["num_requests"]) for row in rows] == [("run-1", "2"), ("run-3", "4")]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("strategy", "cells"),
    [
        ({"type_": "synchronous"}, {"load": "closed", "concurrency": 1}),
        ({"type_": "concurrent", "streams": 4}, {"load": "closed", "concurrency": 4}),
        ({"type_": "throughput", "max_concurrency": None}, {"load": "offline"}),
        ({"type_": "throughput", "max_concurrency": 8}, {"load": "closed", "concurrency": 8}),
        ({"type_": "constant", "rate": 2.5}, {"load": "even", "request_rate": 2.5}),
        ({"type_": "poisson", "rate": 2, "max_concurrency": 9}, {"load": "poisson", "max_concurrency": 9}),
    ],
)
def test_guidellm_strategies(strategy, cells, early):
    assert has(rows_of(report(strategy, early))[0], model="m", tpot_ms=10, e2e_ms=250, **cells)


def test_guidellm_csv_with_three_header_rows():
    columns = [
        ("Run Info", "Run ID", "", "a", "a"),
        ("Run Info", "Backend", "", '{"model": "m"}', '{"model": "m"}'),
        ("Benchmark", "Strategy", "", "concurrent@4", "throughput@unlimited"),
        ("Request Counts", "Successful", "", 30, 40),
        ("Request Latency", "Successful Sec", "Mean", 0.25, 0.5),
        ("Inter Token Latency", "Successful ms", "Mean", 10, 20),
        ("Server Throughput", "Successful Concurrency", "Percentiles", "[1, 4]", "[1, 16.0]"),
        ("Token Metrics", "Successful Input Tokens", "Mean", 100, 100),
        ("Token Metrics", "Successful Output Tokens", "Mean", 20, 20),
    ]
    text = io.StringIO()
    csv.writer(text).writerows(zip(*columns, strict=True))
    first, second = rows_of(text.getvalue())
    assert has(first, model="m", concurrency=4, tpot_ms=10, e2e_ms=250)
    assert has(second, load="closed", concurrency=16, num_requests=40)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "line 1: .* no timings"),
        (HEADER + "  1024  256  float  sum  -1  12.", "line 2: .* cut short"),
        (HEADER + timing("none -1", 0.75), "line 2: cannot tell .*all_gather or all_to_all"),
        (HEADER + timing("sum 0", 1), "line 2: reduce is not modelled"),
        ("./broadcast_perf -g 4\n" + HEADER + timing("none 0", 1), "line 3: broadcast is not modelled"),
        ("./all_reduce_perf\n" + RANKS + HEADER + timing("sum -1", 1.75), "line 7: .* the 4 ranks"),
        (json.dumps(RESULT) + '\n{"date": ', "line 2: broken JSON"),
        (json.dumps(RESULT | {"completed": 0}), "line 1: no benchmark completed"),
        (json.dumps(RESULT | {"mean_ttft_ms": "soon"}), "line 1: mean_ttft_ms is soon"),
        (json.dumps(RESULT | {"ramp_up_strategy": "linear"}), "line 1: its rate ramps up"),
        (report({"type_": "trace"}), "line 1: the strategy is trace"),
        ("Name,Successful Requests per second mean\npoisson@1\n", "line 2: 1 cells"),
    ],
)
def test_refusals_name_the_file_and_line(text, message):
    with pytest.raises(InputError, match=f"run.txt, {message}"):
        rows_of(text)


@pytest.mark.parametrize("text", ["", "op,ranks,time_us\nall_reduce,2,9\n", '{"model": "m", "ttft_ms": 5}'])
def test_other_files_are_left_alone(text):
    assert [reader.read(Path("runs.csv"), text) for reader in READERS] == [None] * 3
