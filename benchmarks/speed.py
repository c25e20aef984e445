"""Every kind of question, timed against an earlier release: `python -m benchmarks.speed [ROW ...]`.

Each row runs one command as a whole process under both trees, in turns, and is judged on the ratio of their
median CPU times. No setting is pinned, so this tree searches all that it can. The output is a Markdown table,
whose first four columns are those of docs/speed.md.
"""

import argparse
import compileall
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import shardwise
from benchmarks.harness import SHARDWISE, Usage, median_of, usage_of

RELEASE = "70e2f85"
ROOT = Path(__file__).resolve().parents[1]
AZURE = ROOT.parent / "shared" / "inputs" / "traces" / "azure_llm_2023_conv.csv"
ENOUGH_S = 30  # a row is repeated, up to MOST_REPEATS times, until the release has run for so long
MOST_REPEATS = 15
QWEN_VL_72B = {
    "model_type": "qwen2_5_vl",
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3456, "depth": 32, "out_hidden_size": 8192},
}


class Row(NamedTuple):
    title: str
    command: str  # {vlm} and {azure} stand for files
    least_gain: float
    most_memory: float | None = None  # as a share of the release's
    peer: str = ""  # the same question, as arguments of `aiconfigurator`


def train(action: str, model: str, devices: int, seq_len: int, global_batch: int, more: str = "") -> str:
    job = f"--device h100-sxm --devices {devices} --seq-len {seq_len} --global-batch {global_batch}"
    return f"train {action} {model} {job} {more}"


def serve(model: str, cluster: str, prompt: int, output: int, ttft_ms: int, tpot_ms: int) -> str:
    load = f"--input-tokens {prompt} --output-tokens {output} --ttft-ms {ttft_ms} --tpot-ms {tpot_ms}"
    return f"serve plan {model} {cluster} {load}"


def peer(model: str, system: str, devices: int, prompt: int, output: int, ttft_ms: int, tpot_ms: int) -> str:
    load = f"--isl {prompt} --osl {output} --ttft {ttft_ms} --tpot {tpot_ms}"
    return f"cli default --model {model} --system {system} --total-gpus {devices} {load}"


def simulate(requests: int) -> str:
    load = f"--input-tokens 1024 --output-tokens 128 --request-rate 10 --num-requests {requests}"
    return f"serve simulate llama-3.1-8b --device h100-sxm {load}"


CHAT = (3500, 1500, 2000, 50)
ROWS = {
    "estimate": Row(
        "One estimate", train("estimate", "llama-3.1-70b", 64, 8192, 128, "--tp 4 --pp 4 --vpp 5 --cp 2"), 1.5
    ),
    "llama": Row("Plan Llama-3.1-70B on 512", train("plan", "llama-3.1-70b", 512, 8192, 1024), 2),
    "deepseek": Row("Plan DeepSeek-V3 on 2,048", train("plan", "deepseek-v3", 2048, 4096, 15360), 4),
    "mindspeed": Row(
        "The same for MindSpeed", train("plan", "deepseek-v3", 2048, 4096, 15360, "--framework mindspeed"), 4
    ),
    "qwen": Row("Plan Qwen3-235B on 256", train("plan", "qwen3-235b-a22b", 256, 4096, 4096), 4),
    "lengths": Row(
        "Plan Llama-3.1-70B on 512, with uneven lengths",
        train(
            "plan", "llama-3.1-70b", 512, 16384, 1024, "--lengths lognormal:600,1.2 --variable-seq-lengths"
        ),
        4,
    ),
    "images": Row(
        "Plan Qwen2.5-VL-72B on 256, with images",
        train("plan", "{vlm}", 256, 8192, 512, "--images-per-sample 4 --tokens-per-image 1024"),
        4,
    ),
    "serve-qwen": Row(
        "Serve Qwen3-32B on 8 H100s",
        serve("qwen3-32b", "--device h100-sxm --devices 8", *CHAT),
        3,
        peer=peer("Qwen/Qwen3-32B", "h100_sxm", 8, *CHAT),
    ),
    "serve-deepseek": Row(
        "Serve DeepSeek-R1 on 64 H200s",
        serve("deepseek-r1", "--device h200-sxm --devices 64 --weight-dtype fp8", *CHAT),
        5,
        peer=peer("deepseek-ai/DeepSeek-R1", "h200_sxm", 64, *CHAT),
    ),
    "serve-rate": Row(
        "Serve 2,000 requests a second",
        serve("llama-3.1-8b", "--device h100-sxm --request-rate 2000", 1024, 128, 500, 30),
        5,
    ),
    "serve-long": Row(
        "Serve prompts of 200,000 tokens",
        serve("llama-3.1-70b", "--device h200-sxm --devices 16", 200_000, 500, 60_000, 100),
        5,
        peer=peer("meta-llama/Meta-Llama-3.1-70B", "h200_sxm", 16, 200_000, 500, 60_000, 100),
    ),
    "serve-azure": Row(
        "Serve Azure's conversation trace",
        "serve plan llama-3.1-70b --device h100-sxm --trace {azure} --ttft-ms 1000 --tpot-ms 50",
        5,
    ),
    "simulate": Row("Simulate 200,000 requests", simulate(200_000), 3),
    "simulate-millions": Row("Simulate two million requests", simulate(2_000_000), 3, most_memory=0.5),
}


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "src"], check=True, stdout=subprocess.PIPE
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def race(arguments: list[str], release: Path) -> tuple[Usage, Usage]:
    """What the release and this tree use."""
    before: list[Usage] = []
    now: list[Usage] = []
    while len(before) < MOST_REPEATS and sum(each.cpu_s for each in before) < ENOUGH_S:
        before.append(usage_of([*SHARDWISE, *arguments], os.environ | {"PYTHONPATH": str(release)}))
        now.append(usage_of([*SHARDWISE, *arguments]))
    return median_of(before), median_of(now)


