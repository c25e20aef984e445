"""A mixture of experts (MoE), perhaps with shared experts beside the routed ones."""

from dataclasses import replace
from typing import Self

from shardwise.frozen import frozen
from shardwise.models.blocks.block import Block, RoutedExperts, stable_repr
from shardwise.models.blocks.mlp import Mlp
from shardwise.models.kernels import Elementwise, Matmul
from shardwise.models.operators import FP32_BYTES, Backbone, Operator, Split, normalize, projection

EXPERT_ACTIVATION = "moe_act"
SHARED_EXPERTS = "shared_experts"
WHOLE_MOE = "moe"


@frozen(kw_only=True)
class Moe(Block):
    label = "moe"
    module = WHOLE_MOE

    experts: int
    top_k: int
    expert: Mlp
    shared: Mlp | None = None  # all shared experts, as one MLP of their summed width
    shared_gate: bool = False  # a learned scalar gate on the shared expert
    router_bias: bool = False  # a trained bias; the score correction that balances load is not one
    latent: int | None = None  # tokens are projected to this width for the routed experts (Nemotron 3)
    inner_norms: bool = (
        False  # the router, the routed and the shared experts have norms of their own (Gemma 4)
    )

    def __repr__(self) -> str:
        return stable_repr(self, "router_bias")

    def operators(self, backbone: Backbone, split: Split) -> list[Operator]:
        hidden, own = backbone.hidden, split.own_tokens
        input_bytes, scores_bytes = own * hidden * split.element_bytes, own * self.experts * FP32_BYTES
        operators = [
            projection("router", "router", own, hidden, self.experts, self.router_bias, input_bytes),
            Operator(
                "top_k",
                "pointwise",
                Elementwise(12 * scores_bytes, launches=12),
                saved_bytes=2 * scores_bytes,
            ),
            *self._routed_operators(backbone, split),
        ]
        if self.shared:
            up, *rest = self.shared.operators(backbone, split)
            shared = [up._replace(saved_bytes=0), *rest]  # the router keeps the same input
            operators += [each.within(SHARED_EXPERTS) for each in shared]
        if self.shared_gate:
            gate = projection("shared_gate", "router", own, hidden, 1, False, input_bytes)
            operators.append(gate.within(SHARED_EXPERTS))
        if self.latent:
            bias, latent_bytes = bool(self.shared and self.shared.bias), own * self.latent * split.input_bytes
            operators += [
                projection("latent_in", "linear", own, hidden, self.latent, bias, 0),
                projection("latent_out", "linear", own, self.latent, hidden, bias, latent_bytes),
            ]
        if self.inner_norms:  # the router also has a gain for each expert
            norm = normalize("norm", backbone, split, own, hidden)
            operators += [norm, norm, norm, norm._replace(parameters=hidden + self.experts)]
        return operators

    def expert_operators(self, backbone: Backbone, split: Split) -> list[Operator]:
        return replace(self, top_k=1)._routed_operators(backbone, split)

    def _routed_operators(self, backbone: Backbone, split: Split) -> list[Operator]:
        """On the busiest device. Under even routing it gets as many tokens as it sends, for each etp rank."""
        hidden, local_experts = self.latent or backbone.hidden, -(-self.experts // split.ep)
        rows = self.routed.rows(split) * local_experts * split.ep / self.experts
        width = self.expert.width / split.etp

        def grouped_matmul(name: str, inputs: float, outputs: float, freed_by: str = "") -> Operator:
            kernel = Matmul(rows / local_experts, outputs, inputs, local_experts)
            parameters = local_experts * (inputs + 1 if self.expert.bias else inputs) * outputs
            saved_bytes = rows * inputs * split.input_bytes
            return Operator(name, "expert", kernel, parameters, saved_bytes, routed=True, freed_by=freed_by)

        # Tokens are sorted by expert to be sent, and again on arrival from several ranks.
        sorts = 2 if split.ep * split.etp > 1 and local_experts > 1 else 1
        moved_rows = split.own_tokens + (2 * sorts - 1) * rows
        shuffle = Elementwise(moved_rows * hidden * split.element_bytes, launches=2 * sorts)
        up = grouped_matmul("expert_up", hidden, 2 * width if self.expert.gated else width)
        activation = self.expert.activation("expert_activation", rows * width, split)
        # transformers 5.27 keeps the experts' outputs twice: to unsort them, and to weigh them.
        kept_bytes = 2 * rows * hidden * split.element_bytes if split.portable else 0
        return [
            Operator("permute", "pointwise", shuffle, routed=True),
            up._replace(offloaded_by="expert_fc1"),
            activation._replace(routed=True, redone_by=EXPERT_ACTIVATION, offloaded_by=EXPERT_ACTIVATION),
            grouped_matmul("expert_down", width, hidden, freed_by=EXPERT_ACTIVATION),
            Operator("unpermute", "pointwise", shuffle, saved_bytes=kept_bytes, routed=True),
        ]

    @property
    def tp_sizes(self) -> dict[str, int]:
        return self.shared.tp_sizes if self.shared else {}

    @property
    def routed(self) -> RoutedExperts:
        expert = self.expert
        return RoutedExperts(
            self.experts, self.top_k, expert.width, expert.bias, self.shared_gate, self.latent
        )

    def with_experts(self, experts: int) -> Self:
        return replace(self, experts=experts)
