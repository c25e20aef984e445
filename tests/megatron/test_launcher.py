"""Unchanged scripts get the flag, from Megatron's real parser, validation and config."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.megatron.harness import ROOT, environment, forked, with_megatron

ON = "--variable-seq-lengths"
TINY = """--num-layers 8 --hidden-size 8 --num-attention-heads 2 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 16 --pipeline-model-parallel-size 2 --transformer-impl local
    --attention-dropout 0 --hidden-dropout 0 --use-cpu-initialization --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-persist-layer-norm"""
NO_OVERLAP = "--num-layers-per-virtual-pipeline-stage 2 --no-overlap-p2p-communication"
MOE = "--num-experts 2 --disable-bias-linear"
SAMPLE = ROOT.parent / "shared/inputs/megatron-flags/tiny-variable-seq.flags"

REPORT = """
from megatron.core.pipeline_parallel import p2p_communication as p2p
patched = "shardwise" in getattr(p2p, "P2PCommunicator", p2p)._communicate_shapes.__module__
print("RESULT", config.variable_seq_lengths, patched, extra)
"""
TRAINING = """
from megatron.training.arguments import core_transformer_config_from_args, parse_args, validate_args
def provide(parser):
    {}
    return parser
args = validate_args(parse_args(extra_args_provider=provide))
config = core_transformer_config_from_args(args)
extra = f"{{args.variable_seq_lengths}} {{config.overlap_p2p_comm}} {{hasattr(config, 'lr')}}"
"""
CORE = """
import argparse
from megatron.core.transformer import TransformerConfig
parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=2)
config = TransformerConfig(num_layers=parser.parse_args().layers, hidden_size=8, num_attention_heads=2, {})
extra = config.num_layers
"""
PLAIN, BARE = TRAINING.format("pass"), CORE.format("")
IMPORTING = "import shardwise.megatron.adaptor as adaptor\n"
NEITHER = """
from megatron.core.pipeline_parallel import p2p_communication as p2p
del getattr(p2p, "P2PCommunicator", p2p)._communicate_shapes
"""
PLUGIN = """
    from shardwise.patching import Feature

    class Derived(Feature):
        def __init__(self):
            super().__init__("derived")

        def register_args(self, parser):
            parser.add_argument("--derived", action="store_true")
            self.add_parser_argument_choices_value(parser, "--lr-decay-style", "mine")

        def validate_args(self, args):
            self.dependency_check(args, "log_throughput")

        def register_patches(self, patch_manager, args):
            seen = getattr(args, "data_parallel_size", None), getattr(args, "seed", None)
            patch_manager.register_patch("megatron.core.SEEN", seen, create_dummy=True)
