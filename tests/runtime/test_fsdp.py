"""Under FSDP2 on two ranks. One launch runs every case, since starting a rank is the slow part."""

from functools import cache
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shardwise.runtime import apply_features
from tests.runtime.blocks import (
    CHUNK_LOSS,
    DYNAMIC_CHUNK_LOSS,
    offload,
    recompute,
    relative_error,
    slices,
    train,
    wrappers,
)
from tests.runtime.ranks import run_on_ranks
from tests.runtime.tiny import MODELS, tiny_batch, tiny_model

BALANCE = {"loss_cfg": {"router_aux_loss_coef": 0.5, "router_aux_loss_offload": True}}
BLOCKS = {
    "all": wrappers() | CHUNK_LOSS,
    "all_reentrant": wrappers(reentrant=True) | DYNAMIC_CHUNK_LOSS,
    "recompute": recompute(),
    "offload": offload(),
    "slices": slices(),
    "chunks": CHUNK_LOSS,
}
CASES = [
    *product(MODELS, ["all"], ("before", "after")),
    *product(MODELS, ["all_reentrant"], ["after"]),
    *product(["llama"], ("recompute", "offload", "slices", "chunks"), ["after"]),
    *product(["qwen3_moe"], ("all", "all_reentrant"), ("balanced", "inner_units")),
    ("llama", "all_reentrant", "frozen_embeddings"),
    ("llama", "all", "bf16"),
]


def build(kind, how, block=None):
    balanced = how == "balanced"
    own_balance = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = tiny_model(kind, num_hidden_layers=2, **(own_balance if balanced and not block else {}))
    model.model.embed_tokens.requires_grad_(how != "frozen_embeddings")
    if block and how == "before":
        apply_features(model, block)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if how == "bf16" else MixedPrecisionPolicy()
    inner = [layer.mlp.experts for layer in model.model.layers] + [model.lm_head] if "inner" in how else []
    for module in (*inner, *model.model.layers, model):
        fully_shard(module, mesh=mesh(), mp_policy=policy)
    if block and how != "before":
        apply_features(model, block | (BALANCE if balanced else {}))
    return model


@cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shards(model):
    """Three steps' losses, and this rank's share of every gradient."""
    steps = train(model, [tiny_batch(2 * step + dist.get_rank()) for step in range(3)])
    return {
        (step, name): value if name == "loss" else value.to_local()
        for step, values in enumerate(steps)
        for name, value in values.items()
        if value is not None
    }


@cache
def plain_shards(kind, how):
    return shards(build(kind, how))


def collectives(block):
    model, count = build("llama", "after", block), mesh().get_group()._get_sequence_number_for_group
    start = count()
    train(model, [tiny_batch()])
    return count() - start


def run_cases():
    results = {"collectives": (collectives(BLOCKS["all"]), collectives(None))}
    for kind, name, how in CASES:
        expected = plain_shards(kind, "after" if how == "before" else how)
        results[kind, name, how] = relative_error(shards(build(kind, how, BLOCKS[name])), expected)
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(run_cases, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_three_steps_match_the_sharded_plain_model(case, ranks):
    assert max(rank[case] for rank in ranks) < (0.06 if "bf16" in case else 1e-4)


def test_slices_and_replays_add_no_collectives(ranks):
    with_features, plain = ranks[0]["collectives"]
    assert with_features == plain > 0
