"""Best-first branch and bound over layouts.

A priority queue holds partly chosen layouts. Each has a lower bound on the step time of every way to finish
it. The one with the lowest bound is taken out, and replaced by its options for the next few settings. When a
whole layout with its real time comes to the front, nothing that is left can beat it.
"""

import gc
import heapq
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Final

from shardwise.training.config.layout import Layout

# A lower bound, a partial layout, and the function that expands it; None once the bound is its real time.
Node = tuple[float, Layout, "Expand | None"]
Expand = Callable[[Layout], Iterator[Node]]

# It keeps rounding from lifting a bound above the real time, which would reorder ties.
ROUNDING: Final = 1 - 1e-9


@contextmanager
def uncollected() -> Iterator[None]:
    """Hold off the garbage collector. A search keeps what it makes, so each pass would find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Queued:
    """A node in the queue. Its `path` has a character for each choice that led to it."""

    def __init__(self, bound_s: float, path: str, layout: Layout, step: Expand | None) -> None:
        self.bound_s, self.path, self.layout, self.step = bound_s, path, layout, step

    def __lt__(self, other: "_Queued") -> bool:
        return self.bound_s < other.bound_s or (self.bound_s == other.bound_s and self.path < other.path)


def best_first(
    roots: Iterable[Node], family: Callable[[Layout], Hashable], below_s: float = math.inf
) -> Iterator[tuple[float, Layout]]:
    """The best whole layout of each family with its step time, fastest first, as far as `below_s`.

    A node's bound is never below its parent's, so a bound of 0 passes the parent's on. Of two layouts that
    take the same time, the one whose choices come earlier in the steps is first, whatever their bounds.
    """
    settled = set[Hashable]()
    queue = [
        _Queued(bound_s, chr(index), layout, step) for index, (bound_s, layout, step) in enumerate(roots)
    ]
    heapq.heapify(queue)
    while queue and queue[0].bound_s < below_s:
        node = heapq.heappop(queue)
        if settled and node.layout.dp and family(node.layout) in settled:
            continue
        if node.step is None:
            settled.add(family(node.layout))
            yield node.bound_s, node.layout
            continue
        for index, (child_s, child, further) in enumerate(node.step(node.layout)):
            if child_s < below_s:
                child_s = max(node.bound_s, child_s * ROUNDING) if further else child_s
                heapq.heappush(queue, _Queued(child_s, node.path + chr(index), child, further))


class Kept:
    """One node's step that does not depend on the limit on memory. Its nodes are kept for the next limit."""

    __slots__ = ("_arguments", "_nodes", "function")

    def __init__(self, function: Callable[..., Iterator[Node]], *arguments: object) -> None:
        self.function, self._arguments = function, arguments
        self._nodes: list[Node] | None = None

    def __call__(self, layout: Layout) -> Iterator[Node]:
        if self._nodes is None:
            self._nodes = list(self.function(*self._arguments, layout))
        return iter(self._nodes)
