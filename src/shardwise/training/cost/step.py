"""The time of one training step."""

from math import fsum
from typing import NamedTuple

from shardwise.training.config.chunks import by_stage, head_stage
from shardwise.training.config.layout import Layout
from shardwise.training.cost.cost_model import CostModel
from shardwise.training.cost.layers import LayerCosts
from shardwise.training.cost.memory import stage_parameters
from shardwise.training.cost.state import ModelState
from shardwise.training.cost.state_traffic import StateTimes, StateTraffic
from shardwise.training.pipeline.replay import Timings, finish_times_s, steady_work_s
from shardwise.training.pipeline.schedules import Work, stage_order

_SEND_LAUNCHES = 6.0  # the host's work to hand a chunk's result on and take the next one in
_BLOCKING = ("gpipe", "1f1b")  # these wait for each send; the others go on computing
_KINDS = ("matmul_s", "attention_s", "small_s", "host_s", "tp_s", "cp_s", "ep_s")


class StepTiming(NamedTuple):
    """The inputs from which a step's time is computed."""

    cost_model: CostModel
    layout: Layout
    costs: LayerCosts
    timings: Timings
    states: list[StateTimes]
    # Set for variable lengths, where the other fields describe the mean micro-batch.
    known_finishes_s: list[float] | None = None

    def time_s(self) -> float:
        return self._from_finishes(self.finishes_s())

    def least_time_s(self) -> float:
        """A lower bound that needs no replay of the schedule: each stage's fill, work and drain times."""
        layout, (work_s, send_s) = self.layout, self.timings
        if layout.pp == 1:
            return self.time_s()
        count = self.cost_model.job.micro_batches(layout)
        forward_s, backward_s, splits = work_s[Work.FORWARD], work_s[Work.BACKWARD], layout.splits_backward
        finishes_s, wait_s, drain_s = [], 0.0, 0.0
        first_done_s = 0.0
        for stage, busy_s in enumerate(steady_work_s(layout, self.timings)):
            finishes_s.append(wait_s + count * busy_s)
            first_done_s = max(first_done_s, finishes_s[-1] + drain_s)
            wait_s += forward_s[stage] + send_s
            drain_s += 0.0 if splits else backward_s[stage] + send_s
        if not splits:
            finishes_s[0] = first_done_s
        return self._from_finishes(finishes_s)

    def breakdown_s(self) -> dict[str, float]:
        """The busiest stage's step time, by part. The parts add up to `time_s`."""
        layout, costs, count = self.layout, self.costs, self.cost_model.job.micro_batches(self.layout)
        stage_s = steady_work_s(layout, self.timings)
        stage, finishes_s = stage_s.index(max(stage_s)), self.finishes_s()
        parts = {
            name.removesuffix("_s"): count * layout.by_stage(costs.by_chunk(name, layout.stage_layers))[stage]
            for name in _KINDS
        }
        offload_s = count * layout.by_stage(costs.offloaded("offload_s", layout))[stage]
        parts["recompute"] = count * layout.by_stage(costs.recompute_s(layout))[stage] - offload_s
        parts["offload"] = offload_s
        if layout.ep_overlap:
            parts["ep"] -= count * layout.by_stage(_hidden_s(self.cost_model, layout, costs))[stage]
        if costs.tower:
            parts["vision"] = count * costs.tower.work_s if stage == 0 else 0.0
        parts["pp"] = count * 2 * layout.vpp * send_times_s(self.cost_model, layout, costs)[0]
        if layout.schedule == "dualpipev":
            order = stage_order(layout.schedule, layout.pp, layout.vpp, count, stage)
            hidden_s = fsum(parts.values()) - fsum(
                [self.timings.work_s[work][chunk] for work, chunk in order]
            )
            parts["ep"] = max(0.0, parts["ep"] - max(0.0, hidden_s))
        parts["bubble"] = max(0.0, max(finishes_s) - fsum(parts.values())) if layout.pp > 1 else 0.0
        update_s = max(state.update_s for state in self.states)
        whole_s = self._from_finishes(finishes_s)
        parts["dp"] = max(0.0, self._synchronised_s(finishes_s) - max(finishes_s) - update_s)
        link_s = min(parts["dp"], self.states[0].offload_s)
        parts["dp"] -= link_s
        parts["offload"] += link_s
        if layout.devices == 1:  # what is left is a wrapper's copies and casts
            parts["small"], parts["dp"] = parts["small"] + parts["dp"], 0.0
        parts["optimizer"] = update_s
        parts["overhead"] = whole_s - fsum(parts.values())
        return parts

    def finishes_s(self) -> list[float]:
        """When each stage has done its last pass."""
        if self.known_finishes_s:
            return self.known_finishes_s
        count = self.cost_model.job.micro_batches(self.layout)
        if self.layout.pp == 1:
            return [count * steady_work_s(self.layout, self.timings)[0]]
        return finish_times_s(self.layout, count, self.timings)

    def _synchronised_s(self, finishes_s: list[float]) -> float:
        """All stages agree on the gradients' norm before any updates its weights."""
        reduced_s = updated_s = 0.0
        for stage, state in enumerate(self.states):
            reduced_s = max(reduced_s, finishes_s[stage] + state.reduce_s)
            updated_s = max(updated_s, state.update_s + state.gather_s)
        return reduced_s + updated_s

    def _from_finishes(self, finishes_s: list[float]) -> float:
        return with_overheads_s(self.cost_model, self._synchronised_s(finishes_s))


