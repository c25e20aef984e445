"""A layout as the options of a command."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shardwise.report.vision import vision_options
from shardwise.training.estimate import Estimate


def layout_options(result: Estimate) -> Iterator[str]:
    """The options that make `estimate` price this layout."""
    layout, sparse = result.layout, result.model.active_parameters != result.model.parameters
    shown = {
        "tp": True,
        "pp": True,
        "vpp": layout.vpp > 1,
        "cp": layout.cp > 1,
        "cp_mode": layout.cp > 1,
        "ep": sparse,
        "etp": sparse,
        "dispatcher": layout.ep > 1,
        "dp": True,
        "micro_batch": True,
        "zero": True,
        "shard_size": layout.hybrid,
        "sequence_parallel": layout.tp > 1,
        "tp_overlap": layout.tp_overlap,
        "dp_overlap": layout.dp * layout.cp > 1,
        "recompute": layout.recompute != "none",
        "recompute_layers": layout.recompute_layers is not None,
        "chunk_loss": layout.chunk_loss,
        "chunk_size": layout.chunk_loss,
        "activation_offload": layout.activation_offload,
        "chunk_mbs": layout.chunk_mbs is not None,
        "router_aux_loss_coef": layout.router_aux_loss_coef > 0,
        "router_aux_loss_offload": layout.router_aux_loss_offload,
        "schedule": layout.pp > 1,
        "stage_layers": layout.pp > 1,
    }
    for name in (name for name, show in shown.items() if show):
        value, spelt = getattr(layout, name), name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{spelt}" if value else f"--no-{spelt}"
        else:
            yield f"--{spelt}={_runs(value) if isinstance(value, tuple) else value}"
    if result.vision:
        yield from vision_options(result.vision)


def _runs(numbers: Sequence[int]) -> str:
    """1,2,2,2,1 as 1,2x3,1."""
    runs = ((number, len(list(same))) for number, same in groupby(numbers))
    return ",".join(
        f"{number}x{times}" if times > 2 else ",".join([str(number)] * times) for number, times in runs
    )
