"""Attention for layers that hold a part of the sequence: all-to-all context parallelism, and its own masks.

transformers would size a mask by the tokens that a rank holds between layers. Padding is always on the
right, so the causal mask, with the layer's window, is all that is needed.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from shardwise.runtime.trainer.exchanges import trade

_NAME = "shardwise"


def attend_across(model: Any, layers: list[nn.Module], cp: DeviceMesh, eager: bool) -> None:
    AttentionInterface.register(_NAME, _attend)
    model.config._attn_implementation = _NAME
    for layer in layers:
        vars(layer.self_attn)["_across"] = (cp, eager)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any = None, **options: Any) -> Any:
    """The tensors are [batch, heads, sequence, width], and the result has heads after the sequence."""
    cp, eager = module._across
    if cp.size() > 1:
        query, key, value = (_swap(each, cp) for each in (query, key, value))
    places, mask = torch.arange(query.shape[2], device=query.device), None
    window = options.get("sliding_window") or len(places)
    if eager or window < len(places):
        back = places[:, None] - places
        mask = query.new_zeros(1, 1, *back.shape).masked_fill_((back < 0) | (back >= window), -torch.inf)
    attend = sys.modules[type(module).__module__].eager_attention_forward if eager else sdpa_attention_forward
    options.pop("attention_mask", None)
    output = attend(module, query, key, value, mask, **options)[0]
    return _swap(output, cp) if cp.size() > 1 else output, None


def _swap(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Give out dimension 1 among the ranks, and collect all of dimension 2."""
    each = [1] * mesh.size()
    parts = trade(tensor.unflatten(1, (mesh.size(), -1)).movedim(1, 0), mesh, each, each)
    return parts.movedim(0, 2).flatten(2, 3)
