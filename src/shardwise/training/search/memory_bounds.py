"""Lower bounds on what takes a stage's memory, and upper bounds on the room for it.

They follow the start of a backward pass and the loss, as `cost/peak_points.py` counts them. Every size is in
bytes of saved activations: other kinds of tensor take more of a limit, or less, and are scaled to match.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.training.config.job import Job
from shardwise.training.cost.allocator import Allocator
from shardwise.training.cost.cost import Cost, kept_bytes
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.peak_points import recomputed_bytes
from shardwise.training.cost.state import ModelState, Rates
from shardwise.training.search.memory_limit import Tolls

_ROUNDING = 1 + 1e-9


class Activations(NamedTuple):
    """For one micro-batch, under one kind of recompute."""

    layer: float = 0  # of a main kind
    redone: float = 0  # what is left of it, if `full` takes that layer
    lightest: float = 0  # this and the next: the same for a layer of any kind
    lightest_redone: float = 0
    working: float = 0  # what backward has alive beside them
    paired: float = 0  # what ep_overlap adds to that
    head: float = 0  # what the stage with the head has more
    sent: float = 0  # what a layer is sure to offload
    kinds: tuple[tuple[float, float], ...] = ()  # the first two, for each kind


def activations(job: Job, costs: LayerCosts, main: Sequence[int], recompute: str) -> Activations:
    kept = [kept_bytes(kind, recompute) for kind in costs.kinds]
    layer, sent = kept, 0.0
    if recompute == "full":
        layer = [max(kind.saved_bytes, own) for kind, own in zip(costs.kinds, kept, strict=True)]
    elif costs.offloads:
        sent = min(getattr(costs.offloads[kind], recompute).host_bytes for kind in main)
    sizes = min([layer[kind] for kind in main]), min([kept[kind] for kind in main]), min(layer), min(kept)
    kinds = tuple([(size, kept[kind]) for kind, size in enumerate(layer)])
    if not _is_buffered(job):
        return Activations(*sizes, sent=sent, kinds=kinds)
    working = recomputed_bytes(recompute, costs) + max([0, *(each.working_bytes for each in costs.offloads)])
    head = min(costs.last.saved_bytes, kept_bytes(costs.last, recompute)) - costs.logit_bytes
    return Activations(*sizes, working, max(kept), head, sent, kinds)


def least(options: Sequence[Activations]) -> Activations:
    """No more than any of them. Of several, it has no `kinds`."""
    if len(options) == 1:
        return options[0]
    return Activations._make([*map(min, zip(*(each[:-1] for each in options), strict=True)), ()])


class Room(NamedTuple):
    """What a limit leaves a device under some shardings."""

    free_bytes: float
    dense_bytes: float  # this and the next: what a parameter takes
    expert_bytes: float
    working_share: float  # what a byte of workspace takes
    is_buffered: bool


def room(
    job: Job, allocator: Allocator, tolls: Tolls, states: Sequence[ModelState], accumulates: bool
) -> Room:
    """A step `accumulates` if it has several micro-batches."""
    constants = allocator.constants
    stuck = tolls.stuck * constants.fragmentation if constants.waste_scale >= 1 else 0
    state = tolls.state + stuck * allocator.churn_share
    transient = tolls.transient + stuck * allocator.churn_share
    saved = max(1e-9, transient + stuck * constants.cache_share)
    working = transient + stuck * min(constants.cache_share, constants.odd_cache_share)
    lasts = job.framework.gradient_buffer or accumulates

    def parameter_bytes(rates: Rates) -> float:
        """A stage's peak may be at the optimizer, where state that weighs less replaces the activations."""
        passing = rates.copy_bytes + (0 if lasts else rates.gradient_bytes)
        lasting = rates.weight_bytes + rates.optimizer_bytes + (rates.gradient_bytes if lasts else 0)
        return max(0, state * lasting - max(0, saved - state) * passing) / saved

    return Room(
        (_ROUNDING * tolls.room_bytes - tolls.runtime * allocator.runtime_bytes) / saved,
        min([parameter_bytes(each.dense) for each in states]),
        min([parameter_bytes(each.expert) for each in states]),
        working / saved,
        _is_buffered(job),
    )


class Budget:
    """The `Room` under one parallel config."""

    def __init__(self, free_bytes: float, layer_bytes: float) -> None:
        self.free_bytes = free_bytes
        self.layer_bytes = layer_bytes  # the state of a layer of a main kind
        self.layers_bytes = 0.0  # that of all the layers
        self.first_bytes = self.last_bytes = 0.0  # that of the embedding, and of the head
        self.shared_bytes = 0.0  # counted in both
        self.loss_bytes = 0.0  # the most that the loss holds, less what backward holds in its place
        self.working_share = 0.0
        self.tower_bytes = 0.0  # what a vision tower on the first stage keeps of one micro-batch


UNBOUNDED = Budget(free_bytes=2**20, layer_bytes=1)  # for layers that keep nothing


def budget(room: Room, costs: LayerCosts, main: Sequence[int]) -> Budget:
    free_bytes, _, _, working, is_buffered = room
    fixed_bytes, loss_bytes = costs.scratch_bytes, 0.0
    if is_buffered:
        fixed_bytes += costs.weight_grad_bytes
        loss_bytes = costs.logit_bytes + costs.loss_bytes - costs.scratch_bytes
    own = Budget(
        free_bytes - working * fixed_bytes, min([_state_bytes(room, costs.kinds[kind]) for kind in main])
    )
    own.first_bytes, own.last_bytes = _state_bytes(room, costs.first), _state_bytes(room, costs.last)
    own.layers_bytes = _state_bytes(room, costs.whole) - own.first_bytes - own.last_bytes
    own.shared_bytes = costs.shared_parameters * room.dense_bytes
    own.loss_bytes, own.working_share = working * loss_bytes, working
    own.tower_bytes = costs.tower.kept_bytes if costs.tower else 0.0
    return own


def _state_bytes(room: Room, cost: Cost) -> float:
    return cost.dense_parameters * room.dense_bytes + cost.expert_parameters * room.expert_bytes


def _is_buffered(job: Job) -> bool:
    return job.framework.gradient_buffer and not job.framework.wrapped
