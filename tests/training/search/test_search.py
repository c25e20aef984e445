"""The search against brute force, which knows nothing of its bounds or its balancing."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import combinations, islice, pairwise, product
from multiprocessing import get_context

import pytest

from shardwise import builds
from shardwise.hardware.catalogue import load_device
from shardwise.training.config import rules
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.cost.allocator import allocator_for
from shardwise.training.cost.memory import GIB
from shardwise.training.cost.step import StepTiming
from shardwise.training.prices import shared_prices
from shardwise.training.results.estimate import price
from shardwise.training.search import bounds, split_bounds
from shardwise.training.search.best_first import Search, shape
from shardwise.training.search.ladder import Ladder
from shardwise.training.search.schedule_bounds import ScheduleBounds
from shardwise.training.search.space import Space
from shardwise.training.search.stage_bounds import Stages
from tests.support import DENSE, SPARSE, constants_of, small_job

NO_FEATURES = {
    "chunk_loss": False,
    "activation_offload": False,
    "chunk_mbs": 2**24,
}  # test_features.py has those
NO_SWITCHES = {
    "dispatcher": "alltoall",
    "cuda_graphs": "none",
    "ep_overlap": False,
    "recompute_modules": (),
    "optimizer_offload": False,
    "reuse_fp32_param": False,
    "activation_offload": False,
}  # test_switches.py has those


def all_splits(layers, chunks):
    """Every way to deal the layers, with only the end chunks allowed none."""
    for cuts in combinations(range(layers + 1), chunks - 1):
        yield tuple(end - start for start, end in pairwise((0, *cuts, layers)))


def brute_force(job):
    """Every legal layout that fits, with its time: all settings crossed, and every split of the layers."""
    constants, framework, moe = constants_of(job), job.framework, job.model.moe
    layers, sizes, both = len(job.model.layers), (1, 2, 4), (False, True)
    options = {
        "tp": sizes,
        "pp": sizes,
        "cp": sizes,
        "cp_mode": ("ring", "a2a"),
        "vpp": (1, 2, 3),
        "schedule": framework.schedules or ("none",),
        "ep": sizes if moe else (1,),
        "etp": sizes if moe else (1,),
        "micro_batch": (1, 2, 4, 8),
        "zero": framework.zero_stages,
        "shard_size": (None, 2),
        "sequence_parallel": both,
        "tp_overlap": both,
    }
    seen = set()
    for values in product(*options.values()):
        settings = {name: value for name, value in zip(options, values, strict=True) if value is not None}
        if job.cluster.devices % (settings["tp"] * settings["pp"] * settings["cp"]):
            continue
        layout = resolve_layout(job, settings | NO_SWITCHES)
        if layout in seen or rules.refusal(job, layout) or any(rules.schedule_violations(job, layout)):
            continue
        seen.add(layout)
        chunks = layout.pp * layout.vpp
        recomputes = [(kind, None) for kind in framework.recompute] + [
            ("full", count) for count in range(1, layers)
        ]
        splits = all_splits(layers, chunks) if framework.uneven_stages else [layout.stage_layers]
        for split, (kind, count) in product(splits, recomputes):
            whole = layout.but(stage_layers=split, recompute=kind, recompute_layers=count)
            if any(rules.recompute_violations(job, whole)) or (count or 0) >= layout.vpp * max(split):
                continue
            if any(rules.stage_violations(job, whole)):
                continue
            step, memory = price(job, whole, constants)
            if (
                max(map(allocator_for(job, whole, constants).needed_bytes, memory))
                <= job.cluster.device.hbm_gib * GIB
            ):
                yield step.time_s(), whole


def cramped(hbm_gib, config, **settings):
    """Two nodes of two devices, with so little memory that it shapes the answer."""
    device = replace(load_device("h100-sxm"), hbm_gib=hbm_gib, usable_gib=None)
    defaults = {"devices": 4, "devices_per_node": 2, "inter_node_gbit_s": 25, "global_batch": 8}
    return small_job(config | {"num_hidden_layers": 4}, device, **defaults | settings)


@pytest.mark.parametrize(
    "job",
    [
        cramped(80, DENSE),
        cramped(7.4, DENSE),
        cramped(9, DENSE, seq_len=16384, inter_node_gbit_s=400),
        cramped(9, SPARSE),
        cramped(12, SPARSE, framework="mindspeed"),
        cramped(8, DENSE | {"tie_word_embeddings": True}, framework="mindspeed", seq_len=16384),
        cramped(9, SPARSE | {"mlp_only_layers": [0, 1]}, framework="mindspeed", global_batch=4),
        cramped(10, DENSE, framework="torchtitan"),
        cramped(10, DENSE, framework="fsdp"),
        cramped(10, DENSE, framework="deepspeed"),
    ],
    ids=lambda job: f"{job.framework.name}-{job.model.family}-{job.cluster.device.hbm_gib}",
)
def test_the_search_finds_brute_forces_best_layout(job):
    with shared_prices():  # the search, outside it, prices everything anew
        timed = list(brute_force(job))
    best_s = min(time_s for time_s, _ in timed)
    found_s, found = Search(Space(job, NO_FEATURES | NO_SWITCHES), constants_of(job)).best(1)[0]
    assert found_s == pytest.approx(best_s, rel=1e-9)
    winners = [layout for time_s, layout in timed if time_s <= best_s * (1 + 1e-9)]
    assert replace(found, dp_overlap=winners[0].dp_overlap) in winners


def ranking(framework, config):
    """The first shapes with their times, and how many layouts were judged for them."""
    device = replace(load_device("h100-sxm"), hbm_gib=12, usable_gib=None)
    job = small_job(config, device, framework=framework, devices_per_node=4, global_batch=8)
    pins = {} if job.framework.takes_features and not job.model.moe else NO_SWITCHES | NO_FEATURES
    search = Search(Space(job, pins), constants_of(job))
    return [(time_s, shape(layout)) for time_s, layout in islice(search.fastest(), 8)], search.considered


def drop_bounds():
    for name in (
        "shared_time_s",
        "unhidden_s",
        "redone_token_s",
        "busiest_stage_s",
        "filled_s",
        "state_traffic_s",
        "update_s",
        "sends_s",
        "ramp_s",
        "least_state_bytes",
        "least_unsharded_bytes",
        "dominated",
    ):
        setattr(bounds, name, lambda *_, **__: 0)
    bounds.work_of = lambda costs, *_, **__: bounds.Work([0] * len(costs.kinds), 0, 0)
    bounds.upkeep = lambda *_: bounds.Upkeep(0, 0, 0, 0)
    ScheduleBounds.first_s = ScheduleBounds.least_s = lambda *_: 0
    Ladder.climb = Ladder.own_s = lambda *_: 0
    split_bounds.pipeline_s = lambda *_: 0
    Stages.least_redone = lambda _: 1
    Stages.busiest_s = lambda *_: 0
    Stages.pooled = lambda *_: (0, 0)
    StepTiming.least_time_s = lambda _: 0


@pytest.fixture(scope="module")
def without_bounds():
    """A process that runs as pure Python, since compiled code would go on calling the real bounds."""
    with ProcessPoolExecutor(1, get_context("spawn"), drop_bounds) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(builds.SWITCH, "0")
            assert process.submit(builds.in_use).result() != "compiled"
        yield process


@pytest.mark.parametrize("framework", ["megatron", "mindspeed", "torchtitan", "nanotron"])
@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_bounds_change_no_ranking(without_bounds, framework, config):
    pruned, few = ranking(framework, config)
    unpruned, many = without_bounds.submit(ranking, framework, config).result()
    assert pruned == unpruned == sorted(pruned)
    assert pruned
    assert few < many
