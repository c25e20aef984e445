"""The chunked cross-entropy on its own, against plain PyTorch."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from shardwise.errors import InputError
from shardwise.runtime.features.chunked_loss import chunked_cross_entropy, chunked_token_losses
from shardwise.runtime.peak_memory import peak_memory


def case(shape=(2, 4), width=10, vocab=15, dtype=torch.float32):
    torch.manual_seed(0)
    made = (torch.randn(*shape, width), torch.randn(vocab, width) / width**0.5, torch.randn(vocab))
    labels = torch.randint(vocab, shape)
    labels.view(-1)[::5] = -100
    return [each.to(dtype).requires_grad_() for each in made], labels


def plain(leaves, labels, transform=None):
    logits = functional.linear(*leaves)
    logits = (transform(logits) if transform else logits).float()
    return functional.cross_entropy(logits.flatten(0, -2), labels.view(-1), reduction="none").view_as(labels)


def results(loss, leaves):
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def error(got, exact):
    return (got.double() - exact).norm() / exact.norm()


@pytest.mark.parametrize("rows", [1, 3, 8, 100])
@pytest.mark.parametrize("transform", [None, lambda logits: 2 * torch.tanh(logits / 2)])
def test_a_weighted_sum_matches(rows, transform):
    leaves, labels = case()
    weights = torch.randn(labels.shape)
    got = 3 * chunked_cross_entropy(*leaves, labels, weights, rows, transform)
    assert_close(
        results(got, leaves), results(3 * (plain(leaves, labels, transform) * weights).sum(), leaves)
    )


def test_each_token_gets_its_own_upstream_gradient():
    leaves, labels = case()
    mask = torch.tensor([[1, 0, 2, 0.5], [0, 1, 1, 3]])
    got = (chunked_token_losses(*leaves, labels, 3) * mask).sum()
    assert_close(results(got, leaves), results((plain(leaves, labels) * mask).sum(), leaves))


def test_the_result_does_not_depend_on_the_chunk_size():
    leaves, labels = case((4096,))
    for rows in (32, 4096):
        assert_close(chunked_token_losses(*leaves, labels, rows), plain(leaves, labels))
        mean = chunked_cross_entropy(*leaves, labels, torch.tensor(1 / 4096), rows)
        assert_close(mean, plain(leaves, labels).mean())


@pytest.mark.parametrize("shape", [(2, 4), (0,)])
def test_no_valid_label_gives_a_zero_that_is_attached(shape):
    leaves, labels = case(shape)
    found = results(chunked_cross_entropy(*leaves, labels.fill_(-100)), leaves)
    assert not any(each.any() for each in found)


def test_only_the_needed_products_are_computed():
    (hidden, weight, _), labels = case()

    def products(hidden, weight):
        addmm = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
        with FlopCounterMode(display=False, custom_mapping=addmm) as counter:
            loss = chunked_cross_entropy(hidden, weight, None, labels, chunk_rows=3)
            if loss.requires_grad:
                loss.backward()
        return counter.get_total_flops() / (2 * labels.numel() * weight.numel())

    assert products(hidden, weight) == 3
    assert products(hidden, weight.detach()) == products(hidden.detach(), weight) == 2
    with torch.no_grad():
        assert products(hidden, weight) == 1


def test_bf16_accumulates_in_fp32():
    leaves, labels = case((1024,), dtype=torch.bfloat16)
    wide = [each.detach().float().requires_grad_() for each in leaves]
    got = results(chunked_cross_entropy(*leaves, labels, chunk_rows=2), leaves)
    exact = results(plain(wide, labels).sum(), wide)
    assert [each.dtype for each in got] == [torch.float32, *[torch.bfloat16] * 3]
    assert error(got[0], exact[0]) < 2e-4
    assert max(map(error, got, exact)) < 8e-3  # summing 512 chunks in bf16 is off by 3e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_loss_scale(dtype):
    leaves, labels = case((64,))
    tiny = torch.tensor(2.0**-26)  # below fp16's least number, until the scale lifts it
    with torch.autocast("cpu", dtype):
        loss = chunked_cross_entropy(*leaves, labels, tiny, 16)
    got, exact = results(loss * 2**26, leaves), results(plain(leaves, labels).sum(), leaves)
    assert all(each.dtype == torch.float32 for each in got)
    assert all(1e-6 < each < 1e-2 for each in map(error, got[1:], exact[1:]))


def test_a_second_backward_pass_gives_the_same():
    leaves, labels = case()
    loss = 2 * chunked_cross_entropy(*leaves, labels)
    assert_close(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves))


@pytest.mark.parametrize(("dtype", "bytes_per_logit"), [(torch.float32, 4.5), (torch.bfloat16, 3)])
def test_the_peak_is_one_chunk_and_the_gradients(dtype, bytes_per_logit):
    tokens, rows, width, vocab = 1024, 256, 16, 2048
    (hidden, weight, _), labels = case((tokens,), width, vocab, dtype)
    with peak_memory() as peak:
        chunked_cross_entropy(hidden, weight, None, labels, chunk_rows=rows).backward()
    expected = bytes_per_logit * rows * vocab + 4 * vocab * width + hidden.nbytes
    assert peak.bytes == pytest.approx(expected, rel=0.03)


def test_peak_memory_counts_what_is_alive_at_once():
    older = torch.empty(5000)
    with peak_memory() as peak:
        for _ in range(3):
            pair = older[:1000].clone(), torch.empty(500)
            del pair
    assert peak.bytes == 6000


def test_bad_input_is_refused():
    leaves, labels = case()
    with pytest.raises(InputError, match=r"need integers of shape \(2, 4\)"):
        chunked_cross_entropy(*leaves, labels.T)
    with pytest.raises(InputError, match="at least 1"):
        chunked_cross_entropy(*leaves, labels, chunk_rows=0)
    with pytest.raises(InputError, match="get no gradient"):
        chunked_cross_entropy(*leaves, labels, torch.ones(2, 4, requires_grad=True))
