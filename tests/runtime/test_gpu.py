"""The stream code, on a real accelerator."""

import pytest
import torch

from shardwise.runtime import apply_features
from shardwise.runtime.features.host_copies import HostCopies
from tests.runtime.blocks import (
    CHUNK_LOSS,
    Stack,
    offload,
    recompute,
    relative_error,
    states,
    train,
    wrappers,
)
from tests.runtime.tiny import MODELS, gradients, tiny_batch, tiny_model

DEVICE = torch.accelerator.current_accelerator(check_available=True)
ELEMENTS = 2**24  # enough that a copy takes far longer than a kernel that overwrites its source
BLOCKS = "blocks.{*}"

pytestmark = pytest.mark.skipif(
    DEVICE is None or DEVICE.type == "mps", reason="there is no accelerator with streams"
)


def keep_busy():
    """Queue enough work that the host runs ahead of the device."""
    square = torch.ones(4096, 4096, device=DEVICE)
    for _ in range(20):
        square @ square


def filled(value):
    return torch.full((ELEMENTS,), float(value), device=DEVICE)


def allocated_bytes():
    torch.accelerator.synchronize()
    return torch.accelerator.memory_allocated()


def test_a_copy_is_pinned_and_leaves_the_current_stream_alone():
    stream, tensor = torch.accelerator.current_stream(), torch.randn(64, 32, device=DEVICE).t()
    copy = HostCopies().send(tensor)
    assert copy._host.is_pinned()
    assert torch.equal(copy.fetch(), tensor)
    assert torch.accelerator.current_stream() == stream


@pytest.mark.parametrize("attempt", range(2))  # the first allocations of pinned memory stall the host
def test_copies_wait_for_their_sources_and_outlive_them(attempt):
    copies, sent = HostCopies(), []
    keep_busy()
    for value in range(8):
        sent.append(copies.send(filled(value + attempt)))
        filled(-1)  # takes any memory that was freed too soon
    right = [(copy.fetch() == value + attempt).all() for value, copy in enumerate(sent)]
    assert torch.stack(right).all()


def test_a_dropped_prefetch_does_not_write_to_reused_memory():
    copies = HostCopies()
    for _ in range(3):
        copy = copies.send(filled(1))
        keep_busy()
        copy.prefetch()
        del copy
        later = [filled(2) for _ in range(4)]
        torch.accelerator.synchronize()
        assert all((tensor == 2).all() for tensor in later)


def test_a_fetch_on_another_stream_waits_too():
    copy, other = HostCopies().send(filled(3)), torch.Stream(DEVICE)
    keep_busy()
    copy.prefetch()
    with other:
        right = (copy.fetch() == 3).all()
    filled(-1)
    torch.accelerator.synchronize()
    assert right


@pytest.mark.parametrize("reentrant", [False, True])
def test_offload_frees_the_device_and_keeps_the_gradients(reentrant):
    def run(block):
        model, hidden = Stack(depth=12, width=256, dropout=0.1).to(DEVICE), states(8, 2048, 256).detach()
        apply_features(model, recompute(BLOCKS, reentrant) | block)
        torch.manual_seed(1)
        start = allocated_bytes()
        losses = [model(hidden.to(DEVICE)) for _ in range(2)]
        inputs_held = (allocated_bytes() - start) / hidden.nbytes
        for loss in losses:
            loss.backward()
        return inputs_held, gradients(model)

    run({})  # so that the matrix library's workspace is not counted
    (plain_held, expected), (held, actual) = run({}), run(offload(BLOCKS))
    assert plain_held >= 24 and held < 5
    assert relative_error(actual, expected) < 1e-5


def test_forwards_with_no_backward_do_not_pile_up():
    model, hidden = Stack(width=256).to(DEVICE), states(4, 512, 256).to(DEVICE)
    apply_features(model, wrappers(BLOCKS))
    held = []
    for _ in range(4):
        model(hidden)
        held.append(allocated_bytes())
    assert held[1] == held[2] == held[3]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_all_features_match_the_plain_model(kind, reentrant):
    batches = [{key: value.to(DEVICE) for key, value in tiny_batch(seed).items()} for seed in range(3)]
    block, changes = wrappers(reentrant=reentrant) | CHUNK_LOSS, {}
    if kind == "qwen3_moe":
        block["loss_cfg"] = {"router_aux_loss_coef": 0.5, "router_aux_loss_offload": True}
        changes = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    plain, model = tiny_model(kind, **changes).to(DEVICE), tiny_model(kind).to(DEVICE)
    apply_features(model, block)
    for actual, expected in zip(train(model, batches), train(plain, batches), strict=True):
        assert relative_error(actual, expected) < 1e-3
