"""Sums and counts over a pipeline's chunks. They are `Layout`'s, and stand apart so as to be compiled."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwise.training.config.layout import Layout


def by_stage(values: list[float], layout: "Layout") -> list[float]:
    """As `Layout.by_stage`, but it may give back the same list."""
    pp = layout.pp
    if len(values) == pp:
        return values
    if layout.schedule == "dualpipev":
        return [values[stage] + values[-1 - stage] for stage in range(pp)]
    sums = []
    for stage in range(pp):
        total, chunk = values[stage], stage + pp
        while chunk < len(values):
            total, chunk = total + values[chunk], chunk + pp
        sums.append(total)
    return sums


def head_stage(layout: "Layout") -> int:
    """The stage of the last chunk."""
    return 0 if layout.schedule == "dualpipev" else layout.pp - 1


def recomputed(stage_layers: tuple[int, ...], pp: int, vpp: int, layers: int) -> list[int]:
    """A stage's first chunks take what is left when its recomputed `layers` are shared evenly."""
    each, with_more = layers // vpp, layers % vpp * pp
    return [min(own, each + 1 if chunk < with_more else each) for chunk, own in enumerate(stage_layers)]
