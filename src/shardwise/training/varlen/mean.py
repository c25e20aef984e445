"""The costs of a mean micro-batch, from those at several lengths."""

from dataclasses import replace

from shardwise.training.cost.cost import Cost
from shardwise.training.cost.layers import LayerCosts


def mean_costs(costs: list[LayerCosts], shares: list[float], memory: LayerCosts) -> LayerCosts:
    """Its times are the means by these shares, and its sizes are those of `memory`."""
    kinds = [
        _mean([each.kinds[kind] for each in costs], shares, own) for kind, own in enumerate(memory.kinds)
    ]
    sent_bytes = 0.0
    for at, each in enumerate(costs):
        sent_bytes += shares[at] * each.boundary_bytes
    return replace(
        memory,
        kinds=tuple(kinds),
        first=_mean([each.first for each in costs], shares, memory.first),
        last=_mean([each.last for each in costs], shares, memory.last),
        boundary_bytes=sent_bytes,
    )


def _mean(costs: list[Cost], shares: list[float], memory: Cost) -> Cost:
    mean = Cost().plus_shares(memory, 0.0, 1.0, 1.0)
    for at, each in enumerate(costs):
        mean = mean.plus_shares(each, shares[at], 0.0, 0.0)
    return mean
