import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

from shardwise import InputError
from shardwise.runtime import apply_features
from tests.runtime.blocks import Stack, assert_same, holder, offload, recompute, states, train, wrappers
from tests.runtime.tiny import LAYERS, gradients, tiny_batch, tiny_model

both_modes = pytest.mark.parametrize("reentrant", [False, True])


def saved_bytes(model, hidden):
    sizes = {}

    def pack(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(hidden)
    return sum(sizes.values())


@both_modes
def test_only_inputs_are_saved(reentrant):
    model, hidden = Stack(), states()
    assert saved_bytes(model, hidden) == (4 * 5 + 1) * hidden.nbytes
    apply_features(model, recompute("blocks.{*}", reentrant))
    assert saved_bytes(model, hidden) == (4 + 1) * hidden.nbytes


@both_modes
def test_plain_modules_run_again_with_the_same_dropout(reentrant):
    plain, model = Stack(dropout=0.5), Stack(dropout=0.5)
    apply_features(model, recompute("blocks.{0-2}", reentrant))
    for each in (plain, model):
        torch.manual_seed(1)
        each(states()).backward()
    assert [len(block.rows) for block in model.blocks] == [2, 2, 2, 1]
    assert_same(gradients(model), gradients(plain))


@both_modes
@pytest.mark.parametrize("backward_inside", [False, True])
def test_the_replay_keeps_autocast(reentrant, backward_inside):
    plain, model = Stack(), Stack()
    apply_features(model, recompute("blocks.{*}", reentrant))
    for each in (plain, model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(states())
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
    assert_same(gradients(model), gradients(plain))


@both_modes
def test_keyword_and_nested_tensors_get_gradients(reentrant):
    def function(weight, *, hidden, pair, use_reentrant):
        return {"sum": (hidden * weight).sin() * pair[0], "none": pair[1], "word": use_reentrant}

    def run(model):
        hidden, scale = states(), states(seed=1)
        output = model.part(hidden=hidden, pair=(scale, None), use_reentrant="mine")
        assert (output["none"], output["word"]) == (None, "mine")
        return output["sum"].sum().backward(), hidden.grad, scale.grad, model.part.weight.grad

    model = holder(function)
    apply_features(model, recompute("part", reentrant) | offload("part"))
    assert_same(run(model), run(holder(function)))


@both_modes
def test_a_tensor_given_twice_is_still_one_tensor(reentrant):
    seen = []
    model = holder(lambda weight, query, key: seen.append(query is key) or (query * weight).sin())
    apply_features(model, recompute("part", reentrant) | offload("part"))
    model.part(*[states()] * 2).sum().backward()
    assert seen == [True, True]


@both_modes
def test_adapters_learn_behind_frozen_embeddings(reentrant):
    plain, model = tiny_model(), tiny_model()
    for each in (plain, model):
        each.requires_grad_(False)
        each.model.layers[1].self_attn.q_proj.requires_grad_(True)
    apply_features(model, wrappers(reentrant=reentrant))
    assert_same(train(model, [tiny_batch()]), train(plain, [tiny_batch()]))
    assert not model(**tiny_batch(), output_hidden_states=True).hidden_states[1].requires_grad


def test_reentrant_mode_refuses_a_module_that_stores_tensors_in_an_argument():
    def function(weight, hidden, shared):
        shared["key"] = (hidden * weight).sin()
        return hidden.cos()

    model, shared = holder(function), {"other": states()}
    with apply_features(model, recompute("part")):
        model.part(states(), shared)
        assert shared["key"].requires_grad
    with apply_features(model, recompute("part", True)), pytest.raises(InputError, match="use_reentrant"):
        model.part(states(), {})


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_transformers_own_checkpointing_adds_no_third_forward():
    model, calls = tiny_model(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    apply_features(model, recompute() | offload())
    assert_same(train(model, [tiny_batch()]), train(tiny_model(), [tiny_batch()]))
    assert len(calls) == 2


@both_modes
@pytest.mark.parametrize("pattern", ["model.layers.{*}", "model.layers.{1-1}"])
def test_recorded_outputs_are_whole_and_carry_gradients(reentrant, pattern):
    def run(model):
        asked = {f"output_{key}": True for key in ("router_logits", "hidden_states", "attentions")}
        output = model(**tiny_batch(), **asked)
        recorded = (output.router_logits, output.hidden_states, output.attentions)
        assert list(map(len, recorded)) == [LAYERS, LAYERS + 1, LAYERS]
        (output.loss + sum(part.square().mean() for parts in recorded for part in parts)).backward()
        return recorded, output.aux_loss, gradients(model)

    plain, model = (tiny_model("qwen3_moe", attn_implementation="eager") for _ in range(2))
    apply_features(model, wrappers(pattern, reentrant))
    assert_same(run(model), run(plain))


def test_a_cache_that_holds_a_prefix_is_used():
    def run(model):
        cache, ids = DynamicCache(config=model.config), tiny_batch()["input_ids"]
        with torch.no_grad():
            model(ids[:, :4], None, None, cache)
        model(ids[:, 4:], None, None, cache).logits.square().mean().backward()
        return gradients(model)

    model = tiny_model()
    apply_features(model, wrappers())
    with pytest.warns(UserWarning, match="already holds tokens"):
        assert_same(run(model), run(tiny_model()))


def test_a_cache_left_empty_in_training_cannot_be_continued():
    model, ids = tiny_model(), tiny_batch()["input_ids"]
    cache = DynamicCache(config=model.config)
    apply_features(model, recompute())
    model(ids, None, None, cache)
    with pytest.raises(InputError, match="left empty"):
        model(ids, None, None, cache)


def test_selective_recompute_repeats_only_some_of_the_matmuls():
    def step(**plan):
        model = tiny_model()
        if plan:
            apply_features(model, {"recompute": True, "recompute_plan": {"apply_modules": "*.{*}", **plan}})
        with FlopCounterMode(display=False) as counter:
            model(**tiny_batch()).loss.backward()
        return gradients(model), counter.get_total_flops()

    (plain, least), (selective, flops), (_, most) = step(), step(selective=True), step(selective=False)
    torch.testing.assert_close(selective, plain)
    assert 0.2 < (flops - least) / (most - least) < 0.8


def test_selective_recompute_repeats_a_kernel_that_draws_its_own_dropout():
    """CUDA's fused attention does, and a CPU's does not, so an operator of the same name stands in."""
    library = torch.library.Library("aten", "FRAGMENT")
    library.define("_scaled_dot_product_stand_in(Tensor query, float dropout_p=0.0) -> Tensor")
    library.impl("_scaled_dot_product_stand_in", lambda query, p=0.0: torch.rand_like(query) + p, "CPU")

    class Layer(nn.Linear):
        def forward(self, hidden):
            attended = hidden * torch.ops.aten._scaled_dot_product_stand_in(hidden.detach(), 0.1)
            return super().forward(nn.functional.dropout(attended, 0.5)).tanh()

    def gradient(**plan):
        torch.manual_seed(0)
        model = nn.Sequential(Layer(16, 16))
        if plan:
            apply_features(model, {"recompute": True, "recompute_plan": {"apply_modules": ["0"], **plan}})
        model(torch.randn(4, 16)).sum().backward()
        return model[0].weight.grad

    torch.testing.assert_close(gradient(selective=True), gradient())
