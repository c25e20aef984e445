"""A backward pass in two parts, for the schedules that fill their bubbles with weights' gradients.

Only linear layers wait for the second part, each keeping its input and its output's gradient. All else
runs in the first, so the graph is walked once and freed, and recomputed or compiled code works unchanged.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from shardwise.runtime.pipeline import internals


@dataclass(slots=True)
class _Product:
    operand: Tensor
    weight: GradientEdge
    gradient: Tensor | None = None

    def keep(self, gradients: Sequence[Tensor | None]) -> None:
        self.gradient = gradients[0]


def backward_input(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], weights: Iterable[Tensor]
) -> Callable[[], None]:
    """Run the first part, and return the second. Of all leaves, only `weights` may be left to it."""
    uses, allowed = _uses(outputs), set(weights)
    products: list[_Product] = []
    waiting: set[Tensor] = set()
    for node in () if any(map(internals.is_reentrant, uses)) else uses:
        if (operand := internals.left_operand(node)) is None:
            continue
        edge = GradientEdge(*node.next_functions[-1])  # type: ignore[arg-type]
        if (weight := _weight_used_once(edge.node, uses)) is not None and weight in allowed:
            waiting.add(weight)
            products.append(_Product(operand, edge))
            node.register_prehook(products[-1].keep)
    leaves = [leaf for node in uses if (leaf := internals.leaf_of(node)) is not None and leaf not in waiting]
    torch.autograd.backward(outputs, seeds, inputs=leaves if waiting else None)

    def backward_weight() -> None:
        while products:
            product = products.pop()
            if product.gradient is not None:
                torch.autograd.backward([product.weight], [product.gradient.t().mm(product.operand).t()])

    return backward_weight


def _uses(outputs: Sequence[Tensor]) -> Counter[Node]:
    """Every node of the graph, with the number of gradients that it receives."""
    uses = Counter(get_gradient_edge(each).node for each in outputs)
    unseen = list(uses)
    while unseen:
        for child, _ in unseen.pop().next_functions:
            if child is not None:
                uses[child] += 1
                if uses[child] == 1:
                    unseen.append(child)
    return uses


def _weight_used_once(node: Node | None, uses: Counter[Node]) -> Tensor | None:
    """A weight with another use would get this gradient in the first part too."""
    while node is not None and uses[node] == 1:
        if not internals.only_relabels(node):
            return internals.leaf_of(node)
        node = node.next_functions[0][0]
    return None
