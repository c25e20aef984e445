"""A tower on devices of its own, as one more stage ahead of the language model's pipeline."""

from dataclasses import replace
from typing import NamedTuple

from shardwise.training.config.job import Job, Vision
from shardwise.training.config.layout import Layout
from shardwise.training.cost.allocator import Allocator, allocator_for
from shardwise.training.cost.cost_model import CostModel, cost_model_for
from shardwise.training.cost.memory import StageMemory, stage_memory
from shardwise.training.cost.state import state_for
from shardwise.training.cost.step import StepTiming, step_for
from shardwise.training.pipeline.replay import steady_work_s
from shardwise.training.pipeline.schedules import Work, in_flight
from shardwise.training.vision.cost import TowerModel, feature_bytes, transfer_s
from shardwise.training.vision.placement import tower_job, tower_layout


class TowerStage(NamedTuple):
    """One of the tower's devices. A pass is one of its micro-batches."""

    step: StepTiming  # as if it ran alone
    memory: StageMemory  # with one pass in flight
    transfer_s: float  # of a pass's features, and again of their gradients

    @property
    def passes(self) -> int:
        return self.step.cost_model.job.micro_batches(self.step.layout)

    @property
    def pass_s(self) -> float:
        return steady_work_s(self.step.layout, self.step.timings)[0] + 2 * self.transfer_s

    @property
    def allocator(self) -> Allocator:
        return allocator_for(self.step.cost_model.job, self.step.layout, self.step.cost_model.constants)

    def joined(self, language: StepTiming) -> StepTiming:
        """The step of tower and language model together.

        The slower hides all but one micro-batch of the other.
        """
        layout, finishes_s = language.layout, language.finishes_s()
        backward_s = self.step.timings.work_s[Work.BACKWARD][0] + self.transfer_s
        through_s = sum(steady_work_s(layout, language.timings))
        done_s = max(finishes_s[0] + self.pass_s, self.passes * self.pass_s + through_s)
        delay_s = done_s - backward_s - finishes_s[0]
        return language._replace(
            known_finishes_s=[*(finish_s + delay_s for finish_s in finishes_s), done_s],
            states=[*language.states, *self.step.states],
        )

    def peak(self, job: Job, layout: Layout) -> StageMemory:
        """The tower keeps what the language model's first chunk has in flight, and one micro-batch more."""
        count, own = job.micro_batches(layout), self.step.layout
        passes = min(self.passes, -(-(first_in_flight(job, layout) + 1) * self.passes // count))
        one = self.memory
        activations = one.activations + (passes - 1) * self.step.costs.kept_bytes(own)[0]
        return StageMemory(
            one.peak_point, one.weights, one.gradients, one.optimizer, activations, one.logits, one.workspace
        )


def first_in_flight(job: Job, layout: Layout) -> int:
    """The most micro-batches that the first chunk holds."""
    peaks = in_flight(layout.schedule, layout.pp, layout.vpp, job.micro_batches(layout))[0]
    return max(counts[0] for counts in peaks)


def tower_stage_of(step: StepTiming) -> TowerStage | None:
    """None unless the job has a tower on devices of its own."""
    vision = step.cost_model.job.vision
    return tower_stage_for(step.cost_model, vision, step.layout) if vision and vision.devices else None


def tower_stage_for(language: CostModel, vision: Vision, layout: Layout) -> TowerStage:
    """The transfer goes at the pace of whichever end has more to move for each device."""
    job, own = language.job, tower_layout(vision, layout)
    cost_model = cost_model_for(tower_job(replace(job, vision=vision), vision), language.constants)
    costs, state = TowerModel(cost_model, vision).costs(own), state_for(cost_model, own)
    sent_bytes = costs.boundary_bytes / own.tp
    received_bytes = feature_bytes(job, vision, layout) / (layout.tp * layout.cp)
    return TowerStage(
        step=step_for(cost_model, own, costs, state),
        memory=stage_memory(cost_model, own, costs, state)[0],
        transfer_s=transfer_s(language, max(sent_bytes, received_bytes)),
    )
