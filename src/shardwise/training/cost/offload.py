"""Moving saved activations to the host, as Megatron and MindSpeed do. `memory_features.py` has FSDP's way.

- Megatron's `--cpu-offloading-num-layers` sends all that some layers save, behind the other layers' passes.
- Its `--fine-grained-activation-offloading` sends what the named modules save, behind one layer's passes.
- MindSpeed's `--swap-attention` sends what attention saves, behind the layer's forward and the backward of
  its MLP. The layers that `full` applies to then offload their attention and recompute only their MLP.

MTP layers keep their activations on the device. The rules follow Megatron-LM at d98e8a64dd, MindSpeed at
028de58c and Transformer Engine at 00382b96.
"""

from collections.abc import Sequence

from shardwise.models.layer import Layer
from shardwise.models.operators import Operator, Split
from shardwise.training.config.layout import Layout
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import Offload, Sent


def offloaded_modules(cost_model: CostModel, layout: Layout) -> Sequence[str]:
    """Empty where whole layers are offloaded."""
    return layout.offload_modules or cost_model.job.framework.offloaded_modules


def without_layers(cost_model: CostModel, layout: Layout, cost: Cost) -> tuple[Cost, Offload]:
    """Transformer Engine sends all that the first layers save. Every layer is given its share of that.

    The copies have the rest of each pass to hide in, unless the device has room for only one layer.
    """
    layers = len(cost_model.job.model.layers)
    sent = min(layers if layout.offload_layers is None else layout.offload_layers, layers - 1)
    window = (layers - 1) / layers if sent < layers - 1 else 0
    plain, selective = (
        _sent(cost_model, kept_bytes * sent / layers, window * cost.forward_s, window * cost.backward_s)
        for kept_bytes in (cost.saved_bytes, cost.selective_bytes)
    )
    return _left(cost, Offload(plain, selective, Sent(), plain))


def without_modules(
    cost_model: CostModel, layout: Layout, split: Split, layer: Layer, blocks: Sequence[BlockCost], cost: Cost
) -> tuple[Cost, Offload]:
    """Each layer sends what its offloaded modules save, unless recompute has freed it."""
    job = cost_model.job
    modules, operators = offloaded_modules(cost_model, layout), layer.operators(job.model.backbone, split)
    recomputed = job.recomputed_modules(layout)
    chosen = [each for each in operators if each.offloaded_by in modules]
    sent_bytes = _saved_bytes(chosen)
    selective_bytes = _saved_bytes([each for each in chosen if not each.is_freed(recomputed)])
    if not job.framework.offload_replaces_recompute:
        plain, selective = (
            _sent(cost_model, size, cost.forward_s, cost.backward_s) for size in (sent_bytes, selective_bytes)
        )
        return _left(cost, Offload(plain, selective, Sent(), plain, sent_bytes))

    # A layer's copies return only once its own backward starts, so its MLP alone can hide them.
    mlps = {block.module: own for block, own in zip(layer.blocks, blocks, strict=True) if block.module}
    share = sum(each.forward_s for each in mlps.values()) / sum(each.forward_s for each in blocks)
    redone_s, window_s = share * cost.forward_s, share * cost.backward_s
    offload = Offload(
        none=_sent(cost_model, sent_bytes, cost.forward_s, window_s),
        selective=_sent(cost_model, selective_bytes, cost.forward_s, window_s),
        full=_sent(cost_model, sent_bytes, cost.forward_s, window_s + redone_s),
        passed_over=Sent(),
        working_bytes=sent_bytes,
    )
    freed_bytes = _saved_bytes([each for each in operators if each.is_freed(mlps)])
    return _left(cost.but(full_s=redone_s, full_bytes=cost.saved_bytes - freed_bytes), offload)


def _saved_bytes(operators: Sequence[Operator]) -> float:
    return sum(each.saved_bytes for each in operators)


def copy_s(cost_model: CostModel, size_bytes: float) -> float:
    """To the host, or back."""
    link_bytes_per_s = cost_model.job.cluster.device.host_gb_per_s * 1e9
    return size_bytes / (link_bytes_per_s * cost_model.constants.host_link_efficiency)


def _sent(cost_model: CostModel, size_bytes: float, forward_s: float, backward_s: float) -> Sent:
    """A copy out and a copy back, given the compute that can hide each."""
    one_s = copy_s(cost_model, size_bytes)
    return Sent(size_bytes, sum(cost_model.exposed_s(one_s, each) for each in (forward_s, backward_s)))


def _left(cost: Cost, offload: Offload) -> tuple[Cost, Offload]:
    """The layer with only the bytes that stay on the device."""
    left = cost.but(
        saved_bytes=cost.saved_bytes - offload.none.host_bytes,
        selective_bytes=cost.selective_bytes - offload.selective.host_bytes,
        full_bytes=cost.full_bytes - offload.full.host_bytes,
    )
    return left, offload
