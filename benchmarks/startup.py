"""How soon `--help` answers: `python -m benchmarks.startup`."""

import sys

from benchmarks.harness import Case, run

COMMANDS = (
    "",
    *(f"train {name}" for name in ("estimate", "plan", "profile", "run", "compare")),
    *(f"serve {name}" for name in ("simulate", "plan", "compare")),
    "calibrate",
    "list devices",
    "schema",
)
CASES = tuple(Case(f"{command} --help".strip(), f"{command} --help", 0.4) for command in COMMANDS)

if __name__ == "__main__":
    sys.exit(not run(CASES))
