"""What separates one estimate from another, in words."""

from collections.abc import Sequence

from shardwise.training.estimate import Estimate
from shardwise.training.explain import TIME_PARTS

_SETTINGS = (
    *("precision", "tp", "pp", "vpp", "cp", "ep", "etp", "micro_batch", "zero"),
    *("recompute", "recompute_layers", "cp_mode", "sequence_parallel", "tp_overlap"),
    *("chunk_loss", "activation_offload", "chunk_mbs"),
)


def count_too_close(plans: Sequence[Estimate], tie: float) -> int:
    """How many of the other plans are within the share `tie` of the first."""
    return sum(each.step_time_s < (1 + tie) * plans[0].step_time_s for each in plans[1:])


def contrast(best: Estimate, other: Estimate, too_close: int) -> str:
    """Why `best` beats the runner-up, `other`."""
    changes = [f"{other.devices} of {other.device}"] * (
        (best.device, best.devices) != (other.device, other.devices)
    )
    dense = best.model.parameters == best.model.active_parameters
    for name in _SETTINGS:
        value = getattr(other.layout, name)
        if value != getattr(best.layout, name) and value is not None and not (name == "etp" and dense):
            changes.append(f"{name} {str(value).lower()}")
    if best.vision and other.vision:
        differing = other.vision.settings.items() - best.vision.settings.items()
        changes += [f"{name} {value}" for name, value in sorted(differing)]
    gap = other.step_time_s / best.step_time_s - 1
    extra_s = {part: other.time_breakdown_s[part] - time_s for part, time_s in best.time_breakdown_s.items()}
    lost, won = max(extra_s, key=extra_s.__getitem__), min(extra_s, key=extra_s.__getitem__)
    words = f"The runner-up ({', '.join(changes)}) is {gap:.1%} slower"
    if extra_s[lost] > 0:
        words += f": it loses {extra_s[lost]:.3g} s a step to {TIME_PARTS[lost]}"
        if -extra_s[won] > extra_s[lost] / 5:
            words += f", and wins back {-extra_s[won]:.3g} s on {TIME_PARTS[won]}"
    if too_close:
        words += f". The first {too_close + 1} are too close to call without a run"
    return words + "."
