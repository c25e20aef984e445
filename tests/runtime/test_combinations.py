"""Every combination of features gives the plain model's loss and gradients, step after step."""

from functools import cache
from itertools import product

import pytest
import torch

from shardwise.runtime import apply_features
from tests.runtime.blocks import (
    CHUNK_LOSS,
    DYNAMIC_CHUNK_LOSS,
    assert_same,
    offload,
    recompute,
    relative_error,
    slices,
    train,
    wrappers,
)
from tests.runtime.tiny import LAYERS, MODELS, tiny_batch, tiny_model

BATCHES = [tiny_batch(0), tiny_batch(1, rows=4, length=9, padded=False), tiny_batch(2)]
COEFFICIENT = 0.5
CHOICES = (
    {"": {}, "recompute": recompute(), "reentrant": recompute(reentrant=True)},
    {"": {}, "offload": offload()},
    {"": {}, "slices": slices()},
    {"": {}, "chunks": CHUNK_LOSS, "dynamic": DYNAMIC_CHUNK_LOSS},
)
ROUTER_CHOICES = {
    "": {},
    "balance": {"loss_cfg": {"router_aux_loss_coef": COEFFICIENT}},
    "balance_offload": {"loss_cfg": {"router_aux_loss_coef": COEFFICIENT, "router_aux_loss_offload": True}},
}


def cases():
    for kind in MODELS:
        choices = (*CHOICES, ROUTER_CHOICES) if kind == "qwen3_moe" else CHOICES
        for chosen in product(*(choice.items() for choice in choices)):
            block = {key: value for _, part in chosen for key, value in part.items()}
            yield pytest.param(kind, block, id="-".join([kind, *(name for name, _ in chosen if name)]))


@cache
def plain_steps(kind, balanced, layers=LAYERS):
    changes = {"output_router_logits": True, "router_aux_loss_coef": COEFFICIENT} if balanced else {}
    return train(tiny_model(kind, num_hidden_layers=layers, **changes), BATCHES)


@pytest.mark.parametrize(("kind", "block"), list(cases()))
def test_three_steps_match_the_plain_model(kind, block):
    model = tiny_model(kind, num_hidden_layers=2)
    apply_features(model, block)
    assert_same(train(model, BATCHES), plain_steps(kind, "loss_cfg" in block, 2))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_adds_no_more_than_rounding(kind, reentrant, autocast):
    """Each step starts from the plain model's weights, since one changed rounding can reroute a token."""
    plain, model = (tiny_model(kind, torch.float32 if autocast else torch.bfloat16) for _ in range(2))
    apply_features(model, wrappers(reentrant=reentrant) | CHUNK_LOSS)
    for batch in BATCHES:
        model.load_state_dict(plain.state_dict())
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            (actual,), (expected,) = train(model, [batch]), train(plain, [batch])
        assert relative_error(actual, expected) < 4 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "block",
    [
        lambda reentrant: recompute(["*.self_attn", "*.mlp"], reentrant) | offload() | slices(),
        lambda reentrant: recompute("model", reentrant) | slices(),
        lambda reentrant: wrappers("*.self_attn", reentrant),
    ],
)
def test_features_on_different_levels_match(block, reentrant):
    model = tiny_model("qwen3_moe")
    apply_features(model, block(reentrant))
    assert_same(train(model, BATCHES), plain_steps("qwen3_moe", False))
