"""Pricing a vision tower, alone and as a load on the language model's first stage."""

from dataclasses import replace

from shardwise.hardware.placement import Group
from shardwise.models.tower import feature_width, merged
from shardwise.training.config.job import Job, Vision
from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import LAYER_COST
from shardwise.training.cost.cost import Cost
from shardwise.training.cost.cost_model import CostModel, split_of
from shardwise.training.cost.embedding_and_head import price_outside_layers
from shardwise.training.cost.layer_model import LayerModel
from shardwise.training.cost.layers import LayerCosts, TowerLoad
from shardwise.training.cost.state import ModelState, Rates
from shardwise.training.vision.placement import TOWER_CONFIG, tower_config, tower_job


def layer_model_for(cost_model: CostModel) -> LayerModel:
    vision = cost_model.job.vision
    if not vision:
        return LayerModel(cost_model)
    return TowerModel(cost_model, vision) if vision.alone else FirstStageModel(cost_model, vision)


class TowerModel(LayerModel):
    """Prices a `tower_job`.

    The patch embedding and the mergers take the place of the embedding and the head.
    """

    def __init__(self, cost_model: CostModel, vision: Vision) -> None:
        super().__init__(cost_model)
        self._vision = vision

    def costs(self, layout: Layout, seq_len: int = 0) -> LayerCosts:
        tower, split = self._vision.tower, split_of(self._cost_model.job, layout, seq_len)
        tokens, backbone = merged(tower, split), self._cost_model.job.model.backbone
        mergers = price_outside_layers(
            self._cost_model, layout, tokens, tower.projector.operators(backbone, tokens)
        )
        costs = replace(
            super().costs(layout, seq_len),
            first=price_outside_layers(
                self._cost_model, layout, split, tower.embedding.operators(backbone, split)
            ),
            last=mergers,
            shared_parameters=0,
            embedding_parameters=mergers.dense_parameters,
            logit_bytes=0,
            loss_bytes=0,
            boundary_bytes=tokens.tokens * feature_width(tower) * split.element_bytes,
        )
        if not self._vision.frozen:
            return costs
        frozen_bytes = (costs.whole.dense_parameters - mergers.dense_parameters) * split.element_bytes
        return replace(
            costs,
            first=_frozen(costs.first),
            kinds=tuple(map(_frozen, costs.kinds)),
            scratch_bytes=costs.first.saved_bytes + 2 * (costs.scratch_bytes + costs.input_bytes),
            weight_grad_bytes=0,
            tower=TowerLoad(frozen_bytes=frozen_bytes),
        )


class FirstStageModel(LayerModel):
    """The language model, whose first stage runs the tower or receives its features."""

    def __init__(self, cost_model: CostModel, vision: Vision) -> None:
        super().__init__(cost_model)
        self._vision = vision
        if vision.devices:
            self._loads = TOWER_CONFIG.memoize(self._receiving)
        else:
            tower = TowerModel(replace(cost_model, job=tower_job(cost_model.job, vision)), vision)
            self._tower_costs, self._loads = (
                LAYER_COST.memoize(tower.costs),
                TOWER_CONFIG.memoize(self._running),
            )

    def share_blocks(self, other: LayerModel) -> None:
        """A tower on the first stage has the same layers, whatever it recomputes."""
        super().share_blocks(other)
        if isinstance(other, FirstStageModel) and not (self._vision.devices or other._vision.devices):
            self._tower_costs = other._tower_costs

    def costs(self, layout: Layout, seq_len: int = 0) -> LayerCosts:
        (cost, load), costs = self._loads(layout), super().costs(layout, seq_len)
        return replace(costs, first=costs.first.plus(cost), tower=load)

    def _receiving(self, layout: Layout) -> tuple[Cost, TowerLoad]:
        cost_model = self._cost_model
        share_bytes = feature_bytes(cost_model.job, self._vision, layout) / (layout.tp * layout.cp)
        whole_s = transfer_s(cost_model, share_bytes)
        lost_s = cost_model.exposed_s(whole_s, whole_s)
        return Cost(forward_s=lost_s, backward_s=lost_s), TowerLoad(work_s=2 * lost_s, transfer_s=2 * lost_s)

    def _running(self, layout: Layout) -> tuple[Cost, TowerLoad]:
        cost_model, own = self._cost_model, tower_config(self._vision, layout)
        costs, sharers = (
            self._tower_costs(own),
            cost_model.group(max(1, layout.tp // own.tp) * layout.cp, own.tp),
        )
        gather_s = cost_model.traffic_s(
            "all_gather", feature_bytes(cost_model.job, self._vision, layout), sharers
        )
        whole, (kept_bytes,), (recompute_s,) = costs.whole, costs.kept_bytes(own), costs.recompute_s(own)
        cost = Cost(
            forward_s=whole.forward_s + gather_s,
            backward_s=whole.backward_s + recompute_s + gather_s,
            weight_grad_s=whole.weight_grad_s,
            saved_bytes=kept_bytes,
            selective_bytes=kept_bytes,
            full_bytes=kept_bytes,
            dense_parameters=whole.dense_parameters,
        )
        recomputed_bytes = max(kind.saved_bytes for kind in costs.kinds) if own.recompute == "full" else 0
        return cost, (costs.tower or TowerLoad())._replace(
            work_s=cost.work_s,
            transfer_s=2 * gather_s,
            parameters=whole.dense_parameters,
            kept_bytes=kept_bytes,
            working_bytes=costs.scratch_bytes + recomputed_bytes,
        )


def feature_bytes(job: Job, vision: Vision, layout: Layout) -> float:
    """The bytes of image features that the tower passes to one micro-batch of the language model."""
    tokens = layout.micro_batch * vision.images * vision.tokens
    return tokens * feature_width(vision.tower) * layout.element_bytes


def transfer_s(cost_model: CostModel, size_bytes: float) -> float:
    """The time of a send between a tower device and a language-model device. `cost_model` is the latter's."""
    one_domain = cost_model.job.all_devices <= cost_model.job.cluster.fast_domain
    return cost_model.traffic_s("send_recv", size_bytes, Group(2, 2 if one_domain else 1))


def probe_state(job: Job, layout: Layout, state: ModelState) -> ModelState:
    """The state of a tower in a probe: weights and gradients, with no optimizer and no traffic."""
    size = layout.element_bytes
    rates = Rates._make([0] * len(state.dense))._replace(weight_bytes=size, gradient_bytes=size)
    return state._replace(dense=rates, expert=rates)


def _frozen(cost: Cost) -> Cost:
    """A frozen part's cost: only the forward pass, with no saved activations."""
    kinds = ("matmul_s", "attention_s", "small_s", "host_s", "tp_s")
    share = cost.forward_s / cost.work_s
    return Cost(forward_s=cost.forward_s, **{name: share * getattr(cost, name) for name in kinds})
