"""The routers' balancing loss, against transformers' own."""

import copy

import pytest
import torch
from torch.testing import assert_close

from shardwise.errors import InputError
from shardwise.runtime import apply_features
from shardwise.runtime.features.host_copies import HostCopies, HostCopy
from tests.runtime.tiny import LAYERS, gradients, tiny_batch, tiny_model

COEF = 0.7
BLOCKS, MLPS = ["model.layers.{*}"], ["model.layers.{*}.mlp"]
KINDS = {
    "qwen3_moe": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
        "mlp_only_layers": [1],
    },
}


def balanced(offload=False, **more):
    return {"loss_cfg": {"router_aux_loss_coef": COEF, "router_aux_loss_offload": offload}, **more}


def recompute(reentrant, modules=BLOCKS):
    return {"recompute": True, "recompute_plan": {"apply_modules": modules, "use_reentrant": reentrant}}


def slices(modules=BLOCKS):
    names = ["position_embeddings", "position_ids", "attention_mask"] if modules == BLOCKS else []
    plan = {"apply_modules": modules, "chunk_mbs": 1, "chunk_kwarg_names": names}
    return {"enable_chunk_mbs": True, "chunkmbs_plan": plan}


def pair(kind="qwen3_moe", **changes):
    """A model that adds the loss itself, and one whose own coefficient must not be used."""
    changes |= KINDS[kind] | {"use_cache": False}
    plain = tiny_model(kind, **changes | {"router_aux_loss_coef": COEF, "output_router_logits": True})
    return plain, tiny_model(kind, router_aux_loss_coef=0.2, **changes)


def outcome(model, *batches):
    """The losses are weighted unevenly, and share one backward pass."""
    model.zero_grad()
    loss = sum(model(**batch).loss / (place + 1) for place, batch in enumerate(batches))
    loss.backward()
    return loss.detach(), gradients(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padded", [True, False])
def test_it_is_transformers_own_loss(kind, padded):
    plain, model = pair(kind)
    apply_features(model, balanced())
    batch = tiny_batch(padded=padded)
    expected = outcome(plain, batch)
    assert_close(outcome(model, batch), expected)
    with torch.no_grad():
        assert_close(model.eval()(**batch).loss, expected[0])


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"enable_chunk_loss": True} | slices(),
        recompute(False) | slices(),
        recompute(True),
        recompute(True) | slices(),
        recompute(True) | slices(MLPS),
        recompute(True, MLPS) | slices(),
    ],
)
def test_every_step_is_right_with_offload(more):
    plain, model = pair()
    apply_features(model, balanced(offload=True, **more))
    for batches in ([tiny_batch(0)], [tiny_batch(1), tiny_batch(2, rows=2)]):
        assert_close(outcome(model, *batches), outcome(plain, *batches))


def test_backward_passes_in_the_order_of_a_pipeline():
    found = []
    plain, model = pair()
    apply_features(model, balanced(**recompute(True)))
    for each in (plain, model):
        first, second, _ = (each(**tiny_batch(seed)).loss for seed in range(3))
        first.backward()
        (2 * second).backward()
        found.append(gradients(each))
    assert_close(*found)


@pytest.mark.parametrize("more", [{}, recompute(True, MLPS)])
def test_transformers_own_reentrant_checkpoints(more):
    plain, model = pair()
    model.activation_checkpointing_enable({"use_reentrant": True})
    apply_features(model, balanced(**more, **slices(MLPS)))
    assert_close(outcome(model, tiny_batch()), outcome(plain, tiny_batch()))


def test_offload_sends_each_routers_logits_and_prefetches(monkeypatch):
    sent, events = [], []
    send = HostCopies.send
    monkeypatch.setattr(HostCopies, "send", lambda *args: sent.append(send(*args)) or sent[-1])
    monkeypatch.setattr(HostCopy, "prefetch", lambda each: events.append(sent.index(each)))
    _, model = pair()
    apply_features(model, balanced(offload=True))
    outcome(model, tiny_batch())
    assert len(sent) == LAYERS
    assert events == [2, 1, 1, 0, 0]  # a fetch starts with a prefetch of its own


@pytest.mark.parametrize(
    ("configured", "asked"), [({"output_router_logits": True}, {}), ({}, {"output_router_logits": True})]
)
def test_it_is_added_once_when_router_logits_are_asked_for(configured, asked):
    plain, model = pair(**configured)
    apply_features(model, balanced(**slices()))
    batch = tiny_batch() | asked
    assert_close(outcome(model, batch), outcome(plain, batch))
    assert_close(dict(model(**batch)), dict(plain(**batch)))
    assert_close(model(**batch, return_dict=False), plain(**batch, return_dict=False))


def test_accumulated_micro_batches_add_it_once_in_all():
    plain, model = pair()
    apply_features(model, balanced())
    batch = tiny_batch()
    items = 4 * (batch["labels"][:, 1:] >= 0).sum()
    assert_close(4 * model(**batch, num_items_in_batch=items).loss, plain(**batch).loss)


def test_a_copy_listens_to_its_own_routers():
    plain, model = pair()
    apply_features(model, balanced(offload=True, **recompute(True)))
    outcome(model, tiny_batch())
    assert_close(outcome(copy.deepcopy(model), tiny_batch()), outcome(plain, tiny_batch()))


def test_a_batch_of_padding_gives_zero():
    _, model = pair()
    apply_features(model, balanced(enable_chunk_loss=True))
    batch = tiny_batch()
    batch["attention_mask"].zero_(), batch["labels"].fill_(-100)
    loss, found = outcome(model, batch)
    assert loss == 0 and not any(each.any() for each in found.values())


def test_a_router_that_misses_its_gradient_is_reported():
    _, model = pair()
    model.model.layers[0].mlp.forward = torch.no_grad()(model.model.layers[0].mlp.forward)
    apply_features(model, balanced())
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.gate ran without gradients"):
        outcome(model, tiny_batch())


def test_a_model_without_routers_is_refused():
    with pytest.raises(InputError, match="declares no routers"):
        apply_features(tiny_model(), balanced())
