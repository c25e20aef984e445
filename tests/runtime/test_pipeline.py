"""Variable-length pipelines on real ranks, against one process."""

import copy
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional

from shardwise.errors import InputError
from shardwise.runtime import VariableLengthPipeline
from tests.runtime.ranks import run_on_ranks

HIDDEN, VOCABULARY, COUNT = 6, 11, 8
SCHEDULES = [
    "GPipe",
    "1F1B",
    "Interleaved1F1B",
    "InterleavedZeroBubble",
    "ZBVZeroBubble",
    "DualPipeV",
]
WAYS = ["told", "sent once", "announced"]
CASES = [
    *itertools.product(SCHEDULES, ["told", "announced"]),
    ("1F1B", "sent once"),
    ("DualPipeV", "sent once"),
]
SIDE_BY_SIDE = [
    ("1F1B", "subgroup"),
    ("Interleaved1F1B", "subgroup"),
    ("1F1B", "fsdp"),
    ("Interleaved1F1B", "fsdp that reshards"),
    ("ZBVZeroBubble", "fsdp"),
    ("DualPipeV", "fsdp that reshards"),
]
LENGTHS = [[5, HIDDEN, 2, 9, 1, 7, 3, 4], [12, 2, 8, 3, HIDDEN, 1, 15, 2]]


class Toy(nn.Module):
    """Hands on hidden states, a mask, a summary with no sequence dimension, a constant and a scalar."""

    def __init__(self, first, last):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN) if first else None
        self.layer = nn.Linear(HIDDEN, HIDDEN)
        self.gain = nn.Parameter(torch.rand(()).reshape(1) + 0.5)
        self.head = nn.Linear(HIDDEN, VOCABULARY) if last else None

    def forward(self, hidden, mask, summary=0.0, constant=None, scalar=1.0, *, shift):
        if self.embedding:
            hidden, constant = self.embedding(hidden), mask[:, None, :, None].double()
        hidden = (
            hidden + torch.tanh(self.layer(hidden.cumsum(1) + summary) + shift) * mask[..., None] * scalar
        )
        if self.head:
            return self.head(hidden + constant[:, 0].float()) * self.gain
        strided = hidden.transpose(0, 1).contiguous().transpose(0, 1)
        return strided, mask, hidden.mean(1, keepdim=True), constant, self.gain.sum()


def describe(stage, ids, mask):
    rows, length = ids.shape
    sizes = [(rows, length, HIDDEN), (rows, 1, HIDDEN), ()]
    hidden, summary, scalar = (torch.empty(size, device="meta", requires_grad=True) for size in sizes)
    return hidden, mask, summary, torch.empty(rows, 1, length, 1, dtype=torch.float64), scalar


def summed_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def mean_loss(logits, labels):
    return summed_loss(logits, labels) / (labels != -100).sum()


def make_batch(lengths, seed=0):
    """Its third micro-batch has no valid target."""
    torch.manual_seed(seed)
    sizes = [(1 + index % 3, length) for index, length in enumerate(lengths)]
    inputs = [(torch.randint(VOCABULARY, size), torch.rand(size) < 0.8) for size in sizes]
    targets = [torch.randint(VOCABULARY, size).masked_fill(torch.rand(size) < 0.2, -100) for size in sizes]
    targets[2].fill_(-100)
    return inputs, targets, [{"shift": index / 10} for index in range(len(sizes))]


def valid(targets):
    return sum(int((each != -100).sum()) for each in targets)


def plain_loss(modules, inputs, targets, kwargs):
    total = 0
    for values, labels, given in zip(inputs, targets, kwargs, strict=True):
        for module in modules:
            values = module(*values, **given)
        total = total + summed_loss(values, labels)
    return total / valid(targets)


def build(name, group=None, loss_fn=mean_loss, prepare=lambda module: None, **options):
    """The whole model, this rank's copies of its stages, and their schedule."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    single, folded = name in ("GPipe", "1F1B"), name in ("ZBVZeroBubble", "DualPipeV")
    count = ranks if single else 2 * ranks
    torch.manual_seed(1)
    whole = [Toy(index == 0, index == count - 1) for index in range(count)]
    places = [rank] if single else [rank, count - 1 - rank if folded else rank + ranks]
    own = {place: copy.deepcopy(whole[place]) for place in places}
    for module in own.values():
        prepare(module)
    stages = [pipelining.PipelineStage(own[at], at, count, torch.device("cpu"), group=group) for at in own]
    kind = getattr(pipelining, f"Schedule{name}")
    return whole, own, kind(stages[0] if single else stages, COUNT, loss_fn=loss_fn, **options)


def gradients(modules, places):
    found = [weight.grad for place in places for weight in modules[place].parameters()]
    return torch.cat(
        [(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in found]
    )


def compare(name, way, group=None, seed=0, **options):
    """Ours and one process's: the losses and summed gradients of two steps, with an evaluation between."""
    whole, own, schedule = build(name, group, **options)
    pipeline = VariableLengthPipeline(schedule, shape_fn=describe if way == "sent once" else None)
    ours, plain = [], []
    for lengths, training in [(LENGTHS[0], True), (LENGTHS[0][::-1], False), (LENGTHS[1], True)]:
        inputs, targets, kwargs = make_batch(lengths, seed)
        with torch.set_grad_enabled(training):
            loss = pipeline.step(
                inputs if 0 in own else None,
                targets if len(whole) - 1 in own else None,
                kwargs=kwargs,
                shapes=[describe(0, *each) for each in inputs] if way == "told" else None,
            )
            expected = plain_loss(whole, inputs, targets, kwargs)
        if training:
            expected.backward()
        ours.append([loss, gradients(own, own)])
        plain.append([expected.detach(), gradients(whole, own)])
    return ours, plain


