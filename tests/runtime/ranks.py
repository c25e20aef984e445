"""Running a function on several gloo ranks."""

import importlib
import os
import pickle
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_on_ranks(function, folder, ranks=2, timeout_s=180):
    """What the module-level `function()` returned on each rank. A rank that fails or hangs ends them all."""
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, str(folder)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            env = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file))
        deadline = time.monotonic() + timeout_s
        while None in (codes := [process.poll() for process in processes]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    tails = "\n".join(log.read_text()[-3000:] for log in logs)
    assert codes == [0] * ranks, f"exit statuses {codes}, where None is a rank still running:\n{tails}"
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]


def _be_a_rank(module, name, folder):
    import torch.distributed as dist

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    function = getattr(importlib.import_module(module), name)
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60))
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
