"""What one process can show of the pipeline: its errors, its order, and its hold on PyTorch's internals."""

import copy
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from shardwise.errors import InputError
from shardwise.runtime import VariableLengthPipeline
from shardwise.runtime.pipeline.internals import read_schedule
from shardwise.runtime.pipeline.order import Action, Kind, Transfer, one_stage_orders, program
from shardwise.runtime.pipeline.split_backward import backward_input

INPUTS = [torch.ones(3, 4), torch.ones(5, 4)]
TARGETS = [torch.zeros(3, dtype=torch.long), torch.ones(5, dtype=torch.long)]


@pytest.fixture(autouse=True, scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def schedule_of(modules=None, loss_fn=nn.functional.cross_entropy, kind="Interleaved1F1B", **options):
    modules = modules or [nn.Linear(4, 4), nn.Linear(4, 2)]
    cpu = torch.device("cpu")
    stages = [pipelining.PipelineStage(module, at, 2, cpu, **options) for at, module in enumerate(modules)]
    return getattr(pipelining, f"Schedule{kind}")(stages, 2, loss_fn=loss_fn)


def described(*sizes, **options):
    return [torch.empty(size, device="meta", **{"requires_grad": True} | options) for size in sizes]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": INPUTS[:1]}, "inputs must be a list with an entry for each of 2 micro-batches; got 1"),
        ({"inputs": torch.ones(2, 4)}, "got a Tensor"),
        ({"inputs": None}, "needs inputs"),
        ({"targets": None}, "needs targets or tokens"),
        ({"targets": INPUTS}, "integer tensors; give tokens"),
        ({"tokens": [3, -1]}, "not negative"),
        ({"tokens": [3, float("nan")]}, "finite"),
        ({"kwargs": {"a": 1, "b": 2}}, "got a dict"),
        ({"kwargs": [1, 2]}, "a dict for each"),
        ({"shapes": [(3, 4), (5, 4)]}, "Each of shapes must be a plain tensor"),
        ({"shapes": described((3, 4), (4, 5))}, r"returned \(\[5, 4\].* micro-batch 1.* expects \(\[4, 5\]"),
        ({"shapes": described((3, 4), (5, 4), dtype=torch.bfloat16)}, "expects .*bfloat16"),
        ({"shapes": described((3, 4), (5, 4), requires_grad=False)}, r"with requires_grad\) for"),
        ({"shapes": [described((3, 4), (3, 4))] * 2}, "Correct shapes or shape_fn"),
    ],
)
def test_bad_steps_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        VariableLengthPipeline(schedule_of()).step(**{"inputs": INPUTS, "targets": TARGETS} | arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(1, 1), "takes a schedule"),
        (lambda: schedule_of(loss_fn=None), "no loss_fn"),
        (lambda: schedule_of(loss_fn=lambda out, _: out), r"one number; got shape \[3, 2\]"),
        (lambda: schedule_of(dw_builder=lambda: print), "dw_builder"),
        (lambda: schedule_of([nn.parallel.DistributedDataParallel(nn.Linear(4, 4))] * 2), "use fully_shard"),
        (lambda: schedule_of([nn.LSTM(4, 4), nn.Linear(4, 2)]), "output of stage 0 must be a plain tensor"),
    ],
)
def test_bad_schedules_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        VariableLengthPipeline(make()).step(INPUTS, TARGETS)


def test_shares_take_no_tokens():
    with pytest.raises(InputError, match="no meaning"):
        VariableLengthPipeline(schedule_of(), weigh_by_tokens=False).step(INPUTS, TARGETS, tokens=[1, 1])


def test_given_tokens_weigh_the_loss_after_a_frozen_stage_and_a_refused_step():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    plain, pipeline = copy.deepcopy(model), VariableLengthPipeline(schedule_of(list(model)))
    with pytest.raises(InputError):
        pipeline.step(INPUTS, TARGETS, shapes=described((1,), (1,)))
    means = [nn.functional.cross_entropy(plain(x), y) for x, y in zip(INPUTS, TARGETS, strict=True)]
    expected = 0.9 * means[0] + 0.1 * means[1]
    expected.backward()
    for shapes in (None, described((3, 4), (5, 4))):
        model.zero_grad()
        torch.testing.assert_close(pipeline.step(INPUTS, TARGETS, tokens=[9, 1], shapes=shapes), expected)
        torch.testing.assert_close(model[1].weight.grad, plain[1].weight.grad)


