from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from shardwise import InputError
from shardwise.runtime import apply_features
from tests.runtime.blocks import Stack, assert_same, holder, recompute, slices, states, train
from tests.runtime.tiny import gradients, tiny_batch, tiny_model

Pair = namedtuple("Pair", ["left", "right"])


@dataclass(frozen=True)
class Box:
    content: torch.Tensor


@pytest.mark.parametrize(("size", "rows"), [(1, [1] * 5), (2, [2, 2, 1]), (5, [5]), (9, [5])])
def test_chunk_mbs_is_the_size_of_a_slice(size, rows):
    plain, model = Stack(), Stack()
    apply_features(model, slices("blocks.{*}", chunk_mbs=size))
    for each in (plain, model):
        each(states()).backward()
    assert model.blocks[0].rows == rows
    assert_same(gradients(model), gradients(plain))


def test_nested_inputs_and_outputs():
    def function(weight, box, extra):
        hidden = box.content * weight + extra["terms"][0]
        output = BaseModelOutput(last_hidden_state=hidden, attentions=(hidden.cos(), None))
        return Pair(
            {"flat": hidden.flatten(0, 1), "none": None, "word": extra["word"]}, [output, Box(-hidden)]
        )

    model, arguments = holder(function), {"extra": {"terms": [states(seed=1), None], "word": "same"}}
    plain = model.part(Box(states()), **arguments)
    apply_features(model, slices("part", chunk_kwarg_names=["extra"]))
    output = model.part(Box(states()), **arguments)
    assert output.left.pop("word") == plain.left.pop("word")
    assert_same(output.left, plain.left)
    assert_same(output.right[0], plain.right[0])
    assert_same(output.right[0].attentions, plain.right[0].attentions)
    assert_same(output.right[1].content, plain.right[1].content)


@pytest.mark.parametrize(
    ("batch_dim", "hidden", "name", "given", "first_slice"),
    [
        (0, (5, 6, 8), "position_embeddings", (1, 6, 8), (1, 6, 8)),
        (0, (6, 6, 8), "position_embeddings", (1, 6, 8), (1, 6, 8)),
        (0, (5, 6, 8), "position_embeddings", (6, 8), (6, 8)),
        (0, (5, 6, 8), "position_ids", (5, 6), (2, 6)),
        (0, (5, 6, 8), "position_ids", (3, 5, 6), (3, 2, 6)),
        (0, (3, 6, 8), "position_ids", (3, 3, 6), (3, 2, 6)),
        (0, (4, 6, 8), "position_ids", (4, 4, 6), (4, 2, 6)),
        (0, (3, 6, 8), "position_ids", (3, 1, 6), (3, 1, 6)),
        (0, (3, 6, 8), "attention_mask", (3, 3, 6), (2, 3, 6)),
        (0, (6, 6, 8), "cache_position", (6,), (6,)),
        (0, (5, 6, 8), "attention_mask", (), ()),
        (1, (6, 5, 8), "attention_mask", (5, 1, 6, 6), (2, 1, 6, 6)),
        (1, (5, 5, 8), "position_embeddings", (5, 1, 8), (5, 1, 8)),
    ],
)
def test_each_tensor_is_cut_along_its_own_batch(batch_dim, hidden, name, given, first_slice):
    shapes = []
    model = holder(lambda weight, hidden, **named: shapes.append(named[name].shape) or hidden * weight)
    apply_features(model, slices("part", batch_dim=batch_dim))
    output = model.part(states(*hidden), **{name: torch.zeros(given)})
    assert shapes[0] == first_slice
    assert_same(output, states(*hidden) * model.part.weight)


def test_an_argument_is_listed_however_it_is_passed():
    class Masked(nn.Module):
        def forward(self, hidden, attention_mask):
            assert len(hidden) == len(attention_mask) <= 2
            return hidden * attention_mask

    model, hidden, mask = nn.Sequential(Masked()), states(), states(seed=1)
    apply_features(model, slices("0"))
    assert_same(model[0](hidden, mask), hidden * mask)
    assert_same(model[0](attention_mask=mask, hidden=hidden), hidden * mask)


def test_the_arguments_of_transformers_layers_need_no_listing():
    batch = tiny_batch() | {"position_ids": torch.arange(11) * torch.tensor([[1], [2], [3]])}
    batches = [batch, batch | {"shift_labels": batch["labels"]}, tiny_batch(padded=False)]
    model = tiny_model()
    apply_features(model, slices(chunk_kwarg_names=[]))
    assert_same(train(model, batches), train(tiny_model(), batches))


@pytest.mark.parametrize("size", [1, 2])
def test_an_unlisted_argument_with_the_batchs_rows_is_named(size):
    model = holder(lambda weight, hidden, gate: hidden * gate)
    apply_features(model, slices("part", chunk_mbs=size))
    with pytest.raises(InputError, match=r"part got gate .* add gate to chunk_kwarg_names"):
        model.part(states(), gate=states(seed=1))


def test_an_unlisted_argument_as_long_as_the_batch_by_chance_is_passed_whole():
    model = holder(lambda weight, hidden, table: hidden * table)
    apply_features(model, slices("part"))
    hidden, table = states(6, 6, 8), states(6, 8)
    with pytest.warns(UserWarning, match="got table with a dimension as long as the batch"):
        assert_same(model.part(hidden, table=table), hidden * table)


def test_positions_of_each_row_are_sliced():
    batches = [tiny_batch() | {"position_ids": torch.arange(11) * torch.tensor([[1], [2], [3]])}]
    model = tiny_model()
    apply_features(model, slices())
    assert_same(train(model, batches), train(tiny_model(), batches))


def test_an_output_that_is_the_same_for_every_slice_is_returned_once():
    model = holder(lambda weight, hidden: (hidden + 1, weight * 2))
    apply_features(model, slices("part"))
    assert_same(model.part(states())[1], model.part.weight * 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda weight, hidden, _: hidden.mean(), "no batch dimension"),
        (lambda weight, hidden, _: hidden.mean(0), "no batch dimension"),
        (lambda weight, hidden, _: len(hidden), "differs between slices"),
        (lambda weight, hidden, _: list(hidden), "other values for some slices"),
        (lambda weight, hidden, shared: shared.append(hidden), "stores tensors in an argument"),
    ],
)
def test_results_that_cannot_be_joined_are_refused(function, message):
    model = holder(function)
    apply_features(model, slices("part"))
    with pytest.raises(InputError, match=message):
        model.part(states(), [])


def test_a_call_with_no_listed_tensor_is_refused():
    model = Stack()
    apply_features(model, slices("blocks.0", chunk_arg_indexs=[3]))
    with pytest.raises(InputError, match="no listed tensor"):
        model(states())


def test_batch_normalisation_gets_a_warning():
    with pytest.warns(UserWarning, match="batch normalisation"):
        apply_features(nn.Sequential(nn.BatchNorm1d(8)), slices("0"))


def test_dropout_in_slices_is_replayed_by_a_reentrant_parent():
    plain, model = (nn.Sequential(Stack(dropout=0.5)) for _ in range(2))
    apply_features(plain, slices("0.blocks.{*}"))
    apply_features(model, slices("0.blocks.{*}") | recompute("0", reentrant=True))
    for each in (plain, model):
        torch.manual_seed(1)
        each(states()).backward()
    assert_same(gradients(model), gradients(plain))
