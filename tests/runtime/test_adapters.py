"""Models wrapped as PEFT wraps them, with stand-ins for its classes."""

import copy

import pytest
from torch import nn

from shardwise import InputError
from shardwise.runtime import apply_features
from tests.runtime.blocks import CHUNK_LOSS, assert_same, recompute, train, wrappers
from tests.runtime.tiny import tiny_batch, tiny_model


class Adapted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.base_model = nn.ModuleDict({"model": model})

    def get_base_model(self):
        return self.base_model.model

    def forward(self, **inputs):
        return self.get_base_model().forward(**inputs)


class Saved(nn.Module):
    active_adapters = ("default",)

    def __init__(self, module):
        super().__init__()
        self.modules_to_save = nn.ModuleDict({"default": copy.deepcopy(module)})
        self.original_module = module.requires_grad_(False)

    def forward(self, hidden):
        return self.modules_to_save["default"](hidden)


@pytest.mark.parametrize("prefix", ["", "base_model.model.", "*."])
@pytest.mark.parametrize("saved_head", [False, True])
def test_patterns_may_leave_out_the_wrapper(prefix, saved_head):
    plain, model = (Adapted(tiny_model()) for _ in range(2))
    for each in (plain, model) if saved_head else ():
        each.get_base_model().lm_head = Saved(each.get_base_model().lm_head)
    head = {"chunkloss_plan": {"apply_module": f"{prefix}lm_head", "chunk_size": 4}}
    apply_features(model, wrappers(prefix + "model.layers.{*}") | CHUNK_LOSS | head)
    assert_same(train(model, [tiny_batch()]), train(plain, [tiny_batch()]))
    assert model(**tiny_batch()).logits is None


def test_a_misspelt_pattern_is_quoted_as_it_was_written():
    with pytest.raises(InputError, match=r": model\.leyers matches no module"):
        apply_features(Adapted(tiny_model()), recompute("model.leyers"))


def test_the_base_model_tells_the_trainer_how_to_average():
    model = Adapted(tiny_model())
    with apply_features(model, {"loss_cfg": {"loss_type": "per_sample_loss"}}):
        assert model.get_base_model().accepts_loss_kwargs is False
    assert "accepts_loss_kwargs" not in vars(model.get_base_model())


def test_an_adapted_head_named_linear_is_told_from_a_plain_one():
    model = tiny_model()
    model.lm_head = type("Linear", (nn.Module,), {"__module__": "lora"})()
    with pytest.raises(InputError, match=r"lm_head is a lora\.Linear, but"):
        apply_features(model, CHUNK_LOSS)
