"""The search under a least chance to fit, against brute force, on sites that need more memory and less."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest

from shardwise.costs.calibration import Calibration
from shardwise.costs.site import MEMORY_FACTORS, Site, Uncertainty
from shardwise.hardware.catalogue import load_device
from shardwise.training.config import rules
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.cost.allocator import allocator_for
from shardwise.training.cost.memory import GIB, StageMemory
from shardwise.training.results.estimate import estimate, price
from shardwise.training.results.finder import Finder
from shardwise.training.search.memory_limit import memory_limit
from shardwise.training.search.space import Space
from shardwise.training.vision.feed import tower_stage_of
from shardwise.training.vision.placement import placed
from tests.support import DENSE, small_job
from tests.training.search.test_search import NO_SWITCHES, all_splits
from tests.training.vision.test_vision import IMAGES, VLM

SITES = {
    "unknown": {},
    "larger": {"memory": 1.15, "activations": 1.2, "offset": 1.1, "cache": 2, "runtime": 1.5, "waste": 1.04},
    "smaller": {
        "memory": 0.85,
        "activations": 0.7,
        "offset": 0.9,
        "cache": 0.5,
        "runtime": 0.5,
        "waste": 0.98,
    },
}
PINS = {"cp": 1, "tp_overlap": False, "sequence_parallel": True, "zero": 1, "vpp": 1} | NO_SWITCHES
CLUSTER = {"devices": 4, "devices_per_node": 2, "inter_node_gbit_s": 25, "global_batch": 8, "seq_len": 8192}
RECOMPUTES = [("none", None), ("selective", None), ("full", None), *(("full", count) for count in (1, 2, 3))]


def pipelines(job):
    for tp, pp, size in product((1, 2, 4), (1, 2, 3, 4), (1, 2, 4)):
        grid = resolve_layout(job, PINS | {"tp": tp, "pp": pp, "micro_batch": size})
        for split, (kind, count) in product(all_splits(4, pp), RECOMPUTES):
            layout = grid.but(stage_layers=split, recompute=kind, recompute_layers=count)
            if (count or 0) < max(split) and not rules.refusal(job, layout):
                yield job, layout


def features(job):
    options = {
        "micro_batch": (1, 2),
        "recompute_layers": range(5),
        "total_chunk_size": (None, 4096, 1024),
        "activation_offload": (False, True),
        "chunk_mbs": (None, 1),
    }
    for values in product(*options.values()):
        given = {name: value for name, value in zip(options, values, strict=True) if value is not None}
        yield job, resolve_layout(job, given | {"fused_loss": True})


def towers(job):
    for own, recompute in product(range(4), ("none", "full")):
        options = pipelines(
            placed(job, {"vision_devices": own, "vision_tp": 1, "vision_recompute": recompute})
        )
        yield from (each for each in options if each[1].tp == 1 and each[1].micro_batch == 1)


CASES = {
    "pipelines": (DENSE, {}, PINS, pipelines),
    "lengths": (DENSE, {"lengths": "2k:3,8k:1", "variable_seq_lengths": True}, PINS | {"pp": 1}, pipelines),
    "features": (DENSE, {"framework": "fsdp"}, {"zero": 3, "shard_size": 4, "fused_loss": True}, features),
    "towers": (VLM, IMAGES, PINS | {"tp": 1, "micro_batch": 1, "vision_tp": 1}, towers),
}


def on_device(job, gib):
    device = replace(job.cluster.device, hbm_gib=gib, usable_gib=gib)
    return replace(job, cluster=replace(job.cluster, device=device))


@pytest.mark.parametrize("case", CASES)
def test_the_search_finds_the_fastest_layout_with_the_chance(case):
    """A site's memory factors change neither times nor counted tensors, so each layout is priced once."""
    config, settings, pins, layouts = CASES[case]
    job = small_job(config | {"num_hidden_layers": 4}, **CLUSTER, **settings)
    priced = [
        (step.time_s(), own, layout, tower_stage_of(step), stages)
        for own, layout in layouts(job)
        if layout.pp == pins.get("pp", layout.pp)
        for step, stages in [price(own, layout, Calibration().at(job.case("bf16")))]
    ]
    priced.sort(key=lambda each: each[0])
    roomy_gib, winners = estimate(*priced[0][1:3], Calibration()).needed_gib, set()
    for factors, share in product(SITES.values(), (0.7, 0.85, 1)):
        calibration = Calibration(site=Site({"train": factors}))
        small = on_device(job, share * roomy_gib)
        finder = Finder(Space(small, pins), calibration)
        chances = [chance_of(finder, *each[1:]) for each in priced]
        for least in (0.2, 0.9, 0.99):
            wanted = [each[0] for each, chance in zip(priced, chances, strict=True) if chance >= least][:1]
            found = finder.fastest(finder.limit(least), 1)
            assert [each.step_time_s for each in found] == pytest.approx(wanted, rel=1e-9)
            assert all(each.fit_chance >= least for each in found)
            winners.update(wanted)
    assert len(winners) > 2


def chance_of(finder, job, layout, feed, stages):
    cluster = finder.space.job.cluster
    layouts = [layout] * layout.pp + ([feed.step.layout] if feed else [])
    uncertainty = finder.calibration.memory_uncertainty(finder.space.job.case("bf16"))
    return min(
        allocator_for(replace(job, cluster=cluster), own, finder.constants).fit_chance(stage, uncertainty)
        for own, stage in zip(layouts, stages, strict=True)
    )


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("chance", [0.05, 0.4, 0.5, 0.9, 0.999])
def test_a_stage_is_admitted_just_when_it_has_the_chance(site, chance):
    """With correlated factors, as after calibrating. So the bound on the margin never cuts in."""
    draw = random.Random(0)
    job = small_job(device=load_device("h100-sxm"))
    constants = Calibration(site=Site({"train": SITES[site]})).at(job.case("bf16"))
    allocator, verdicts = allocator_for(job, resolve_layout(job, {}), constants), set()
    for _ in range(40):
        roots = {name: [draw.gauss(0, 0.05) for _ in range(6)] for name in MEMORY_FACTORS}
        pairs = product(MEMORY_FACTORS, repeat=2)
        uncertainty = Uncertainty(
            tuple((a, b, math.fsum(x * y for x, y in zip(roots[a], roots[b], strict=True))) for a, b in pairs)
        )
        limit = memory_limit(job.cluster.device.capacity_gib, constants, uncertainty, chance)
        for _ in range(20):
            sizes = [draw.random() ** 2 * 40 * GIB for _ in range(6)]
            stage = StageMemory("backward", *sizes)
            verdicts.add(admitted := limit.admits(allocator, stage))
            assert admitted == (allocator.fit_chance(stage, uncertainty) >= chance)
    assert verdicts == {False, True}
