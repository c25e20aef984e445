"""What must hold for every setting that a plan chooses. The lists come from the declarations."""

import ast
import inspect
import json
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

from shardwise import InputError, train
from shardwise.cli import main
from shardwise.formats.frameworks.catalogue import FRAMEWORKS
from shardwise.report.layout_options import layout_options
from shardwise.training.config import features, settings
from shardwise.training.config.declaration import setting
from shardwise.training.config.layout import SETTINGS, Layout
from shardwise.training.config.memo import Scope
from shardwise.training.config.settings import LayoutSettings
from shardwise.training.search.best_first import Search
from shardwise.training.search.bounds import shared_time_s
from shardwise.training.search.configs import share_of_huge, with_huge_micro_batch
from shardwise.training.search.legality import why_empty
from shardwise.training.search.space import Space
from tests.formats.frameworks.test_megatron_args import plan_of
from tests.golden.recording import HERE as GOLDEN
from tests.support import DENSE, SPARSE, constants_of, small_job
from tests.training.search.test_search import NO_SWITCHES

SEARCHED = get_type_hints(LayoutSettings)
SMALL = {"num_hidden_layers": 4}
VISION = json.loads((GOLDEN / "inputs/vision.json").read_text()) | SMALL
# Two nodes of two devices, with so little memory that it shapes the answer.
CLUSTER = {"devices": 4, "devices_per_node": 2, "inter_node_gbit_s": 25, "seq_len": 4096, "global_batch": 8}
JOBS = {
    "megatron": (SPARSE | SMALL, 9, {}),
    "two-way": (SPARSE | SMALL, 12, {"cp": 2, "ep": 2}),
    "mindspeed": (SPARSE | SMALL, 12, {"framework": "mindspeed"}),
    "torchtitan": (
        DENSE | SMALL,
        9,
        {"framework": "torchtitan", "chunk_loss": False, "activation_offload": False},
    ),
    "fsdp": (SPARSE | SMALL, 11, {"framework": "fsdp", "router_aux_loss_coef": 0.01}),
    "vision": (VISION, 16, {"images_per_sample": 4, "tokens_per_image": 256}),
}
# The switches of `NO_SWITCHES` multiply the layouts, so they have jobs of their own, with fewer sizes.
NARROW = {"tp": 1, "cp": 1, "etp": 1, "micro_batch": 1, "zero": 1}
SWITCHED = {
    "switches": (SPARSE | SMALL, 9, NARROW | {"ep": 4, "pp": 1}),
    "switches-mindspeed": (SPARSE | SMALL, 9, NARROW | {"ep": 4, "pp": 1, "framework": "mindspeed"}),
}
TRAINER = {"transformers": (DENSE | SMALL, 9, {"framework": "transformers", "param_dtype": "fp32"})}
TRAINERS_OWN = ("fused_kernels", "sharding", "param_offload")
ONLY_IF_GIVEN = {"optimizer_offload_fraction": (0.5,), "offload_layers": (2,)}  # a search never chooses these
LISTS = {
    "stage_layers": ([1, 3], [1, 1, 1, 1]),
    "recompute_modules": (["moe_act", "layernorm"], ["layernorm", "mlp", "moe"]),
    "offload_modules": (["moe_act", "expert_fc1"], ["qkv_linear", "core_attn", "attn_proj"]),
}
SWITCHES = {*NO_SWITCHES, *ONLY_IF_GIVEN, "offload_modules"}


def values_of(name):
    hint = SEARCHED[name]
    if hint is bool or get_origin(hint) is Literal:
        return get_args(hint) or (False, True)
    return (ONLY_IF_GIVEN | LISTS).get(name, (0, 1, 2, 3))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each job's options, as `plan` and `estimate` take them."""
    folder, options = tmp_path_factory.mktemp("jobs"), {}
    for name, (config, gib, own) in (JOBS | SWITCHED | TRAINER).items():
        model, device = folder / f"{name}.json", folder / f"{name}.yaml"
        model.write_text(json.dumps(config))
        device.write_text(f"like: h100-sxm\nhbm_gib: {gib}\nusable_gib: {gib}")
        options[name] = {"model": model, "device": str(device), **CLUSTER, **own}
    return options


