"""From a stage's counted tensors to what it allocates, reserves and needs, and its chance to fit."""

import math
from typing import Final

from shardwise.costs.constants import Constants
from shardwise.costs.site import MEMORY_FACTORS, Shares, Uncertainty
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.cost.dispatch_buffers import dispatch_buffer_bytes
from shardwise.training.cost.memory import GIB, StageMemory

_OFFSET_BYTES: Final = 16.0 * GIB  # what `offset_scale` corrects


class Allocator:
    """Every method takes a stage as `stage_memory` counted it, before the site's corrections."""

    def __init__(
        self, constants: Constants, capacity_bytes: float, runtime_bytes: float, churn_share: float
    ) -> None:
        self.constants, self.capacity_bytes = constants, capacity_bytes
        self.runtime_bytes, self.churn_share = runtime_bytes, churn_share
        # A search judges many stages with each allocator, and `constants` is slow to read.
        self._memory_scale, self._activation_scale = constants.memory_scale, constants.activation_scale
        self._offset_scale, self._waste_scale = constants.offset_scale, constants.waste_scale
        self._cache_share, self._odd_cache_share = constants.cache_share, constants.odd_cache_share
        self._site_cache_bytes, self._fragmentation = constants.site_cache_gib * GIB, constants.fragmentation

    def allocated_bytes(self, stage: StageMemory) -> float:
        more_bytes = (self._activation_scale - 1) * (stage.activations + stage.logits + stage.workspace)
        offset_bytes = (self._offset_scale - 1) * min(stage.allocated, _OFFSET_BYTES)
        return self._memory_scale * (stage.allocated + more_bytes + offset_bytes)

    def tensors(self, stage: StageMemory) -> dict[str, float]:
        """Each kind of tensor's bytes. They add up to `allocated_bytes`."""
        scale = self._activation_scale
        parts = {name: getattr(stage, name) for name in ("weights", "gradients", "optimizer")}
        parts |= {name: scale * getattr(stage, name) for name in ("activations", "logits", "workspace")}
        rest = self.allocated_bytes(stage) / (math.fsum(parts.values()) or 1)
        return {name: rest * size for name, size in parts.items()}

    def cache_bytes(self, stage: StageMemory) -> float:
        """The freed blocks that stay cached.

        Layers reuse each other's, but logits and workspace differ in size. A framework that allocates its
        gradients and its collectives' buffers anew each time leaves more.
        """
        return (
            self._cache_share * stage.activations
            + self._odd_cache_share * (stage.logits + stage.workspace)
            + self.churn_share * stage.allocated
            + min(self._site_cache_bytes, stage.allocated)
        )

    def stuck_bytes(self, stage: StageMemory) -> float:
        """What the allocator cannot release, since live tensors lie in the same segments."""
        waste_bytes = (self._waste_scale - 1) * stage.allocated
        return max(0.0, self._fragmentation * self.cache_bytes(stage) + waste_bytes)

    def needed_bytes(self, stage: StageMemory) -> float:
        """The device memory needed once the allocator has released all the cached blocks that it can."""
        return self.allocated_bytes(stage) + self.stuck_bytes(stage) + self.runtime_bytes

    def reserved_bytes(self, stage: StageMemory) -> float:
        """The allocator keeps its cache until the device is full."""
        allocated, cache = self.allocated_bytes(stage), self.cache_bytes(stage)
        room = self.capacity_bytes - self.runtime_bytes - allocated
        return allocated + max(self.stuck_bytes(stage), min(cache, room))

    def shares(self, stage: StageMemory, cache_bytes: float, runtime_bytes: float) -> Shares:
        """For the sum of the stage's tensors, and so much of the cache and of the runtime."""
        return dict(zip(MEMORY_FACTORS, self._shares(stage, cache_bytes, runtime_bytes), strict=True))

    def needed_shares(self, stage: StageMemory) -> Shares:
        return self.shares(stage, self.stuck_bytes(stage), self.runtime_bytes)

    def needed_share_list(self, stage: StageMemory) -> list[float]:
        """The `needed_shares` in the order of `MEMORY_FACTORS`."""
        return self._shares(stage, self.stuck_bytes(stage), self.runtime_bytes)

    def _shares(self, stage: StageMemory, cache_bytes: float, runtime_bytes: float) -> list[float]:
        allocated = self.allocated_bytes(stage)
        whole = allocated + cache_bytes + runtime_bytes or 1.0
        scale = self._memory_scale / whole
        activations = scale * self._activation_scale * stage.transient
        offset = scale * self._offset_scale * min(stage.allocated, _OFFSET_BYTES)
        return [allocated / whole, activations, offset, cache_bytes / whole, runtime_bytes / whole]

    def fit_chance(self, stage: StageMemory, uncertainty: Uncertainty) -> float:
        """The memory really needed is log-normal around `needed_bytes`. This is its share under capacity."""
        room = math.log(self.capacity_bytes / self.needed_bytes(stage))
        sigma = uncertainty.sigma(self.needed_shares(stage))
        return math.erfc(-room / sigma / math.sqrt(2)) / 2 if sigma else float(room >= 0)


def allocator_for(job: Job, layout: Layout, constants: Constants) -> Allocator:
    """Each kind of parallelism has a communicator, with buffers of its own."""
    groups = sum(ranks > 1 for ranks in (layout.tp, layout.pp, layout.cp, layout.ep, layout.dp))
    runtime_gib = constants.runtime_gib + groups * constants.communicator_gib
    churn_share = 0.0 if job.framework.reuses_buffers else constants.churn_share
    runtime_bytes = runtime_gib * GIB + dispatch_buffer_bytes(job, layout)
    return Allocator(constants, job.cluster.device.capacity_gib * GIB, runtime_bytes, churn_share)


def least_scale(constants: Constants) -> float:
    """No stage allocates less than its counted tensors times this."""
    shrunk = min(1, constants.activation_scale) + min(1, constants.offset_scale) - 1
    return constants.memory_scale * max(0, shrunk)
