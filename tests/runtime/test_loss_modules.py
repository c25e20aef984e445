"""The loss features on plain modules: the right loss, or a clear error."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from shardwise.errors import InputError
from shardwise.runtime import apply_features

V = 13
IDS = torch.randint(V, (3, 7), generator=torch.Generator().manual_seed(0))
LABELS = IDS.roll(1, 0).masked_fill(IDS < 3, -100)
CHUNKED = {"enable_chunk_loss": True, "chunkloss_plan": {"chunk_size": 2}}


def flat(logits, labels, **options):
    return cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


def shifted(logits, labels):
    return nn.CrossEntropyLoss()(logits[..., :-1, :].contiguous().view(-1, V), labels[:, 1:].flatten())


def in_place(logits, labels):
    logits /= 3
    logits.tanh_()
    return flat(logits, labels)


def through_a_view(logits, labels):
    logits[:1].mul_(2)
    return flat(logits, labels)


def assigning(logits, labels):
    logits[..., 0] = -9
    return flat(logits, labels)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lm_head = nn.Embedding(V, 8), nn.Linear(8, V)

    def forward(self, ids):
        return self.lm_head(self.embed(ids))


class Scored(Bare):
    def __init__(self, score=flat):
        super().__init__()
        self.score = score

    def forward(self, ids, targets):
        logits = super().forward(ids)
        return logits, self.score(logits, targets)


def outcome(model, loss):
    return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "score",
    [
        flat,
        shifted,
        in_place,
        lambda z, y: cross_entropy(z.transpose(1, 2), y),
        lambda z, y: cross_entropy(z.permute(0, 2, 1).float(), y, reduction="sum") / 5,
        lambda z, y: cross_entropy(z[y >= 0], y[y >= 0]),
        lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
        lambda z, y: flat(z, y, weight=torch.arange(V) / 50),
        lambda z, y: (flat(z, y, reduction="none") * torch.arange(21)).mean(),
        lambda z, y: flat(5 * torch.sigmoid(-z / 2) + torch.arange(V), y),
        lambda z, y: flat(torch.arange(V) * z.clamp(min=-0.5), y),
        lambda z, y: flat(z[..., :9].contiguous(), y.clamp(max=8)),
        lambda z, y: flat(z, y) + 0.3 * shifted(z * 2, y),
    ],
)
def test_what_a_model_does_to_its_logits_is_repeated(score):
    model = Scored(score)
    expected = outcome(model, model(IDS, LABELS)[1])
    apply_features(model, CHUNKED)
    logits, loss = model(IDS, LABELS)
    assert logits is None
    assert_close(outcome(model, loss), expected)


@pytest.mark.parametrize(
    "score",
    [
        through_a_view,
        assigning,
        lambda z, y: flat(z, y) + z.logsumexp(-1).pow(2).mean(),
        lambda z, y: flat(z.log_softmax(-1), y),
        lambda z, y: flat(torch.cat([z, z], -1), y),
        lambda z, y: flat(z * z, y),
        lambda z, y: flat(z**2, y),
        lambda z, y: flat(z * torch.rand(3, 7, 1), y),
        lambda z, y: flat(z * torch.ones((), requires_grad=True), y),
        lambda z, y: flat(z.view(3, V, 7), y),
        lambda z, y: flat(z, y, label_smoothing=0.1),
    ],
)
def test_what_cannot_be_repeated_is_refused(score):
    model = Scored(score)
    apply_features(model, CHUNKED)
    with pytest.raises(InputError, match="chunked loss"):
        model(IDS, LABELS)
    assert model.lm_head(torch.ones(8)).shape == (V,)


@pytest.mark.parametrize("hook", [lambda _, __, out: out * 2, lambda _, __, out: out.mul_(2)])
def test_a_hook_that_changes_the_heads_output_is_refused(hook):
    model = Scored()
    apply_features(model, CHUNKED)
    model.lm_head.register_forward_hook(hook)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(InputError, match="a hook on lm_head"):
            model(IDS, LABELS)


def test_the_heads_hooks_run_once():
    """FSDP gathers the weight in one of them."""
    model, calls = Scored(), []
    model.lm_head.register_forward_pre_hook(lambda *_: calls.append(1))
    apply_features(model, CHUNKED)
    model(IDS, LABELS)
    assert calls == [1]


def test_a_head_with_another_forward_or_no_use_is_refused():
    model = Scored()
    model.spare = nn.Linear(8, V)
    model.lm_head.forward = lambda hidden: 2 * nn.Linear.forward(model.lm_head, hidden)
    with pytest.raises(InputError, match="has been replaced"):
        apply_features(model, CHUNKED)
    apply_features(model, {"enable_chunk_loss": True, "chunkloss_plan": {"apply_module": "spare"}})
    with pytest.raises(InputError, match="never called spare"):
        model(IDS, LABELS)


@pytest.mark.parametrize("block", [CHUNKED, {"loss_cfg": {"loss_type": "default"}}])
def test_a_module_that_returns_logits_takes_labels(block):
    model = Bare().eval()
    logits = model(IDS)
    expected = outcome(model, shifted(logits, LABELS))
    apply_features(model, block)
    assert_close(outcome(model, model(IDS, labels=LABELS).loss), expected)
    assert_close(model(IDS), logits)


@pytest.mark.parametrize("chunks", [CHUNKED, {}])
@pytest.mark.parametrize("score", [flat, shifted])
def test_loss_types_follow_the_models_own_shift(score, chunks):
    model = Scored(score)
    whole = model(IDS, LABELS)[1]
    by_sample = sum(model(IDS[[row]], LABELS[[row]])[1] for row in range(3)) / 3
    with apply_features(model, chunks | {"loss_cfg": {"loss_type": "per_sample_loss"}}):
        assert_close(model(IDS, LABELS)[1], by_sample)
    with apply_features(model, chunks | {"loss_cfg": {"loss_type": "per_token_loss"}}) as applied:
        applied.count_tokens(LABELS.split(2))
        assert_close(
            sum(model(*part)[1] for part in zip(IDS.split(2), LABELS.split(2), strict=True)) / 2, whole
        )


@pytest.mark.parametrize(
    "score",
    [
        lambda z, y: flat(z, y, reduction="sum"),
        lambda z, y: flat(z, y) + shifted(z, y),
        lambda z, y: z.mean(),
    ],
)
def test_a_loss_type_needs_one_plain_cross_entropy(score):
    model = Scored(score)
    apply_features(model, {"loss_cfg": {"loss_type": "default"}})
    with pytest.raises(InputError, match="use loss_type raw"):
        model(IDS, LABELS)