def test_a_step_with_no_valid_target_has_zero_loss_and_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    ignored = [torch.full_like(each, -100) for each in TARGETS]
    assert VariableLengthPipeline(schedule_of(list(model))).step(INPUTS, ignored) == 0
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("kind", ["InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"])
def test_deferred_gradients_add_up_in_fsdps_reduce_dtype(kind):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), [torch.randn_like(x) for x in INPUTS]
    found = []
    for each in (kind, "Interleaved1F1B"):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        modules = [fully_shard(module, mp_policy=policy) for module in copy.deepcopy(model)]
        VariableLengthPipeline(schedule_of(modules, kind=each)).step(inputs, TARGETS)
        found.append([weight.grad.to_local() for module in modules for weight in module.parameters()])
    torch.testing.assert_close(*found)


def test_weights_that_only_ever_wait_are_reduced_with_the_rest():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    modules = [fully_shard(nn.Linear(4, 4), mp_policy=policy) for _ in range(2)]
    schedule = schedule_of(modules, kind="ZBVZeroBubble")
    schedule.pipeline_order[0] = sorted(
        filter(None, schedule.pipeline_order[0]), key=lambda each: "W" in str(each)
    )
    VariableLengthPipeline(schedule).step(INPUTS, TARGETS)
    assert modules[1].weight.grad.to_local().any()


def test_pytorch_has_the_internals_that_are_read():
    read = read_schedule(schedule_of(kind="ZBVZeroBubble"))
    assert (read.micro_batches, read.loss_fn, list(read.stages)) == (2, nn.functional.cross_entropy, [0, 1])
    kinds = (Kind.FORWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT)
    assert set(read.orders[0]) == {
        Action(kind, at, index) for kind in kinds for at in (0, 1) for index in (0, 1)
    }


@pytest.mark.parametrize("name", ["_stages", "_n_microbatches", "_loss_fn", "pipeline_order"])
def test_a_pytorch_without_them_is_refused(name):
    schedule = schedule_of()
    delattr(schedule, name)
    with pytest.raises(InputError, match=f"cannot read the schedules of PyTorch .*{name}"):
        VariableLengthPipeline(schedule)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("alternate", [True, False])
@pytest.mark.parametrize(("ranks", "count"), [(2, 2), (3, 7), (16, 40)])
def test_blocking_transfers_pair_up_in_order(ranks, count, alternate, training):
    orders = one_stage_orders(ranks, count, alternate)
    queues = [
        deque(each for each in program(orders, rank, training) if isinstance(each, Transfer))
        for rank in orders
    ]
    done = 0
    while ready := [
        rank
        for rank in range(ranks - 1)
        if queues[rank] and queues[rank + 1] and queues[rank][0] == queues[rank + 1][0]
    ]:
        queues[ready[0]].popleft()
        queues[ready[0] + 1].popleft()
        done += 1
    assert done == (ranks - 1) * count * (1 + training)


def test_a_schedule_that_cannot_finish_is_refused():
    orders = dict(one_stage_orders(2, 2, alternate=False)) | {0: one_stage_orders(1, 2, alternate=True)[0]}
    with pytest.raises(InputError, match="wait for each other"):
        program(orders, 0, training=True)


def autocast(a, b, x):
    with torch.autocast("cpu"):
        return b(a(x))


@pytest.mark.parametrize(
    ("compute", "waiting"),
    [
        (lambda a, b, x: b(a(x).tanh()), {"0.weight", "1.weight"}),
        (autocast, {"0.weight", "1.weight"}),
        (lambda a, b, x: a(b(a(x))), {"1.weight"}),
        (lambda a, b, x: b(a(x)) + b.weight.sum(), {"0.weight"}),
        (lambda a, b, x: a(x.detach()) + b(x), {"1.weight"}),
        (lambda a, b, x: b(checkpoint(a, x, use_reentrant=False)), {"1.weight"}),
        (lambda a, b, x: b(checkpoint(a, x, use_reentrant=True)), set()),
    ],
    ids=["plain", "autocast", "used twice", "used outside", "off the path", "recomputed", "reentrant"],
)
def test_a_split_backward_pass_defers_linear_weights_and_loses_nothing(compute, waiting):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    plain, x = copy.deepcopy(model), torch.randn(2, 3, 4, requires_grad=True)
    plain_x, output = x.detach().requires_grad_(), compute(*model, x)
    seed = torch.randn_like(output)
    compute(*plain, plain_x).backward(seed)

    finish = backward_input([output], [seed], model.parameters())
    torch.testing.assert_close(x.grad, plain_x.grad)
    assert {name for name, weight in model.named_parameters() if weight.grad is None} == waiting
    finish()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))