"""
SEEN = "import megatron.core\nextra = megatron.core.SEEN, config.derived, args.lr_decay_style\n"

# The name, then the script, its flags and words from its output. A script without the import is launched.
CORE_CASES = {
    "core": (BARE, f"--layers 4 {ON}", "RESULT True True 4"),
    "core, off": (BARE, "", "RESULT False False 2"),
    "core, by import": (IMPORTING + BARE, ON, "RESULT True True 2"),
    "core, set in the config": (CORE.format("variable_seq_lengths=True"), "", "RESULT True True 2"),
    "core, repatched on": (
        f"{IMPORTING}adaptor.repatch(dict(variable_seq_lengths=True)){BARE}",
        "",
        "True True",
    ),
    "core, repatched off": (
        f"{IMPORTING}adaptor.repatch(dict(variable_seq_lengths=False)){BARE}",
        ON,
        "False False",
    ),
    "core, experts": (
        CORE.format("num_moe_experts=2, add_bias_linear=False"),
        ON,
        "error: --variable-seq-lengths does not work with",
    ),
    "level": (
        BARE,
        f"{ON} --optimization-level 1",
        "error: --variable-seq-lengths needs --optimization-level 2",
    ),
    "neither target": (NEITHER + IMPORTING, ON, "has neither _communicate_shapes nor"),
}
TRAINING_CASES = {
    "dense": (PLAIN, f"{TINY} {ON}", "RESULT True True True False False"),
    "announced": (IMPORTING + PLAIN, f"{ON} {TINY}", "Shardwise features on: variable_seq_lengths\n"),
    "off": (PLAIN, TINY, "RESULT False False False"),
    "off keeps Megatron's checks": (PLAIN, f"{TINY} {NO_OVERLAP}", "should be greater than 2"),
    "other checks stay": (PLAIN, f"{TINY} {ON} --num-layers 7", "should be divisible"),
    "experts, allgather": (PLAIN, f"{TINY} {ON} {MOE}", "use --moe-token-dispatcher-type alltoall"),
    "experts, alltoall": (
        PLAIN,
        f"{TINY} {ON} {MOE} --moe-token-dispatcher-type alltoall",
        "RESULT True True",
    ),
    "the script's default": (
        TRAINING.format("parser.set_defaults(variable_seq_lengths=True)"),
        TINY,
        "RESULT True True",
    ),
    "the script's flag": (
        TRAINING.format(f"parser.add_argument('{ON}', action='store_true')"),
        f"{TINY} {ON}",
        "RESULT True True",
    ),
    "usage": (PLAIN, "--no-such-flag", f"[{ON}]"),
    "a plug-in sees defaults and derived values": (
        PLAIN + SEEN,
        f"{TINY} --derived --log-throughput --lr-decay-style mine",
        "((2, 1234), True, 'mine')",
    ),
    "a plug-in's check": (PLAIN, f"{TINY} --derived", "error: --derived needs --log-throughput"),
}


def _run_script(source, flags):
    with tempfile.TemporaryDirectory() as folder:
        (info := Path(folder, "extra-1.0.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[shardwise.megatron.features]\nderived = extra:Derived\n")
        Path(folder, "extra.py").write_text(textwrap.dedent(PLUGIN))
        (script := Path(folder, "train.py")).write_text(source + REPORT)
        os.environ["WORLD_SIZE"], printed = "4", io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            sys.argv = [str(script), *flags.split()]
            with contextlib.suppress(SystemExit):
                if IMPORTING in source:
                    runpy.run_path(str(script), run_name="__main__")
                else:
                    sys.argv.insert(0, "launcher")
                    runpy.run_module("shardwise.megatron", run_name="__main__")
        return printed.getvalue()


def _run_core_cases():
    return {name: forked(_run_script, *case[:2])[0] for name, case in CORE_CASES.items()}


def _run_all_cases():
    outputs = {name: forked(_run_script, *case[:2])[0] for name, case in TRAINING_CASES.items()}
    if SAMPLE.exists():
        flags = SAMPLE.read_text().replace("--npu-deterministic", "")
        outputs["sample"] = forked(_run_script, PLAIN, flags)[0]
    return outputs | _run_core_cases()


@pytest.fixture(scope="module")
def outputs():
    return with_megatron("method", _run_all_cases)


@pytest.fixture(scope="module")
def old_outputs():
    return with_megatron("function", _run_core_cases)


@pytest.mark.parametrize("case", CORE_CASES | TRAINING_CASES)
def test_a_script(outputs, case):
    assert (CORE_CASES | TRAINING_CASES)[case][2] in outputs[case], outputs[case][-2000:]


@pytest.mark.parametrize("case", CORE_CASES)
def test_a_script_on_a_release_with_only_the_core(old_outputs, case):
    assert CORE_CASES[case][2] in old_outputs[case], old_outputs[case][-2000:]


@pytest.mark.skipif(not SAMPLE.exists(), reason="the sample flags are not at hand")
def test_a_mindspeed_scripts_flags(outputs):
    assert "RESULT True True True" in outputs["sample"], outputs["sample"][-2000:]


def test_torchrun_interleaves_two_stages_without_overlap(tmp_path):
    env = environment("method")
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'LOCAL_RANK' in os.environ:\n"
        "    from tests.megatron.harness import pretend_cuda\n    pretend_cuda()\n"
    )
    env["PYTHONPATH"] += os.pathsep + str(tmp_path)
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    launch = ["-m", "shardwise.megatron", str(Path(__file__).with_name("pretrain.py"))]
    command = [sys.executable, "-m", *torchrun, *launch, *f"{TINY} {NO_OVERLAP} {ON}".split()]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("RESULT True True True") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "the script comes first"), (["absent.py"], "no such file"), ([__file__], "install megatron-core")],
)
def test_the_launcher_says_what_is_missing(tmp_path, words, message):
    command = [sys.executable, "-E", "-m", "shardwise.megatron", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
