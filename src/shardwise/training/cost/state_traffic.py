"""What gathering, reducing and updating a stage's state adds to a step."""

from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.state import ModelState
from shardwise.training.cost.wrappers import Traffic


class StateTimes:
    """What a stage's state adds to a step, outside its forward and backward passes."""

    def __init__(self, reduce_s: float, update_s: float, gather_s: float, offload_s: float = 0.0) -> None:
        self.reduce_s = reduce_s  # the exposed gradient reduction, before the optimizer update
        self.update_s = update_s
        self.gather_s = gather_s  # the exposed all-gather of weights, after it
        self.offload_s = offload_s  # the part of the first and the third that waits for the host link


class StateTraffic:
    """For the stages of one layout."""

    def __init__(self, cost_model: CostModel, layout: Layout, state: ModelState) -> None:
        self._cost_model, self._state = cost_model, state
        self._count = cost_model.job.micro_batches(layout)
        rounds = hiding_rounds(layout.pp, layout.vpp, self._count) if layout.dp_overlap else 0.0
        waits = layout.pp > 1 and cost_model.job.framework.reduces_after_backward and not state.wrapped
        self._forward_rounds, self._backward_rounds = rounds, 0.0 if waits else rounds

    def times(
        self, *, dense: float, expert: float, lead: float, forward_s: float, backward_s: float
    ) -> StateTimes:
        """The times for a stage, given its parameters and its times for one micro-batch.

        The `lead` parameters are the first that forward needs and the last that backward finishes, so no
        compute can overlap their traffic.
        """
        state, count = self._state, self._count
        one, other = state.dense, state.expert
        gather_s = dense * one.gather_s + expert * other.gather_s
        reduce_s = dense * one.reduce_s + expert * other.reduce_s
        replicate_s = dense * one.replicate_s + expert * other.replicate_s
        update_s = dense * one.update_s + expert * other.update_s
        unhidden_share = min(1.0, lead / (dense + expert)) if dense + expert else 0.0
        forward = _Window(self._cost_model, self._forward_rounds * forward_s, unhidden_share)
        backward = _Window(self._cost_model, self._backward_rounds * backward_s, unhidden_share)

        if wrapped := state.wrapped:
            passes_s, offload_s = _wrapped_s(wrapped.traffic, count, forward, backward), 0.0
            if resident := wrapped.resident_traffic:
                resident_s = _wrapped_s(resident, count, forward, backward)
                offload_s = max(0.0, passes_s + gather_s - resident_s - resident.after_update_s)
            return StateTimes(passes_s, update_s, gather_s, offload_s)
        if not state.every_micro_batch:
            return StateTimes(
                backward.exposed_s(reduce_s + replicate_s), update_s, forward.exposed_s(gather_s)
            )
        # Shards are packed into a buffer before they travel, and unpacked after.
        copies_s = self._cost_model.kernels.elementwise_s(
            (dense + expert) * (4 * state.gathered_bytes + state.unreduced_bytes), 0
        )
        framework = self._cost_model.job.framework
        back_s = reduce_s + (gather_s if state.gathered_bytes else 0.0)
        replications = count if framework.replicates_every_micro_batch else 1
        all_back_s = (count - replications) * backward.exposed_s(back_s)
        all_back_s += replications * backward.exposed_s(back_s + replicate_s)
        gathers = count if state.gathered_bytes or framework.fp32_weights else 1
        return StateTimes(all_back_s + count * copies_s, update_s, gathers * forward.exposed_s(gather_s))


def hiding_rounds(pp: int, vpp: int, micro_batches: int) -> float:
    """So many passes of one micro-batch can hide a stage's traffic.

    With several chunks, the other chunks' last round runs while one chunk's gradients travel.
    """
    return max(1.0, min(pp, micro_batches) * (vpp - 1) / vpp)


class _Window:
    """So much compute, which can hide all but a share of a transfer."""

    def __init__(self, cost_model: CostModel, window_s: float, unhidden_share: float) -> None:
        self._cost_model, self._window_s, self._unhidden_share = cost_model, window_s, unhidden_share

    def exposed_s(self, transfer_s: float) -> float:
        share = self._unhidden_share
        return share * transfer_s + self._cost_model.exposed_s((1 - share) * transfer_s, self._window_s)


def _wrapped_s(traffic: Traffic, count: int, forward: _Window, backward: _Window) -> float:
    """What a wrapper adds to a step's `count` micro-batches."""
    each_s = forward.exposed_s(traffic.forward_s) + traffic.blocking_s
    last_s = backward.exposed_s(traffic.backward_s + traffic.last_backward_s)
    return count * each_s + (count - 1) * backward.exposed_s(traffic.backward_s) + last_s
