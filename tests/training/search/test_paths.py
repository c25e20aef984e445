"""The bounds on the way to a layout, against its time, in jobs that are too large for brute force."""

import math
import random
from dataclasses import replace

import pytest

from shardwise.formats.stored.calibration import load_calibration
from shardwise.hardware.catalogue import load_device
from shardwise.models.catalogue import load_model
from shardwise.training.config import rules
from shardwise.training.results.finder import Finder
from shardwise.training.search.space import Space
from tests.support import DENSE, small_job

UNEVEN = {"lengths": "100:20,500:8,2000:2,4096:1", "variable_seq_lengths": True}
# The model, the device, the job's settings, and what is pinned.
CASES = {
    "a heavy head": (
        "deepseek-v3",
        "h200-sxm",
        {"devices": 1024, "global_batch": 4096},
        {"ep": 32, "etp": 1},
    ),
    "exposed dp traffic": ("llama-3.1-8b", "h100-sxm", {"devices": 64, "inter_node_gbit_s": 100}, {"cp": 1}),
    "swapped attention": (
        "qwen3-32b",
        "gb200",
        {"devices": 32, "framework": "mindspeed"},
        {"recompute": "full"},
    ),
    "uneven lengths": (
        "llama-3.1-8b",
        "h100-sxm",
        {"devices": 32, **UNEVEN},
        {"activation_offload": True, "recompute": "selective"},
    ),
    "few layers a stage": (
        "llama-3.1-70b",
        "h100-sxm",
        {"devices": 256, **UNEVEN},
        {"pp": 64, "activation_offload": False},
    ),
}


def finder_for(name, device, settings, pins):
    job = small_job(DENSE, load_device(device), **{"global_batch": 256, "seq_len": 4096} | settings)
    return Finder(Space(replace(job, model=load_model(name)), pins), load_calibration(None))


def walk(search, draw):
    """A random path's highest bound and its layout's time; None if it ends early, or fitting moves layers."""
    nodes, highest_s, split = list(search.roots()), 0, None
    while nodes := [each for each in nodes if each[0] < math.inf]:
        bound_s, layout, step = draw.choice(nodes)
        split = split or layout.stage_layers
        if step is None:
            return (highest_s, bound_s) if layout.stage_layers == split else None
        nodes, highest_s = list(step(layout)), max(highest_s, bound_s)
    return None


@pytest.mark.parametrize("case", CASES)
def test_no_bound_on_the_way_to_a_layout_is_above_its_time(case):
    finder, draw = finder_for(*CASES[case]), random.Random(0)
    finder.search.restart(finder.limit(0.9))
    ratios = [found[0] / found[1] for _ in range(1500) if (found := walk(finder.search, draw))]
    assert len(ratios) > 20
    assert 0.95 < max(ratios) <= 1 + 1e-9


def test_a_limit_on_time_loses_no_layout_with_uneven_lengths():
    """The search's own times may be above the limit, where the full prices are below it."""
    finder = finder_for("llama-3.1-8b", "h100-sxm", {"devices": 16, **UNEVEN}, {"cp": 1, "tp": 2})
    search, limit = finder.search, finder.limit(0.9)
    search.restart(limit)
    guesses = list(search.fastest())[:8]
    search.restart(limit, below_s=guesses[-1][0] / 1.1)
    assert list(search.fastest())[:8] == guesses


def test_mindspeed_overlaps_no_split_that_it_cannot_start():
    pins = {"tp": 1, "cp": 2, "pp": 16, "ep": 8, "micro_batch": 1, "ep_overlap": True}
    settings = {"devices": 128, "global_batch": 128, "framework": "mindspeed"}
    finder = finder_for("qwen3-235b-a22b", "h200-sxm", settings, pins)
    ((_, layout),) = finder.search.best(1)
    assert layout.ep_overlap
    assert not list(rules.launch_violations(finder.space.job, layout))
