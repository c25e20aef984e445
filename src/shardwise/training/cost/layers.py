"""What each layer of a model costs under one parallel config, and the sums over a pipeline's chunks."""

from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost import Cost, redone_s
from shardwise.training.pipeline.balance import Weights, weigh


class Sent(NamedTuple):
    """What a layer offloads of one micro-batch."""

    host_bytes: float = 0
    offload_s: float = 0  # the wait for the copies both ways, which is counted with backward


class Offload(NamedTuple):
    """What a layer sends under each kind of recompute. Its `Cost` has the bytes that are left."""

    none: Sent = Sent()
    selective: Sent = Sent()
    full: Sent = Sent()
    passed_over: Sent = Sent()  # under `full`, by a layer that is not among `recompute_layers`
    working_bytes: float = 0  # on their way to or from the host, and so still on the device


class TowerLoad(NamedTuple):
    """What a vision tower puts on a device of the first stage, for one micro-batch."""

    work_s: float = 0  # the first four fields are also counted in `LayerCosts.first`
    transfer_s: float = 0  # the communication within `work_s`
    parameters: float = 0  # trainable parameters
    kept_bytes: float = 0
    frozen_bytes: float = 0
    working_bytes: float = 0  # alive only inside one of its layers


@dataclass
class LayerCosts:
    """A model's costs under one parallel config: its tp, cp, ep, etp, switches and micro-batch."""

    kinds: tuple[Cost, ...]  # the cost of each distinct kind of layer
    counts: tuple[int, ...]  # how many layers there are of each kind
    kind_of: tuple[int, ...]  # each layer's index in `kinds`
    first: Cost  # the embedding
    last: Cost  # the MTP layers, the head and the loss
    shared_parameters: float  # counted in both `first` and `last`; a stage that has both holds them once
    embedding_parameters: float
    slices: float  # how many slices `chunk_mbs` divides a micro-batch into
    scratch_bytes: float  # gradients alive inside a layer's backward
    logit_bytes: float  # the part of `last` that the loss saves
    loss_bytes: float  # alive only while the loss is computed
    weight_grad_bytes: float  # 16-bit gradients of one layer's weights
    input_bytes: float  # of a layer, for the whole micro-batch
    boundary_bytes: float  # what a stage sends to the next
    tower: TowerLoad | None = None
    offloads: tuple[Offload, ...] = ()  # for each of `kinds`, where saved activations are offloaded
    whole: Cost = field(init=False, compare=False)  # all layers, with the embedding and the head
    _weights: dict[str, Weights] = field(init=False, compare=False)
    # A search asks about one split many times in a row, so the last one's sums are kept.
    _last: tuple[tuple[int, ...], dict[str, list[float]]] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        self._weights, self._last = {}, ((), {})
        self.whole = self.first.plus(self.last)
        for kind, cost in enumerate(self.kinds):
            self.whole = self.whole.plus(cost, self.counts[kind])

    @property
    def commonest(self) -> Cost:
        """The cost of the most common kind of layer. It serves for typical sizes, and never as a bound."""
        return self.kinds[self.counts.index(max(self.counts))]

    @property
    def mean_layer_s(self) -> float:
        return (self.whole.work_s - self.first.work_s - self.last.work_s) / len(self.kind_of)

    def weights(self, recompute: str) -> Weights:
        """The relative times of the layers, the embedding and the head."""
        if recompute not in self._weights:
            parts = (self.first, self.last, *self.kinds)
            first_s, last_s, *kinds_s = [each.work_s + redone_s(each, recompute) for each in parts]
            self._weights[recompute] = weigh(self.kind_of, kinds_s, first_s, last_s)
        return self._weights[recompute]

    def _over_first(self, name: str, stage_layers: tuple[int, ...], counts: list[int] | None) -> list[float]:
        """A `Cost` field's sum over each chunk, or over so many of each chunk's first layers."""
        values: list[float] = [getattr(kind, name) for kind in self.kinds]
        kind_of, is_alike, value = self.kind_of, len(values) == 1, values[0]
        sums, total, layer = [], 0.0, 0
        for chunk, layers in enumerate(stage_layers):
            before = after = total
            cut, end = layer + (layers if counts is None else counts[chunk]), layer + layers
            while layer < end:
                total += value if is_alike else values[kind_of[layer]]
                layer += 1
                if layer == cut:
                    after = total
            sums.append(after - before)
        return sums

    def by_chunk(self, name: str, stage_layers: tuple[int, ...]) -> list[float]:
        """A field's sum over each chunk, with the embedding in the first and the head in the last."""
        split, known = self._last
        if stage_layers is not split and stage_layers != split:
            known = {}
            self._last = stage_layers, known
        if (sums := known.get(name)) is None:
            sums = known[name] = self._over_first(name, stage_layers, None)
            sums[0] += getattr(self.first, name)
            sums[-1] += getattr(self.last, name)
        return sums

    def recompute_s(self, layout: Layout) -> list[float]:
        """Each chunk's time to get back what it did not keep: by recompute, or from the host."""
        if self.offloads:
            return list(map(add, self._redone_s(layout), self._over_sent("offload_s", layout)))
        return self._redone_s(layout)

    def offloaded(self, name: str, layout: Layout) -> list[float]:
        """Each chunk's `host_bytes` or `offload_s` for one micro-batch."""
        return self._over_sent(name, layout) if self.offloads else self.over_recomputed(name, layout)

    def _over_sent(self, name: str, layout: Layout) -> list[float]:
        """A `Sent` field's sum over each chunk."""
        full, other = (
            [getattr(getattr(each, kind), name) for each in self.offloads]
            for kind in ("full", "passed_over" if layout.recompute == "full" else layout.recompute)
        )
        return self._over_layers(layout, full, other)

    def _over_layers(self, layout: Layout, recomputed: list[float], others: list[float]) -> list[float]:
        """Each chunk's sum, given a value for each kind of layer if `full` takes it, and one if not."""
        sums, start, counts = [], 0, layout.recomputed()
        for chunk, layers in enumerate(layout.stage_layers):
            taken = left = 0.0
            for index in range(start, start + counts[chunk]):
                taken += recomputed[self.kind_of[index]]
            for index in range(start + counts[chunk], start + layers):
                left += others[self.kind_of[index]]
            sums.append(taken + left)
            start += layers
        return sums

    def _redone_s(self, layout: Layout) -> list[float]:
        if layout.recompute == "none":
            return [0.0] * len(layout.stage_layers)
        if layout.recompute_layers is None:
            return self.by_chunk(f"{layout.recompute}_s", layout.stage_layers)
        return self.over_recomputed("full_s", layout)

    def kept_bytes(self, layout: Layout) -> list[float]:
        """The activations that each chunk saves for one micro-batch."""
        if layout.recompute != "none" and layout.recompute_layers is None:
            return self.by_chunk(f"{layout.recompute}_bytes", layout.stage_layers)
        saved = self.by_chunk("saved_bytes", layout.stage_layers)
        if layout.recompute == "none":
            return saved
        if self.offloads:  # a layer that `full` passes over keeps more than its `saved_bytes`
            unsent = [each.none.host_bytes - each.passed_over.host_bytes for each in self.offloads]
            saved = list(map(add, saved, self._over_layers(layout, [0.0] * len(unsent), unsent)))
        before, after = (
            self.over_recomputed("saved_bytes", layout),
            self.over_recomputed("full_bytes", layout),
        )
        return [saved[chunk] - before[chunk] + after[chunk] for chunk in range(len(saved))]

    def over_recomputed(self, name: str, layout: Layout) -> list[float]:
        """A field's sum over the layers that each chunk recomputes in full."""
        return self._over_first(name, layout.stage_layers, layout.recomputed())
