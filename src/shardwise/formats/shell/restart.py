"""A script's launcher, environment and folder, for another number of processes on this machine."""

import os
import re
from pathlib import Path

from shardwise.errors import InputError
from shardwise.formats.shell.start import Start, Word, shown

MEND = "give --launch-command, such as 'srun -N {nodes} torchrun --nproc-per-node {nproc} ... train.py'"

_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_TORCHRUN = re.compile(r"(.*/)?torchrun|torch\.distributed\.(launch|run)")
_ELSEWHERE = re.compile(
    r"(.*/)?(docker|podman|singularity|apptainer|enroot|ssh|pdsh|conda|uv)|--container-.*"
)
# These describe the script's own cluster, or name files that its run writes.
_NOT_PASSED_ON = re.compile(
    r"MASTER_(ADDR|PORT)|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|(SLURM|PET|WANDB)_\w+"
    r"|[NR]CCL_\w*(DEBUG|DUMP)\w*_FILE|TORCH_\w+_TEMP_FILE"
)


def launcher_words(start: Start, processes: int) -> list[str]:
    """The command up to the program's flags. Schedulers, and options for other nodes, are left out."""
    here = folder(start)
    wrappers, launcher = (
        [start.filled(word, os.environ, here) or shown(word) for word in words]
        for words in (start.wrappers, start.launcher)
    )
    if elsewhere := next(filter(_ELSEWHERE.fullmatch, wrappers), None):
        raise _needs_command(start, f"starts its program through {elsewhere}")
    python = next((at for at in reversed(range(len(wrappers))) if _PYTHON.fullmatch(wrappers[at])), None)
    if launcher and not _TORCHRUN.fullmatch(launcher[0]):
        raise _needs_command(start, f"starts its program with {launcher[0]}, not torchrun")
    if launcher and launcher[0].endswith("torchrun"):
        first, options = launcher[:1], launcher[1:]
    elif python is None:
        raise _needs_command(start, "does not say which Python runs its program")
    else:
        first = [wrappers[python], "-m", launcher[0] if launcher else "torch.distributed.run"]
        options = launcher[1:] if launcher else wrappers[python + 1 :]
    kept = [word for word in options if word in ("--use-env", "--use_env", "--no-python", "-m", "--module")]
    if options[-2:-1] in (["-m"], ["--module"]) and not options[-1].startswith("-"):
        kept.append(options[-1])  # a module that runs the program in turn
    sized = ["--standalone", "--nnodes=1", f"--nproc_per_node={processes}"]
    return [*first, *sized, *kept, _known(start, start.program, here)]


def folder(start: Start) -> Path:
    """Where the program starts: after the script's `cd`s; without any, here or else beside the script."""
    here = Path.cwd()
    for word in start.folders:
        here /= _known(start, word, here)
    program = start.filled(start.program, os.environ, here) or ""
    beside = not start.folders and not (here / program).exists() and (start.script.parent / program).exists()
    return start.script.parent if beside else here


def environment(start: Start, here: Path) -> dict[str, str]:
    """What the script exports, where that is known. The devices that are visible now stay so."""
    return {
        name: value
        for name, word in start.environment.items()
        if not _NOT_PASSED_ON.fullmatch(name)
        and not (name.endswith("_VISIBLE_DEVICES") and name in os.environ)
        and (value := start.filled(word, os.environ, here)) is not None
    }


def _known(start: Start, word: Word, here: Path) -> str:
    text = start.filled(word, os.environ, here)
    if not text or text == "-":
        raise _needs_command(start, f"finds its program by {shown(word)}, which only running it would give")
    return os.path.expanduser(text)  # noqa: PTH111


def _needs_command(start: Start, reason: str) -> InputError:
    return InputError(f"{start.script} {reason}; {MEND}.")
