"""The deployment search's speed targets: `python -m benchmarks.serving_plan`."""

import sys

from benchmarks.harness import Case, run

LOAD = "--input-tokens 3500 --output-tokens 1500 --ttft-ms 2000 --tpot-ms 50"
CASES = (
    Case("Qwen3-32B on 8 H100s", f"serve plan qwen3-32b --device h100-sxm --devices 8 {LOAD}", 5),
    Case(
        "DeepSeek-R1 in fp8 on 64 H200s",
        f"serve plan deepseek-r1 --device h200-sxm --devices 64 --weight-dtype fp8 {LOAD}",
        30,
    ),
)

if __name__ == "__main__":
    sys.exit(not run(CASES))
