"""Stages that are FSDP2 modules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


@contextmanager
def reduced_once(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Backward passes keep gradients local and weights gathered. The weights end up sharded again."""
    from torch.distributed.fsdp import FSDPModule

    roots = [module for module in modules if isinstance(module, FSDPModule)]

    def reduce_in_backward(wanted: bool) -> None:
        for root in roots:
            root.set_is_last_backward(wanted)
            root.set_reshard_after_backward(wanted)
            root.set_requires_gradient_sync(wanted)

    reduce_in_backward(False)
    try:
        yield
    finally:
        reduce_in_backward(True)
    for root in roots:
        for unit in root.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()


def weights_that_can_wait(module: nn.Module) -> list[nn.Parameter]:
    """Units with no root above them reduce in each backward pass, and would miss a later gradient."""
    from torch.distributed.fsdp import FSDPModule

    rootless = not isinstance(module, FSDPModule) and any(
        isinstance(each, FSDPModule) for each in module.modules()
    )
    return [] if rootless else list(module.parameters())
