"""The first steps of the search, which do not depend on memory: tp and cp, and then the experts.

The micro-batch is chosen after these. None takes less time for each sequence than a huge one, so the price of
a huge one is a floor under them all. It is without recompute or offload, and under the fastest CUDA graphs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import le
from typing import Any, NamedTuple

from shardwise.costs.constants import Constants
from shardwise.models.operators import Split
from shardwise.training.config import rules
from shardwise.training.config.layout import DEFAULTS, Layout, settings_of
from shardwise.training.config.memo import Scope
from shardwise.training.cost.branches import ROUTED, own_split
from shardwise.training.cost.cost_model import split_of
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.routing import routing_cost
from shardwise.training.cost.step import paired_share
from shardwise.training.prices import prices_for
from shardwise.training.search import bounds
from shardwise.training.search.bounds import Hiding
from shardwise.training.search.checker import Option
from shardwise.training.search.queue import Kept, Node
from shardwise.training.search.savings import GRAPH_MODES
from shardwise.training.search.space import EXPERTS, Pairing, Space

HUGE = 2**20  # sequences on each device, in a micro-batch whose kernels fill all their tiles
_SLACK = 0.999  # for the fixed costs that are left even then
_NO_FEATURES = {name: DEFAULTS[name] for name in settings_of("features")}  # they only add time
_ROUTING = Scope(plus=ROUTED.names, less=("dispatcher", "cuda_graphs"))

Chosen = tuple[tuple[str, Any], ...]  # an `Option` that can be hashed


class Outline(NamedTuple):
    """What is known of a parallel config before its micro-batch is chosen."""

    experts: Option
    sizes: Sequence[int]  # the micro-batches that are worth trying, smallest first
    layer_s: float  # a floor under a sequence's passes through the mean layer


class ConfigSearch(ABC):
    """Layers are priced at `seq_len`, if that is given."""

    def __init__(self, space: Space, constants: Constants, seq_len: int = 0) -> None:
        job = replace(space.job, seq_len=seq_len) if seq_len else space.job
        self.space = space
        self.cost_model, self.layer_model, self._costs, self.state = prices_for(job, constants)
        self._experts = EXPERTS.memoize(
            lambda config: tuple(tuple(each.items()) for each in space.expert_options(config))
        )
        self._undominated = _ROUTING.memoize(self._undominated_choices)
        self._routed_s = _ROUTING.memoize(self._routed_times_s)
        self._hideable = 1 - constants.overlap_cost
        allowed = space.pins.get("schedule", "dualpipev") == "dualpipev"
        self._may_be_v = allowed and "dualpipev" in job.framework.schedules
        self._roots: list[Node] = []

    def roots(self) -> Iterator[Node]:
        """The first choices: tp, cp and their switches."""
        self._roots = self._roots or list(self._layer_configs())
        return iter(self._roots)

    def share_prices(self, other: "ConfigSearch") -> None:
        """Reuse the layer costs of a search of the same job, on a cluster where they are the same."""
        self.layer_model, self._costs = other.layer_model, other._costs

    def costs(self, layout: Layout) -> LayerCosts:
        return self._costs(layout)

    @abstractmethod
    def _grids(self, outline: Outline, config: Layout) -> Iterator[Node]:
        """The step after the experts."""

    def _allows_v(self, config: Layout) -> bool:
        return self._may_be_v and (config.cp == 1 or self.space.job.framework.dualpipev_cp)

    def _hiding(self, layout: Layout, pairing: Pairing) -> Hiding:
        """It is the same at any pp, since a deeper pipeline has that many more micro-batches."""
        if pairing == "none":
            return Hiding()
        job = self.space.job
        if pairing == "dualpipev":
            return Hiding(v_share=self._hideable if job.overlaps_routing(layout) else 0)
        count = job.global_batch * layout.tp * layout.cp / (layout.micro_batch * job.cluster.devices)
        return Hiding(paired_share=paired_share(1, count))

    def _layer_configs(self) -> Iterator[Node]:
        """Each has its smallest micro-batch, until that is chosen."""
        pins, model = self.space.pins, self.space.job.model
        frozen = pins.get("method", "full") != "full"
        token_s = bounds.tokenwise_s(self.cost_model, pins.get("precision", "bf16"), frozen)
        for layout in self.space.layer_splits():
            config = next(self.space.micro_batches(layout), None)
            if config:
                tokenwise_s = token_s * self.cost_model.job.seq_len / (config.cp * config.tp)
                huge = with_huge_micro_batch(config)
                layers_s = _SLACK * self.layer_model.mixing_s(huge) / huge.micro_batch + tokenwise_s
                layer_s = layers_s / (len(model.layers) + model.mtp_layers)
                yield self._shared_s(config, layers_s), config, Kept(self._expert_configs, layer_s)

    def _shared_s(self, config: Layout, sequence_s: float) -> float:
        return bounds.shared_time_s(self.cost_model, config, config.micro_batch * sequence_s)

    def _expert_configs(self, layer_s: float, config: Layout) -> Iterator[Node]:
        """Each node has the config for its layout, and its experts in an `Outline`."""
        job, huge = self.cost_model.job, with_huge_micro_batch(config)
        if not (self.space.expert_options(config) and (sizes := self._worthwhile_sizes(config))):
            return
        each = _SLACK / huge.micro_batch
        if not job.model.moe:
            graphed = huge.but(cuda_graphs=self.space.graph_modes(config)[0])
            work_s = each * self.layer_model.unrouted_s(graphed)
            for option in self.space.expert_options(config):
                outline = Outline(option, sizes, layer_s)
                yield self._shared_s(config, work_s), config, Kept(self._grids, outline)
            return
        smallest, largest = own_split(split_of(job, config)), own_split(split_of(job, huge))
        choices = self._undominated(config, self._experts(config), smallest, largest)
        fastest = min((dict(each)["cuda_graphs"] for each in choices), key=GRAPH_MODES.index)
        unrouted_s = self.layer_model.unrouted_s(huge.but(cuda_graphs=fastest))
        v_share = self._hideable if self._allows_v(config) else 0
        paired = self._hideable * self._hiding(config, "ep_overlap").paired_share
        for settings in choices:
            routed_s, traffic_s = self._routed_s(config, settings, largest)
            outline = Outline(dict(settings), sizes, layer_s)
            layout = config.but(**outline.experts)
            share = v_share if v_share and job.overlaps_routing(layout) else 0.0
            share = max(share, paired if self.space.may_overlap(layout) else 0.0)
            least_s = self._shared_s(
                config, each * bounds.unhidden_s(unrouted_s + routed_s, traffic_s, share)
            )
            yield least_s, config, Kept(self._grids, outline)

    def _worthwhile_sizes(self, config: Layout) -> list[int]:
        """The micro-batches, but for those at which tp_overlap would be better in every respect.

        It costs launches and gains in proportion to the tokens, so from some size on it wins or never does.
        """
        job, sizes = self.space.job, self.space.micro_batch_sizes(config)
        if config.tp == 1 or config.tp_overlap or "tp_overlap" in self.space.pins:
            return sizes
        overlapped = config.but(tp_overlap=True)
        if job.varlen or job.framework.takes_features or any(rules.layer_violations(job, overlapped)):
            return sizes
        widest = config.but(**self.space.expert_options(config)[-1])  # where launches tell most

        def is_better_without(size: int) -> bool:
            own = self.space.with_micro_batch(widest, size)
            return not bounds.dominated(self.costs(own), [self.costs(own.but(tp_overlap=True))])

        return sizes if is_better_without(sizes[-1]) else list(takewhile(is_better_without, sizes))

    def _undominated_choices(self, config: Layout, choices: Sequence[Chosen], *splits: Split) -> list[Chosen]:
        """A dispatcher that is never faster than another is left for where that one does not fit.

        The `splits` are of the smallest micro-batch and of a huge one. A dispatcher that can dominate has a
        time that is linear in the tokens, and the all-to-all's is concave, so the order holds between them.
        """
        moe = self.space.job.model.moe
        rivals: dict[tuple[int, int], list[tuple[list[float], Chosen]]] = {}
        assert moe
        for experts in choices:
            layout = config.but(**dict(experts))
            # The all-to-all also sorts the tokens twice.
            cost_vector: list[float] = [
                layout.dispatcher == "alltoall",
                GRAPH_MODES.index(layout.cuda_graphs),
            ]
            for split in splits:
                own = split._replace(ep=layout.ep, etp=layout.etp)
                routing = routing_cost(self.cost_model, layout, own, moe)
                cost_vector += routing.forward_s, routing.backward_s
            others = rivals.setdefault((layout.ep, layout.etp), [])
            if not any(all(map(le, other, cost_vector)) for other, _ in others):
                others[:] = [each for each in others if not all(map(le, cost_vector, each[0]))]
                others.append((cost_vector, experts))
        return [experts for others in rivals.values() for _, experts in others]

    def _routed_times_s(self, config: Layout, experts: Chosen, split: Split) -> tuple[float, float]:
        """Lower bounds on what all routed experts take with their traffic, and on that traffic."""
        layout = config.but(**dict(experts))
        split, work_s, traffic_s = split._replace(ep=layout.ep, etp=layout.etp), 0.0, 0.0
        for count, part, routing in self.layer_model.routed(layout, split):
            work_s += count * (part.sums.work_s + routing.work_s)
            traffic_s += count * routing.ep_s
        return work_s, traffic_s


def with_huge_micro_batch(config: Layout) -> Layout:
    """Each device has as many tokens at any tp and cp, so that they share the prices of the experts."""
    return config.but(micro_batch=HUGE * config.tp * config.cp, **_NO_FEATURES)


def share_of_huge(config: Layout, size: int) -> float:
    """The least time of a micro-batch of that size, as a share of the huge one's."""
    return _SLACK * size / (HUGE * config.tp * config.cp)
