"""Features blocks, a plain model to put them on, and ways to compare runs."""

import torch
from torch import nn

LAYER_PATTERN = "model.layers.{*}"
ROW_ARGUMENTS = ["attention_mask", "position_ids", "position_embeddings"]


def recompute(pattern=LAYER_PATTERN, reentrant=False):
    return {"recompute": True, "recompute_plan": {"apply_modules": pattern, "use_reentrant": reentrant}}


def offload(pattern=LAYER_PATTERN):
    return {"enable_activation_offload": True, "activation_offload_plan": {"apply_modules": pattern}}


def slices(pattern=LAYER_PATTERN, **plan):
    plan = {"apply_modules": pattern, "chunk_mbs": 2, "chunk_kwarg_names": ROW_ARGUMENTS} | plan
    return {"enable_chunk_mbs": True, "chunkmbs_plan": plan}


def wrappers(pattern=LAYER_PATTERN, reentrant=False):
    return recompute(pattern, reentrant) | offload(pattern) | slices(pattern)


CHUNK_LOSS = {"enable_chunk_loss": True, "chunkloss_plan": {"chunk_size": 4}}
DYNAMIC_CHUNK_LOSS = {"enable_dynamic_chunk_loss": True, "chunkloss_plan": {"total_chunk_size": 24}}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)
        self.rows = []  # of each call

    def forward(self, hidden):
        self.rows.append(len(hidden))
        return hidden + self.down(self.dropout(self.up(hidden).tanh()))


class Stack(nn.Module):
    def __init__(self, depth=4, width=8, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.square().mean()


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 8))
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self.weight, *args, **kwargs)


def holder(function):
    """A model whose one module, `part`, is `function(weight, ...)`."""
    return nn.ModuleDict({"part": Lambda(function)})


def states(*shape, seed=0):
    return torch.randn(shape or (5, 6, 8), generator=torch.Generator().manual_seed(seed)).requires_grad_()


def train(model, batches, **arguments):
    """Each optimizer step's loss and gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    steps = []
    for batch in batches:
        loss = model(**batch, **arguments).loss
        loss.backward()
        steps.append({"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()})
        optimizer.step()
        optimizer.zero_grad()
    return steps


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6)


def relative_error(actual, expected):
    """The worst, over named tensors, of the error's norm as a share of the tensor's."""
    assert actual.keys() == expected.keys()
    errors = [
        (actual[key] - value).float().norm() / (value.norm() + 1e-12) for key, value in expected.items()
    ]
    return float(torch.stack(errors).max())