def blocking(post):
    """As on NCCL at its worst, nothing proceeds until the other rank takes part."""

    def call(*args, **kwargs):
        post(*args, **kwargs).wait()

    return call


def every_schedule():
    found = {case: compare(*case) for case in CASES if case[1] != "announced"}
    with mock.patch.multiple(dist, isend=blocking(dist.isend), irecv=blocking(dist.irecv)):
        return found | {case: compare(*case) for case in CASES if case not in found}


def sharded(name, mesh, reshard):
    """Two replicas with their own data, whose losses are shares of the step's. Also counts reductions."""
    batches = [make_batch(lengths, seed) for seed, lengths in enumerate(LENGTHS)]
    joined = [first + second for first, second in zip(*batches, strict=True)]
    reductions = []

    def shard(module):
        for unit in (module.layer, module):
            fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=reshard)
            unit.set_all_reduce_hook(lambda _: reductions.append(1))

    def share(logits, labels):
        return summed_loss(logits, labels) * 2 / valid(joined[1])

    whole, own, schedule = build(name, mesh["pp"].get_group(), share, shard)
    pipeline = VariableLengthPipeline(schedule, weigh_by_tokens=False)
    inputs, targets, kwargs = batches[mesh["dp"].get_local_rank()]
    for training in (False, True, True, False):
        with torch.set_grad_enabled(training):
            loss = pipeline.step(inputs, targets, kwargs=kwargs)
    dist.all_reduce(loss, group=mesh["dp"].get_group())
    expected = 2 * plain_loss(whole, *joined)
    expected.backward()
    steps, units = 2, 2 * len(own)
    return [loss, gradients(own, own), len(reductions)], [
        expected.detach(),
        gradients(whole, own),
        steps * units,
    ]


def count_messages(way):
    _, _, schedule = build("1F1B")
    pipeline = VariableLengthPipeline(schedule, shape_fn=describe if way == "sent once" else None)
    inputs, targets, kwargs = make_batch(LENGTHS[0])
    shapes = [describe(0, *each) for each in inputs] if way == "told" else None
    with mock.patch.object(dist, "isend", wraps=dist.isend) as send:
        pipeline.step(inputs, targets, kwargs=kwargs, shapes=shapes)
    return sum(call.args[0].dtype == torch.int64 for call in send.call_args_list)


def most_held():
    """The most hidden states and gradients of them, sent or received, that were alive at once."""
    inputs, targets, kwargs = make_batch([5] * COUNT)
    storages, counts = [], []

    def watched(post):
        def call(tensor, **given):
            if tensor.shape[1:] == (5, HIDDEN):
                storages.append(weakref.ref(tensor.untyped_storage()))
                counts.append(sum(each() is not None for each in storages))
            return post(tensor, **given)

        return call

    pipeline = VariableLengthPipeline(build("1F1B")[2])
    with mock.patch.multiple(dist, isend=watched(dist.isend), irecv=watched(dist.irecv)):
        pipeline.step(inputs, targets, kwargs=kwargs)
    return len(storages), max(counts), sum(each() is not None for each in storages)


def told_differently():
    """The second rank expects the same bytes in another shape, which no transport can notice."""
    module = nn.Linear(4, 4) if dist.get_rank() == 0 else nn.Tanh()
    stage = pipelining.PipelineStage(module, dist.get_rank(), 2, torch.device("cpu"))
    pipeline = VariableLengthPipeline(pipelining.ScheduleGPipe(stage, 1, loss_fn=lambda out, _: out.sum()))
    shape = torch.empty((3, 2, 4) if dist.get_rank() else (2, 3, 4), requires_grad=True)
    try:
        pipeline.step([torch.ones(2, 3, 4)], tokens=[1], shapes=[shape])
    except InputError as error:
        return str(error)
    return "no error"


def on_two_ranks():
    return every_schedule() | {
        "looped": compare("LoopedBFS", "told"),
        "unscaled": compare("1F1B", "told", scale_grads=False),
        "messages": [count_messages(way) for way in WAYS],
        "held": most_held(),
        "told differently": told_differently(),
    }


def on_four_ranks():
    found = every_schedule()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    for name, setting in SIDE_BY_SIDE:
        if setting == "subgroup":
            found[name, setting] = compare(
                name, "sent once", mesh["pp"].get_group(), mesh["dp"].get_local_rank()
            )
        else:
            found[name, setting] = sharded(name, mesh, reshard=setting != "fsdp")
    return found


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return run_on_ranks(on_two_ranks, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return run_on_ranks(on_four_ranks, tmp_path_factory.mktemp("four"), ranks=4)


def assert_matches(ranks, case):
    for found in ranks:
        torch.testing.assert_close(*found[case], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
@pytest.mark.parametrize("ranks", ["two", "four"])
def test_losses_and_gradients_match_one_process(request, ranks, case):
    assert_matches(request.getfixturevalue(ranks), case)


@pytest.mark.parametrize("case", SIDE_BY_SIDE, ids=" ".join)
def test_two_pipelines_side_by_side(four, case):
    assert_matches(four, case)


@pytest.mark.parametrize("case", ["looped", "unscaled"])
def test_other_schedules_match_too(two, case):
    assert_matches(two, case)


def test_shapes_are_sent_no_more_than_needed(two):
    assert [found["messages"] for found in two] == [[0, 2, COUNT], [0, 0, 0]]


def test_only_the_micro_batches_in_flight_are_held(two):
    for found in two:
        seen, most, left = found["held"]
        assert (seen, left) == (2 * COUNT, 0)
        assert most <= 4


def test_ranks_that_were_told_different_shapes_all_say_so(two):
    assert all("were given different shapes" in found["told differently"] for found in two)
