"""The cost of one branch of a layer, which is a block with its norms, under any parallel config.

A search prices thousands of configs. So a block is priced in parts, and each part is cached on only what it
depends on. No part depends on the modules that are recomputed, and only the routed operators on ep and etp.
"""

import math
from collections.abc import Collection
from functools import lru_cache

from shardwise.models.layer import Layer
from shardwise.models.operators import Operator, Split
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import Scope
from shardwise.training.cost.adapted import adapted
from shardwise.training.cost.block_cost import BlockCost
from shardwise.training.cost.blocks import Part, joined, price_part
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.routing import routing_cost

# These reach a block only through its `Split`, so they are left out of the cache keys.
SIZES = ("micro_batch", "tp", "cp", "ep", "etp", "sequence_parallel")
ROUTED = Scope("job", "layers", "experts", less=(*SIZES, "cp_mode", "tp_overlap", "recompute_modules"))
_UNREAD = (*SIZES, "cuda_graphs", "recompute_modules")
_MIXING, _TOKENWISE = Scope("job", "layers", less=_UNREAD), Scope("job", "layers", less=(*_UNREAD, "cp_mode"))


class BranchModel:
    """The unrouted operators of an MoE block are priced at ep and etp 1."""

    def __init__(self, cost_model: CostModel, branch: Layer) -> None:
        (self.block,), self.moe = branch.blocks, branch.routed
        self._cost_model = cost_model
        self._operators = lru_cache(maxsize=512)(
            lambda split: branch.operators(cost_model.job.model.backbone, split)
        )
        self._mixes_tokens = self.block.mixes_tokens
        self._unrouted = (_MIXING if self._mixes_tokens else _TOKENWISE).memoize(self._price_unrouted)
        self._routed = ROUTED.memoize(self._price_routed)

    def cost(self, layout: Layout, split: Split, modules: Collection[str]) -> BlockCost:
        """Selective recompute takes these `modules`."""
        parts = self.unrouted(layout, split)
        if not self.moe:
            return joined(layout, modules, parts)
        routed, routing = self.routed(layout, own_split(split))
        return joined(layout, modules, [parts[0], routed, parts[1]], routing)

    def unrouted(self, layout: Layout, split: Split) -> list[Part]:
        """All of its operators; or those before the routed ones, and those after.

        Only a block that mixes tokens depends on how they are divided into sequences.
        """
        if self._mixes_tokens:
            return self._unrouted(layout, split.resized(split.batch, split.seq_len, split.cp))
        return self._unrouted(layout, split.resized(1, math.ceil(split.tokens), 1))

    def routed(self, layout: Layout, split: Split) -> tuple[Part, BlockCost]:
        """The routed operators, and their traffic. `split` is one that `own_split` gives."""
        return self._routed(layout, split)

    def _runs(self, layout: Layout, split: Split) -> list[list[Operator]]:
        """The operators, cut before the first routed one and after the last."""
        operators = adapted(self._cost_model.job, layout, split, self.block, self._operators(split))
        if not (routed := [index for index, each in enumerate(operators) if each.routed]):
            return [operators]
        start, end = routed[0], routed[-1] + 1
        return [operators[:start], operators[start:end], operators[end:]]

    def _price_unrouted(self, layout: Layout, split: Split) -> list[Part]:
        runs = self._runs(layout, split)[::2]
        return [price_part(self._cost_model, layout, split, each, self.moe) for each in runs]

    def _price_routed(self, layout: Layout, split: Split) -> tuple[Part, BlockCost]:
        assert self.moe
        return (
            price_part(self._cost_model, layout, split, self._runs(layout, split)[1], self.moe),
            routing_cost(self._cost_model, layout, split, self.moe),
        )


def own_split(split: Split) -> Split:
    """The split as routed operators see it. Under sequence parallelism, tp only divides their tokens."""
    tokens, tp = math.ceil(split.tokens), split.tp
    if split.sequence_parallel and tokens % tp == 0:
        tokens, tp = tokens // tp, 1
    shared = split.sequence_parallel and tp > 1
    return tuple.__new__(Split, (1, tokens, tp, 1, split.ep, split.etp, shared) + split[7:])  # noqa: RUF005