@pytest.fixture(scope="module")
def best(jobs):
    @cache
    def best(job, pins="{}"):
        off = NO_SWITCHES if job in JOBS and job != "fsdp" else {}
        with suppress(InputError):
            options = off | jobs[job] | json.loads(pins)
            return next(iter(train.plan(**options, top=1, headroom_gib=0).plans), None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwise.training.results.plan.leanest", lambda _: None)  # explaining a miss is slow
        patch.setattr("shardwise.commands.train.planning.plan_fallback", lambda *_: None)  # and so are these
        patch.setattr("shardwise.training.results.fallback.is_tight", lambda _: False)
        yield best


def pinned(best, name):
    """For each job and each value of the setting that some layout has, the fastest with it."""
    jobs = SWITCHED | {"fsdp": JOBS["fsdp"]} if name in SWITCHES else JOBS
    for job, (_, _, own) in (TRAINER if name in TRAINERS_OWN else jobs).items():
        if name.startswith("vision") == (job == "vision") and name not in own:
            for value in values_of(name):
                needs = {"optimizer_offload": True} if name == "optimizer_offload_fraction" else {}
                if result := best(job, json.dumps(needs | {name: value})):
                    yield job, value, result


def chosen(result):
    return result.layout, result.vision and result.vision.settings


@pytest.mark.parametrize("name", [name for name in SEARCHED if name not in ONLY_IF_GIVEN])
def test_the_free_search_is_no_slower_than_a_pinned_one(best, name):
    found = list(pinned(best, name))
    assert any(chosen(result) != chosen(best(job)) for job, _, result in found), "no job tries it"
    slower = [
        (job, value, result.step_time_s / best(job).step_time_s)
        for job, value, result in found
        if result.step_time_s < best(job).step_time_s * (1 - 1e-9)
    ]
    assert slower == []


@pytest.mark.parametrize("name", SEARCHED)
def test_a_setting_survives_printing_and_saving(best, jobs, name, tmp_path, capsys):
    for number, (job, _, result) in enumerate(pinned(best, name)):
        options, folder = dict(jobs[job]), tmp_path / str(number)
        words = [
            str(options.pop("model")),
            *(f"--{key.replace('_', '-')}={value}" for key, value in options.items()),
        ]
        printed = shlex.split(" ".join(layout_options(result)))
        with pytest.raises(SystemExit):
            main(["train", "estimate", *words, *printed, "--save", str(folder), "--json"])
        assert json.loads(capsys.readouterr().out)["layout"] == json.loads(
            json.dumps(result.to_dict()["layout"])
        )
        assert chosen(train.estimate(from_file=folder / "plan.yaml")) == chosen(result)
        unwritten = result.framework == "mindspeed" and result.layout.zero > 1  # as a note says
        if result.framework in ("megatron", "mindspeed") and not result.vision and not unwritten:
            cluster = {key: options[key] for key in ("device", "devices")}
            assert train.estimate(from_file=folder / "megatron.args", **cluster).layout == result.layout


def priced_grids(search, layout, step):
    if getattr(step, "func", None) == search._attempts:
        yield step.args[0], layout
    else:
        for _, child, further in step(layout):
            yield from priced_grids(search, child, further)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "moe"])
def test_no_setting_makes_a_layer_faster_than_the_first_bound(framework, config):
    """With many tokens and a tiny head, the bound has little slack."""
    job = small_job(config | {"vocab_size": 256}, framework=framework, devices=2, global_batch=32)
    search = Search(Space(job, {}), constants_of(job))
    priced = 0
    for root_s, root, step in search.roots():
        for floor_s, _, further in step(root):
            for own, grid in priced_grids(search, root, further):
                shared_s = shared_time_s(search.cost_model, grid, own.work.whole_s)
                assert max(root_s, floor_s) <= shared_s
                huge = search.costs(with_huge_micro_batch(grid))
                for kind, scaled in zip(
                    (*own.costs.kinds, own.costs.last), (*huge.kinds, huge.last), strict=True
                ):
                    share = share_of_huge(grid, grid.micro_batch)
                    assert share * scaled.work_s <= kind.work_s and share * scaled.full_s <= kind.full_s
                priced += 1
    assert priced


def test_type_checkers_are_told_of_every_setting():
    classes = (
        each for each in ast.walk(ast.parse(inspect.getsource(settings))) if isinstance(each, ast.ClassDef)
    )
    listed = {
        each.name: [line.target.id for line in each.body]
        for each in classes
        if each.name in ("_Fixed", "_Searched")
    }
    assert listed == {name: list(getattr(settings, name).__annotations__) for name in ("_Fixed", "_Searched")}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_memoized_function_cannot_read_a_setting_outside_its_key(name):
    def read(layout):
        return getattr(layout.but(), name)

    others = [other for other in SETTINGS if other != name]
    assert Scope(SETTINGS[name].step, plus=others).memoize(read)(Layout().but(**{name: "given"})) == "given"
    with pytest.raises(LookupError, match=name):
        Scope(plus=others).memoize(read)(Layout())


@pytest.mark.parametrize(("step", "words"), [("layer", "no step"), ("job", "never changes")])
def test_a_switch_that_no_step_would_try_is_refused(step, words):
    with pytest.raises(ValueError, match=words):
        setting(False, "A switch.", step, tries=(False, True))


@pytest.mark.parametrize(("supported", "tried"), [((), set()), (("activation_offload",), {True})])
def test_a_feature_switch_is_tried_only_where_it_runs_and_last(monkeypatch, supported, tried):
    job, layout = plan_of("llama-3.1-8b", framework="fsdp")
    job = replace(job, framework=replace(job.framework, optional_settings=supported))
    options = [{"activation_offload": True}, {"activation_offload": False}]
    monkeypatch.setattr(features, "switch_options", lambda *_: options)
    values = [each.activation_offload for each in features.with_features(job, layout, {})]
    assert set(values) == {False, *tried}
    assert values == sorted(values)


def test_a_plan_says_which_setting_of_a_layer_the_framework_refuses():
    job, _ = plan_of("llama-3.1-8b", framework="fsdp")
    job = replace(job, framework=replace(job.framework, rules={"micro_batch": lambda *_: iter(["Not so."])}))
    assert why_empty(Space(job, {"micro_batch": 1})) == "Not so."