def with_overheads_s(cost_model: CostModel, work_s: float) -> float:
    """The step with its overheads, which include stragglers: the more devices, the slower the slowest."""
    return work_s * cost_model.straggling + cost_model.step_overhead_s


def step_for(cost_model: CostModel, layout: Layout, costs: LayerCosts, state: ModelState) -> StepTiming:
    split = layout.stage_layers
    sending_s, send_s = send_times_s(cost_model, layout, costs)
    forward_s = [time_s + sending_s for time_s in costs.by_chunk("forward_s", split)]
    chunks, recompute_s = len(split), costs.recompute_s(layout)
    backward_s = [
        time_s + recompute_s[chunk] + sending_s
        for chunk, time_s in enumerate(costs.by_chunk("backward_s", split))
    ]
    if layout.ep_overlap:
        for chunk, both_s in enumerate(_hidden_s(cost_model, layout, costs)):
            forward_s[chunk] -= both_s / 2
            backward_s[chunk] -= both_s / 2
    work_s = [forward_s, backward_s]
    if layout.splits_backward:
        weight_grad_s = costs.by_chunk("weight_grad_s", split)
        work_s += [[backward_s[chunk] - weight_grad_s[chunk] for chunk in range(chunks)], weight_grad_s]
    if layout.schedule == "dualpipev":
        overlaps = cost_model.job.overlaps_routing(layout)
        traffic_s = [both_s / 2 if overlaps else 0.0 for both_s in costs.by_chunk("ep_s", split)]
        for own_s, other_s in ((forward_s, backward_s), (backward_s, forward_s)):
            work_s.append(
                [
                    own_s[chunk] - ep_s + cost_model.exposed_s(ep_s, other_s[chunk] - ep_s)
                    for chunk, ep_s in enumerate(traffic_s)
                ]
            )

    layer_parameters = min([kind.dense_parameters + kind.expert_parameters for kind in costs.kinds])
    (dense, expert), traffic = stage_parameters(costs, layout), StateTraffic(cost_model, layout, state)
    out_s, back_s = by_stage(forward_s, layout), by_stage(backward_s, layout)
    states = [
        traffic.times(
            dense=dense[stage],
            expert=expert[stage],
            lead=layer_parameters if stage else costs.embedding_parameters,
            forward_s=out_s[stage],
            backward_s=back_s[stage],
        )
        for stage in range(len(dense))
    ]
    if costs.shared_parameters and head_stage(layout):  # tied weights sum their gradients
        stages_group = cost_model.group(layout.pp, layout.devices // layout.pp)
        tie_s = cost_model.traffic_s(
            "send_recv", costs.shared_parameters * state.dense.gradient_bytes, stages_group
        )
        states[0].reduce_s += tie_s
    return StepTiming(cost_model, layout, costs, Timings(work_s, send_s), states)


def _hidden_s(cost_model: CostModel, layout: Layout, costs: LayerCosts) -> list[float]:
    """What `ep_overlap` saves each chunk on the mean micro-batch. DualPipeV has pairs of its own.

    A stage's first forward passes have no backward pass to pair with, nor its last backward passes a forward.
    """
    share = paired_share(layout.pp, cost_model.job.micro_batches(layout))
    share = 0.0 if layout.schedule == "dualpipev" else share
    return [share * time_s for time_s in costs.by_chunk("hidden_s", layout.stage_layers)]


def paired_share(pp: int, micro_batches: float) -> float:
    """Of the middle stage's passes. The search's bounds take it to depend only on the ratio of the two."""
    return max(0, 1 - pp / micro_batches)


def send_times_s(cost_model: CostModel, layout: Layout, costs: LayerCosts) -> tuple[float, float]:
    """What a send between stages costs the sender, and how much longer its result takes to arrive."""
    if layout.pp == 1:
        return 0.0, 0.0
    stages = cost_model.group(layout.pp, layout.devices // layout.pp)
    shares = layout.tp if cost_model.job.framework.scatters_sends and not layout.sequence_parallel else 1
    transfer_s = cost_model.traffic_s("send_recv", costs.boundary_bytes / shares, stages)
    if shares > 1:
        transfer_s += cost_model.traffic_s("all_gather", costs.boundary_bytes, cost_model.group(shares, 1))
    lost_s = transfer_s if layout.schedule in _BLOCKING else cost_model.exposed_s(transfer_s, transfer_s)
    launches = 0.0 if layout.cuda_graphs == "full" else _SEND_LAUNCHES
    if layout.schedule not in _BLOCKING and cost_model.constants.stack_details:
        launches *= cost_model.launch_gap  # the host issues them while the device computes
    return lost_s + launches * cost_model.launch_s, transfer_s - lost_s
