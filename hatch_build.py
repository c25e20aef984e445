"""Compiles the simulator and the training search with mypyc as the package is built.

`src/shardwise/builds.py` loads the result.
`python hatch_build.py` compiles the checkout in place, as an editable install does.
"""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Under src/shardwise. Each is ordinary Python, and runs as such where it is not compiled.
SERVING = (
    "serving/cost/forward.py",
    "serving/cost/mixer_times.py",
    "serving/cost/step_cost.py",
    "serving/engine/[!_]*.py",
    "serving/planning/misses.py",
    "serving/planning/steady.py",
    "serving/simulation/cluster.py",
    "serving/simulation/engine_group.py",
    "serving/simulation/engine_setup.py",
    "serving/simulation/events.py",
    "serving/simulation/lone_engine.py",
    "serving/simulation/prefixes.py",
    "serving/simulation/request_records.py",
    "serving/simulation/router.py",
    "serving/simulation/time_use.py",
    "serving/simulation/turns.py",
    "serving/workloads/arrivals.py",
)
TRAINING = (
    "training/config/chunks.py",
    "training/config/memo.py",
    "training/config/traced.py",
    "training/cost/allocator.py",
    "training/cost/block_cost.py",
    "training/cost/blocks.py",
    "training/cost/branches.py",
    "training/cost/cost.py",
    "training/cost/cost_model.py",
    "training/cost/dp_traffic.py",
    "training/cost/embedding_and_head.py",
    "training/cost/host.py",
    "training/cost/layer_model.py",
    "training/cost/layers.py",
    "training/cost/memory.py",
    "training/cost/operator_times.py",
    "training/cost/peak_points.py",
    "training/cost/routing.py",
    "training/cost/state.py",
    "training/cost/state_traffic.py",
    "training/cost/step.py",
    "training/cost/traffic.py",
    "training/pipeline/[!_]*.py",
    "training/search/attempts.py",
    "training/search/best_first.py",
    "training/search/bounds.py",
    "training/search/configs.py",
    "training/search/ladder.py",
    "training/search/memory_bounds.py",
    "training/search/memory_limit.py",
    "training/search/memory_options.py",
    "training/search/micro_batches.py",
    "training/search/partitioner.py",
    "training/search/queue.py",
    "training/search/saving_bounds.py",
    "training/search/schedule_bounds.py",
    "training/search/shardings.py",
    "training/search/split_bounds.py",
    "training/search/stage_bounds.py",
    "training/varlen/floor.py",
    "training/varlen/mean.py",
    "training/varlen/search.py",
    "training/vision/cost.py",
    "training/vision/search.py",
)
LIBRARIES = {"serving": SERVING, "training": TRAINING}  # they are built at once, and loaded apart
TOOLS = ["mypy~=2.5.0", "setuptools>=77"]
# A fused multiply-add rounds once where Python rounds twice, and would change the results on ARM.
GCC_FLAGS = ["-ffp-contract=off", "-fno-fast-math", "-Wno-error"]

ROOT = Path(__file__).resolve().parent
PACKAGE = ROOT / "src" / "shardwise"
_spec = spec_from_file_location("builds", PACKAGE / "builds.py")  # the package itself is not yet installed
_spec.loader.exec_module(builds := module_from_spec(_spec))


class CompileHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return TOOLS if is_wanted() else []

    def initialize(self, version: str, build_data: dict) -> None:
        self._scratch = TemporaryDirectory()
        if not is_wanted():
            if version == "editable":
                shutil.rmtree(builds.NATIVE, ignore_errors=True)
            return
        if version == "editable" and builds.in_use() == "compiled":
            return
        folder = Path(self._scratch.name, "native")
        places = [] if version == "editable" else [folder, Path(self._scratch.name, "work")]
        if subprocess.run([sys.executable, __file__, *places]).returncode:
            if os.environ.get(builds.SWITCH) == "1":
                raise RuntimeError(f"Shardwise did not compile, and {builds.SWITCH} is 1.")
            self.app.display_warning("Shardwise did not compile, so it will run as pure Python.")
        elif places:
            build_data["force_include"][str(folder)] = f"shardwise/{builds.NATIVE.name}"
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()


def is_wanted() -> bool:
    """Without a compiler, mypy is not even fetched. Windows has none on its path, so there it is tried."""
    if asked := os.environ.get(builds.SWITCH):
        return asked != "0"
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
    return not compiler or bool(shutil.which(shlex.split(compiler)[0]))


def with_imports(files: list[Path]) -> list[Path]:
    """These and all of ours that they import, whose types and constants are compiled into them."""
    found = list(files)
    for file in found:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwise."):
                module = PACKAGE.joinpath(*node.module.split(".")[1:])
                named = [module / f"{each.name}.py" for each in node.names]
                for path in (module.with_suffix(".py"), module / "__init__.py", *named):
                    if path not in found and path.is_file():
                        found.append(path)
    return sorted(found)


def files_of(library: str) -> list[Path]:
    return sorted(path for pattern in LIBRARIES[library] for path in PACKAGE.glob(pattern))


def build(name: str, work: Path) -> tuple[str, dict[str, str]]:
    """The path of one library, and that of each of its modules."""
    from mypyc.build import mypycify
    from setuptools import Distribution

    # Other packages are left untyped, so that the C code is the same whatever is installed.
    options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    with chdir(PACKAGE.parent):
        library, *modules = mypycify(
            [*options, f"--cache-dir={work / 'mypy'}", *map(os.path.relpath, files_of(name))],
            opt_level="1",  # 2 and 3 take longer to compile, and run no faster
            debug_level="0",
            target_dir=str(work / "c"),
            group_name=f"shardwise.{builds.NATIVE.name}.{name}",
        )
    if sys.platform != "win32":
        library.extra_compile_args = [*library.extra_compile_args, *GCC_FLAGS]
    command = Distribution({"ext_modules": [library, *modules]}).get_command_obj("build_ext")
    command.build_lib, command.build_temp, command.parallel = str(work / "lib"), str(work / "temp"), True
    command.ensure_finalized()
    command.run()
    path_of = command.get_ext_fullpath
    return path_of(library.name), {each.name: path_of(each.name) for each in modules}


def compile_to(folder: Path, work: Path) -> None:
    """What is kept in `work` makes the next time quick, unless the C code has changed."""
    files = [path for name in LIBRARIES for path in files_of(name)]
    sources = [path.relative_to(PACKAGE).as_posix() for path in with_imports(files)]
    if folder == builds.NATIVE:
        sources.append("../../hatch_build.py")
    checksum = builds.checksum(sources)
    with ProcessPoolExecutor(len(LIBRARIES)) as pool:
        libraries = list(filter(files_of, LIBRARIES))
        built = list(pool.map(build, libraries, [work / name for name in libraries]))

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for library, modules in built:
        shutil.copy(library, folder)
        for module, path in modules.items():
            shutil.copy(path, folder / builds.file_of(module))
    names = [module for _, modules in built for module in modules]
    record = {"modules": names, "sources": sources, "checksum": checksum}
    (folder / builds.RECORD.name).write_text(json.dumps(record))


if __name__ == "__main__":
    compile_to(*map(Path, sys.argv[1:] or (builds.NATIVE, ROOT / "build" / "mypyc")))
