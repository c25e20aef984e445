"""Variable lengths, against a simulation that draws steps and batches them as the trainer does."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

from shardwise import train
from shardwise.formats.stored.calibration import shipped_calibration
from shardwise.hardware.catalogue import load_device
from shardwise.runtime.trainer.data import IGNORED, micro_batches
from shardwise.training.config import rules
from shardwise.training.config.layout import Layout
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.cost.allocator import allocator_for
from shardwise.training.cost.memory import GIB
from shardwise.training.pipeline.replay import uneven_finishes_s
from shardwise.training.pipeline.schedules import Work, stage_order
from shardwise.training.results.estimate import estimate, price
from shardwise.training.search.bounds import Hiding
from shardwise.training.search.saving_bounds import Config
from shardwise.training.search.space import Space
from shardwise.training.varlen import replay
from shardwise.training.varlen.cost import varlen_model_for
from shardwise.training.varlen.search import VarlenSearch
from tests.support import DENSE, SPARSE, constants_of, small_job, write_config

TAILED = "61:30,250:35,700:22,2001:10,4096:3"
JOB = {"device": "h100-sxm", "devices": 4, "global_batch": 16, "lengths": TAILED}


def estimated(config=DENSE, **settings):
    job = small_job(config, **{"framework": "torchtitan"} | settings)
    return estimate(job, resolve_layout(job, settings), shipped_calibration())


def pipeline_s(layout, timings):
    """Each stage takes its tasks in order, as soon as their inputs have come."""
    last, count = layout.pp * layout.vpp - 1, len(timings)
    queues = [stage_order(layout.schedule, layout.pp, layout.vpp, count, each) for each in range(layout.pp)]
    clocks_s, ends_s, done = [0.0] * layout.pp, {}, Counter()
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                work, chunk = queue[0]
                kind = Work.BACKWARD if work == Work.INPUT_GRAD else work
                turn, source = done[kind, chunk], chunk + (1 if kind == Work.BACKWARD else -1)
                if kind != Work.WEIGHT_GRAD and 0 <= source <= last:
                    if (kind, source, turn) not in ends_s:
                        break
                    clocks_s[stage] = max(clocks_s[stage], ends_s[kind, source, turn] + timings[turn].send_s)
                clocks_s[stage] += timings[turn].work_s[work][chunk]
                ends_s[kind, chunk, turn] = clocks_s[stage]
                done[kind, chunk] += 1
                queue.pop(0)
    return max(clocks_s)


def simulated(job, layout, steps):
    """The mean step time and the share of padding, from estimates at one length each."""
    random, (lengths, weights) = np.random.default_rng(5), np.transpose(job.lengths)

    @cache
    def fixed(length):
        step = price(replace(job, seq_len=length, lengths=()), layout, constants_of(job))[0]
        return step.timings, step.time_s() - max(step.finishes_s())

    times_s, real, computed = [], 0, 0
    for _ in range(steps):
        drawn = random.choice(lengths.astype(int), job.global_batch, p=weights / weights.sum())
        batch, replicas_s = [np.zeros(length, int) for length in drawn], []
        for rank in range(layout.dp):
            made = micro_batches(
                batch, layout.micro_batch, layout.dp, rank, layout.tp, job.variable_seq_lengths
            )
            timings, rests_s = zip(*(fixed(tokens.shape[1]) for tokens, _ in made), strict=True)
            replicas_s.append(pipeline_s(layout, timings) + np.mean(rests_s))
            real += sum((labels != IGNORED).sum() + len(labels) for _, labels in made)
            computed += sum(tokens.size for tokens, _ in made)
        times_s.append(max(replicas_s))
    return np.mean(times_s), 1 - real / computed


@pytest.mark.parametrize(
    ("variable", "settings"),
    [
        (False, {"micro_batch": 2}),
        (False, {"pp": 2, "tp": 2}),
        (True, {"devices": 1, "micro_batch": 4}),
        (True, {"zero": 3}),
        (True, {"pp": 4, "schedule": "1f1b"}),
        (True, {"pp": 2, "tp": 2, "micro_batch": 2, "schedule": "gpipe"}),
        (True, {"pp": 2, "vpp": 2, "recompute": "full"}),
        (True, {"pp": 4, "schedule": "zero-bubble"}),
    ],
    ids=str,
)
def test_the_mean_step_is_that_of_a_simulation(variable, settings):
    settings = {"devices": 4, "framework": "torchtitan", "variable_seq_lengths": variable} | settings
    job = small_job(lengths=TAILED, **settings)
    layout = resolve_layout(job, settings)
    result, (time_s, padding) = estimate(job, layout, shipped_calibration()), simulated(job, layout, 500)
    assert result.step_time_s == pytest.approx(time_s, rel=0.035)
    share = result.padding.variable_share if variable else result.padding.padded_share
    assert share == pytest.approx(padding, abs=0.015)
    assert sum(result.time_breakdown_s.values()) == pytest.approx(result.step_time_s)
    assert min(result.time_breakdown_s.values()) >= 0


@pytest.mark.parametrize(
    "settings", [{"pp": 4}, {"pp": 2, "vpp": 4}, {"pp": 2, "schedule": "dualpipev"}], ids=str
)
def test_a_long_step_thinned_out_is_close_to_its_whole_replay(monkeypatch, settings):
    settings |= {"lengths": TAILED, "variable_seq_lengths": True, "devices": 4, "global_batch": 400}
    whole = estimated(**settings)
    monkeypatch.setattr(replay, "_MOST_TASKS", 1000)
    assert estimated(**settings).step_time_s == pytest.approx(whole.step_time_s, rel=0.02)


@pytest.mark.parametrize(
    ("schedule", "vpp"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 3), ("zero-bubble", 2), ("dualpipev", 2)]
)
def test_steps_replayed_at_once_end_as_each_does_alone(schedule, vpp):
    random, layout = np.random.default_rng(1), Layout(pp=4, vpp=vpp, schedule=schedule)
    work_s = random.random((5, 7))[:, random.integers(7, size=6 * 4 * vpp)]  # six kinds of work, some alike
    times, order = replay.Times(work_s, random.random(5), None), random.integers(5, size=(12, 9))
    program, turns = replay._tasks(schedule, 4, vpp, 12)
    alone = [
        uneven_finishes_s(program, turns, 4, work_s[rows].tolist(), times.send_s[rows].tolist())
        for rows in order.T
    ]
    assert replay._replay(layout, order, times).T.tolist() == alone


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "dualpipev"])
def test_one_length_costs_what_a_fixed_length_does(variable, schedule):
    settings = {"pp": 2, "ep": 2, "schedule": schedule}
    fixed = estimated(SPARSE, seq_len=1024, **settings)
    for lengths in ("1k", "1023,1024"):
        result = estimated(SPARSE, lengths=lengths, variable_seq_lengths=variable, **settings)
        assert result.step_time_s == pytest.approx(fixed.step_time_s, rel=0.003)
        assert result.mfu == pytest.approx(fixed.mfu, rel=0.003)
        assert result.needed_gib == fixed.needed_gib


def test_megatron_pads_to_seq_len_and_only_real_tokens_count():
    fixed, padded = (estimated(framework="megatron", **more) for more in ({}, {"lengths": "512:3,2560:1"}))
    assert (padded.step_time_s, padded.needed_gib) == (fixed.step_time_s, fixed.needed_gib)
    assert padded.tokens_per_s_per_device == pytest.approx(fixed.tokens_per_s_per_device / 4)
    assert padded.mfu < fixed.mfu / 4
    assert padded.padding.padded_share == 0.75
    variable = estimated(framework="megatron", lengths="512:3,2560:1", variable_seq_lengths=True)
    assert variable.padding == padded.padding
    assert variable.step_time_s == pytest.approx(padded.step_time_s / padded.padding.speedup)


def test_memory_allows_for_the_rarest_length():
    result = estimated(lengths="100:1,3000:1e-9", variable_seq_lengths=True, pp=2)
    assert result.needed_gib == estimated(seq_len=3000, pp=2).needed_gib
    assert result.step_time_s == pytest.approx(estimated(seq_len=100, pp=2).step_time_s)


@pytest.mark.parametrize(
    ("framework", "variable", "hbm_gib"), [("megatron", True, 80), ("megatron", True, 9), ("fsdp", False, 80)]
)
def test_the_search_is_as_good_as_trying_a_grid_of_layouts(framework, variable, hbm_gib):
    device = replace(load_device("h100-sxm"), hbm_gib=hbm_gib, usable_gib=None)
    job = small_job(**JOB | {"device": device}, framework=framework, variable_seq_lengths=variable)
    constants, times_s = constants_of(job), []

    def time_s(layout):
        step, memory = price(job, layout, constants)
        fits = max(map(allocator_for(job, layout, constants).needed_bytes, memory)) <= hbm_gib * GIB
        return step.time_s() if fits else np.inf

    names, sizes = ("tp", "pp", "cp", "vpp", "micro_batch", "recompute"), (1, 2, 4)
    for values in product(sizes, sizes, sizes, (1, 2), sizes, ("none", "full")):
        layout = resolve_layout(job, dict(zip(names, values, strict=True)))
        if not rules.refusal(job, layout):
            times_s.append(time_s(layout))
    found = VarlenSearch(Space(job, {}), constants).best(3)
    assert [time_s(layout) for _, layout in found] == pytest.approx([each_s for each_s, _ in found])
    assert found[0][0] <= min(times_s) < np.inf


@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "lengths", [TAILED, "7:5,90:3,333:2,1500:1,3001:1", "9000:4,23000:2,50000:1,99000:1"]
)
def test_the_floors_are_below_what_they_bound(config, lengths):
    job = small_job(config, lengths=lengths, devices=8, global_batch=32, variable_seq_lengths=True)
    search, legal = VarlenSearch(Space(job, {}), constants_of(job)), 0
    for values in product((1, 2), (1, 2), (2, 4), (1, 2), (1, 4)):
        layout = resolve_layout(job, dict(zip(("tp", "cp", "pp", "vpp", "micro_batch"), values, strict=True)))
        if not rules.refusal(job, layout):
            legal += 1
            assert 0 < search._finalist(layout)[0] <= search.step(layout).time_s()
            guess_s = search._timing(search.partitioner(layout, search.costs(layout)), layout)[0]
            shortest = search._shortest(layout)
            config = Config(shortest, "none", Hiding())
            floor_s = search._grid(config, layout)[0]
            assert 0 < search._unequal_s(layout, [layout.micro_batch], Hiding())[0] <= floor_s <= guess_s
    assert legal > 3


@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"tp": 2, "tp_overlap": True}, {"cp": 2, "cp_mode": "ring"}, {"cp": 2, "cp_mode": "a2a"}],
    ids=str,
)
def test_a_longer_micro_batch_is_never_quicker(config, settings):
    job = small_job(config, lengths=TAILED, devices=8, global_batch=32, variable_seq_lengths=True)
    layout = resolve_layout(job, settings | {"ep": 2 if job.model.moe else 1})
    model = varlen_model_for(job, constants_of(job))
    times_s = [model.costs(layout, 4 * int(1.3**power)).whole.work_s for power in range(10, 36)]
    assert times_s == sorted(times_s)


def test_a_saved_plan_stands_alone_and_estimate_repeats_it(tmp_path):
    (path := tmp_path / "lengths.txt").write_text("\n".join(str(1 + n**3 % 4096) for n in range(500)))
    options = JOB | {"lengths": path, "seq_len": 2048, "variable_seq_lengths": True}
    plans = train.plan(write_config(tmp_path), **options, top=2, save=tmp_path).plans
    path.unlink()
    again = train.estimate(from_file=tmp_path / "plan.yaml")
    assert replace(again, notes=()) == replace(plans[0], notes=())
    assert plans[0].step_time_s <= plans[1].step_time_s
    assert again.to_dict()["layout"]["lengths"] == again.lengths


def test_the_nearest_miss_is_judged_at_the_longest_length():
    options = {"device": "h100-sxm", "devices": 1, "global_batch": 8, "framework": "fsdp"}
    short = train.plan("llama-3.1-8b", **options, seq_len=2**20, lengths="100,512").clusters[0]
    fixed = train.plan("llama-3.1-8b", **options, seq_len=512).clusters[0]
    assert short.smallest_devices == fixed.smallest_devices == 2
    assert short.nearest_miss.needed_gib == fixed.nearest_miss.needed_gib


def test_compare_takes_the_columns(tmp_path):
    model = write_config(tmp_path)
    (path := tmp_path / "runs.csv").write_text(
        "model,device,devices,seq_len,global_batch,lengths,variable_seq_lengths\n"
        + "".join(f'{model},h100-sxm,4,4096,16,"{lengths}",true\n' for lengths in ("100,200", "1:x"))
    )
    good, bad = train.compare(path).rows
    wanted = train.estimate(model, **JOB | {"lengths": [100, 200]}, seq_len=4096, variable_seq_lengths=True)
    assert good["predicted_step_time_s"] == wanted.step_time_s
    assert "lengths" in bad["error"]


@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("lengths", ["lognormal:40,0.4", "lognormal:300,1.2"])
def test_a_sketch_from_the_knots_is_near_the_full_price_and_below_it(config, lengths):
    job = small_job(config, lengths=lengths, devices=8, global_batch=256, variable_seq_lengths=True)
    search, ratios = VarlenSearch(Space(job, {}), constants_of(job)), []
    for values in product((1, 2), (1, 2, 4), (1, 2), (1, 8)):
        layout = resolve_layout(job, dict(zip(("tp", "pp", "vpp", "micro_batch"), values, strict=True)))
        if (layout.pp > 1 or layout.vpp == 1) and not rules.refusal(job, layout):
            ratios.append(search._sketched(layout)[0] / search.step(layout).time_s())
    assert 0.85 < min(ratios) <= max(ratios) < 1
