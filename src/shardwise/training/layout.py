"""How a job is laid out on its devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Schedule = Literal["none", "gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipev"]
Recompute = Literal["none", "selective", "full"]
Precision = Literal["bf16", "fp16", "fp8", "fp32"]
CpMode = Literal["ring", "a2a"]
GradDtype = Literal["fp32", "bf16"]
Dispatcher = Literal["alltoall", "deepep"]
AttentionKernel = Literal["flash", "unfused"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Every choice that makes one way of running a job. `settings.py` says what each means."""

    micro_batch: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    cp_mode: CpMode = "ring"
    ep: int = 1
    etp: int = 1
    dispatcher: Dispatcher = "alltoall"
    dp: int = 1
    zero: int = 0
    shard_size: int = 1  # ranks that share one copy of what ZeRO shards; dp * cp unless hybrid, 1 at zero 0
    sequence_parallel: bool = False
    tp_overlap: bool = False
    dp_overlap: bool = True
    recompute: Recompute = "none"
    recompute_layers: int | None = None  # a stage, dealt evenly over its chunks; None is all
    chunk_loss: bool = False
    chunk_size: int = 1024
    activation_offload: bool = False
    chunk_mbs: int | None = None  # None is the whole micro-batch
    router_aux_loss_coef: float = 0.0
    router_aux_loss_offload: bool = False
    attention: AttentionKernel = "flash"
    precision: Precision = "bf16"
    grad_dtype: GradDtype = "fp32"
    compile: bool = False
    schedule: Schedule = "none"
    stage_layers: tuple[int, ...] = ()  # layers of each of the pp * vpp chunks, in the model's order

    def but(self, **changes: Any) -> "Layout":
        """`dataclasses.replace` in a tenth of the time: a search makes many thousands of these."""
        changed = object.__new__(Layout)
        object.__setattr__(changed, "__dict__", self.__dict__ | changes)
        return changed

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule puts weights' gradients off, to fill its bubbles."""
        return self.schedule in ("zero-bubble", "dualpipev")

    @property
    def devices(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @property
    def expert_dp(self) -> int:
        """Copies of each expert."""
        return max(1, self.tp * self.cp * self.dp // (self.ep * self.etp))

    @property
    def hybrid(self) -> bool:
        """Whether state is sharded within groups, and replicated across them."""
        return self.zero > 0 and self.shard_size < self.dp * self.cp

    @property
    def length_multiple(self) -> int:
        """What a padded length must be a multiple of. A ring gives each rank two pieces."""
        pieces = 2 if self.cp > 1 and self.cp_mode == "ring" else 1
        return self.cp * math.lcm(pieces, self.tp if self.sequence_parallel else 1)

    def stage_of(self, chunk: int) -> int:
        """The stage that holds a chunk. DualPipeV folds the model into a V; the others deal it round."""
        if self.schedule == "dualpipev":
            return min(chunk, 2 * self.pp - 1 - chunk)
        return chunk % self.pp

    def chunks_of(self, stage: int) -> Sequence[int]:
        if self.schedule == "dualpipev":
            return (stage, 2 * self.pp - 1 - stage)
        return range(stage, self.pp * self.vpp, self.pp)

    def by_stage(self, by_chunk: Sequence[float]) -> list[float]:
        """Each stage's sum of a value that is given for each chunk."""
        if self.vpp == 1:
            return list(by_chunk)
        if self.schedule == "dualpipev":
            return [by_chunk[stage] + by_chunk[-1 - stage] for stage in range(self.pp)]
        return [sum(by_chunk[stage :: self.pp]) for stage in range(self.pp)]

    def recomputed(self) -> list[int]:
        """How many of each chunk's first layers `full` recomputes."""
        if self.recompute != "full" or self.recompute_layers is None:
            return [layers * (self.recompute == "full") for layers in self.stage_layers]
        each, extra = divmod(self.recompute_layers, self.vpp)
        most = [each + 1] * (extra * self.pp) + [each] * ((self.vpp - extra) * self.pp)
        return [
            layers if layers < limit else limit for layers, limit in zip(self.stage_layers, most, strict=True)
        ]
