"""A block priced in shared parts, against the same operators priced in one go."""

from dataclasses import replace
from itertools import product

import pytest

from shardwise.models.catalogue import load_model
from shardwise.training.config.resolve import resolve_layout
from shardwise.training.cost.adapted import adapted
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.blocks import joined, price_part
from shardwise.training.cost.branches import BranchModel
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import cost_model_for, split_of
from shardwise.training.cost.routing import routing_cost
from tests.support import constants_of, small_job

CHOICES = {
    "tp": (1, 2),
    "sequence_parallel": (True, False),
    "micro_batch": (1, 2),
    "ep": (1, 4),
    "etp": (1, 2),
    "recompute_modules": ((), ("moe",)),
}


def fields_of(cost):
    return {
        name: value
        for name in dir(cost)
        if isinstance(value := getattr(cost, name), float | int) and name[0] != "_"
    }


def numbered(cost):
    """With another value in each field."""
    for number, name in enumerate(sorted(fields_of(cost).keys() - {"work_s"}), 1):
        setattr(cost, name, float(number))
    return cost


def test_every_field_of_a_cost_is_added():
    block, total = numbered(BlockCost()), BlockCost()
    total.add(block)
    total.add(block)
    assert fields_of(total) == {name: 2 * value for name, value in fields_of(block).items()}
    cost = numbered(Cost()).but()
    assert len(fields_of(cost)) > 20 and fields_of(cost) == fields_of(numbered(Cost())) | {
        "work_s": cost.work_s
    }
    assert fields_of(cost.plus(cost, 2)) == {name: 3 * value for name, value in fields_of(cost).items()}


@pytest.mark.parametrize(
    ("name", "framework", "settings"),
    [
        ("deepseek-v3", "megatron", {"precision": "fp8", "cuda_graphs": "partial", "tp_overlap": True}),
        ("nemotron-3-super-120b-a12b", "megatron", {"method": "lora", "routing_imbalance": 1.5}),
        ("deepseek-v3", "fsdp", {}),
    ],
)
def test_the_parts_of_an_moe_block_add_up_to_it(name, framework, settings):
    job = replace(small_job(framework=framework), model=load_model(name))
    cost_model = cost_model_for(job, constants_of(job))
    layer = next(each for each in job.model.layers if each.routed)
    branch = replace(layer, blocks=layer.blocks[-1:])
    shared = BranchModel(cost_model, branch)
    for values in product(*CHOICES.values()):
        layout = resolve_layout(job, settings | dict(zip(CHOICES, values, strict=True)))
        split = split_of(job, layout)
        operators = adapted(job, layout, split, shared.block, branch.operators(job.model.backbone, split))
        modules = job.recomputed_modules(layout)
        whole = joined(
            layout,
            modules,
            [price_part(cost_model, layout, split, operators, branch.routed)],
            routing_cost(cost_model, layout, split, branch.routed),
        )
        assert fields_of(shared.cost(layout, split, modules)) == pytest.approx(fields_of(whole), rel=1e-12)