def is_met(row: Row, before: Usage, now: Usage) -> bool:
    is_small = row.most_memory is None or now.mib <= row.most_memory * before.mib
    return is_small and before.cpu_s >= row.least_gain * now.cpu_s


def peer_cell(program: str | None, row: Row) -> str:
    if not (program and row.peer):
        return ""
    try:
        return f"{usage_of([program, *shlex.split(row.peer)]).cpu_s:.0f}"
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return "no answer"


def cells(row: Row, before: Usage, now: Usage, peer_s: str) -> list[str]:
    target = f"{row.least_gain:g}" + (f", in {row.most_memory:g} of the MiB" if row.most_memory else "")
    return [
        *(row.title, f"{now.cpu_s:.2f}", f"{now.mib:.0f}", peer_s),
        *(f"{now.wall_s:.2f}", f"{before.cpu_s:.2f}", f"{before.mib:.0f}", f"{before.cpu_s / now.cpu_s:.2f}"),
        f"{'meets' if is_met(row, before, now) else 'MISSES'} {target}",
    ]


def print_cells(texts: list[str]) -> None:
    print(f"| {' | '.join(texts)} |", flush=True)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; all if none is named")
    parser.add_argument("--azure", type=Path, default=AZURE, help="Azure's conversation trace of 2023")
    parser.add_argument("--aiconfigurator", metavar="PROGRAM", help="time it too, where it has the question")
    given = parser.parse_args()
    if unknown := [name for name in given.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}; choose from {', '.join(ROWS)}")

    subprocess.run([*SHARDWISE, "--version"], check=True)
    header = ["Question", "CPU s", "MiB", "AIConfigurator's CPU s", "Wall s"]
    header += [f"{RELEASE}'s CPU s", "Its MiB", "Times as fast", "Target"]
    print_cells(header)
    print_cells(["---"] * len(header))
    verdicts = []
    with TemporaryDirectory() as folder:
        release, vlm = unpack_release(Path(folder)), Path(folder, "config.json")
        vlm.write_text(json.dumps(QWEN_VL_72B))
        for tree in (release, Path(shardwise.__file__).parent):
            compileall.compile_dir(tree, quiet=1)  # as pip does when it installs a wheel
        for row in map(ROWS.get, given.rows or ROWS):
            if "{azure}" in row.command and not given.azure.is_file():
                print_cells([row.title, *[""] * (len(header) - 2), "NOT RUN: give --azure"])
                verdicts.append(False)
                continue
            arguments = [word.format(vlm=vlm, azure=given.azure) for word in shlex.split(row.command)]
            before, now = race(arguments, release)
            print_cells(cells(row, before, now, peer_cell(given.aiconfigurator, row)))
            verdicts.append(is_met(row, before, now))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
