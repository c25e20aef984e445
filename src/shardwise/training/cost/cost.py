"""What one micro-batch costs a device in some layers."""

from typing import Any


class Cost:
    """Every field adds up over layers. None is changed once it is made.

    A search makes many thousands. So it is no named tuple, whose floats compiled code would have to box.
    """

    def __init__(
        self,
        forward_s: float = 0.0,
        backward_s: float = 0.0,
        weight_grad_s: float = 0.0,
        selective_s: float = 0.0,  # this and `full_s`: the time that each kind of recompute adds to backward
        full_s: float = 0.0,
        offload_s: float = 0.0,  # the part of `full_s` that waits for copies to and from the host
        saved_bytes: float = 0.0,
        selective_bytes: float = 0.0,  # this and the next: what is still saved under each kind of recompute
        full_bytes: float = 0.0,
        host_bytes: float = 0.0,  # activations offloaded to the host
        dense_parameters: float = 0.0,
        expert_parameters: float = 0.0,
        matmul_s: float = 0.0,  # this field and the later ones split forward plus backward by kind of work
        attention_s: float = 0.0,
        small_s: float = 0.0,
        host_s: float = 0.0,
        tp_s: float = 0.0,
        cp_s: float = 0.0,
        ep_s: float = 0.0,
        hidden_s: float = 0.0,  # what `ep_overlap` saves of `ep_s`, where it pairs two passes
    ) -> None:
        self.forward_s, self.backward_s, self.weight_grad_s = forward_s, backward_s, weight_grad_s
        self.selective_s, self.full_s, self.offload_s = selective_s, full_s, offload_s
        self.saved_bytes, self.selective_bytes = saved_bytes, selective_bytes
        self.full_bytes, self.host_bytes = full_bytes, host_bytes
        self.dense_parameters, self.expert_parameters = dense_parameters, expert_parameters
        self.matmul_s, self.attention_s, self.small_s, self.host_s = matmul_s, attention_s, small_s, host_s
        self.tp_s, self.cp_s, self.ep_s, self.hidden_s = tp_s, cp_s, ep_s, hidden_s
        self.work_s = forward_s + backward_s

    def plus(self, other: "Cost", count: float = 1.0) -> "Cost":
        """With so many of the other."""
        return self.plus_shares(other, count, count, count)

    def times(self, count: float) -> "Cost":
        """The cost of running the same weights `count` times: parameters are not multiplied."""
        return Cost().plus_shares(self, count, count, 1.0)

    def plus_shares(self, other: "Cost", times: float, sizes: float, parameters: float) -> "Cost":
        """With these multiples of the other's times, bytes and parameters."""
        return Cost(
            self.forward_s + times * other.forward_s,
            self.backward_s + times * other.backward_s,
            self.weight_grad_s + times * other.weight_grad_s,
            self.selective_s + times * other.selective_s,
            self.full_s + times * other.full_s,
            self.offload_s + times * other.offload_s,
            self.saved_bytes + sizes * other.saved_bytes,
            self.selective_bytes + sizes * other.selective_bytes,
            self.full_bytes + sizes * other.full_bytes,
            self.host_bytes + sizes * other.host_bytes,
            self.dense_parameters + parameters * other.dense_parameters,
            self.expert_parameters + parameters * other.expert_parameters,
            self.matmul_s + times * other.matmul_s,
            self.attention_s + times * other.attention_s,
            self.small_s + times * other.small_s,
            self.host_s + times * other.host_s,
            self.tp_s + times * other.tp_s,
            self.cp_s + times * other.cp_s,
            self.ep_s + times * other.ep_s,
            self.hidden_s + times * other.hidden_s,
        )

    def but(self, **changes: Any) -> "Cost":
        """A copy with these changes."""
        changed = Cost().plus(self)
        for name, value in changes.items():
            setattr(changed, name, value)
        changed.work_s = changed.forward_s + changed.backward_s
        return changed


def redone_s(cost: Cost, recompute: str) -> float:
    """The time that a kind of recompute adds to backward."""
    return 0.0 if recompute == "none" else cost.full_s if recompute == "full" else cost.selective_s


def kept_bytes(cost: Cost, recompute: str) -> float:
    """What is still saved under a kind of recompute."""
    if recompute == "none":
        return cost.saved_bytes
    return cost.full_bytes if recompute == "full" else cost.selective_bytes
