"""Why a layout cannot run. Each rule is checked here and nowhere else.

The rules come in groups, in the order that the search fixes its choices, so that it can ask about a
layout that is only partly chosen. These hold for any framework, given its traits. A rule that only one
framework has is in that framework's folder, and `framework_rules.py` applies it.
"""

from itertools import chain
from typing import get_args

from shardwise.training.config.declaration import SearchStep
from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.rules.arithmetic import (
    arithmetic_violations,
    schedule_shape_violations,
    split_violations,
)
from shardwise.training.config.rules.data_parallel import (
    dense_state_violations,
    expert_state_violations,
    grid_violations,
    state_violations,
)
from shardwise.training.config.rules.framework_rules import (
    context_launch_violations,
    launch_violations,
    setting_violations,
    unsupported,
)
from shardwise.training.config.rules.layers import (
    expert_violations,
    job_violations,
    layer_violations,
    length_violations,
    width_violations,
)
from shardwise.training.config.rules.modules import module_violations
from shardwise.training.config.rules.pipeline import (
    lead_violations,
    pipeline_violations,
    recompute_violations,
    schedule_violations,
    stage_violations,
)

__all__ = [
    "arithmetic_violations",
    "context_launch_violations",
    "dense_state_violations",
    "expert_state_violations",
    "expert_violations",
    "grid_violations",
    "job_violations",
    "launch_violations",
    "layer_violations",
    "lead_violations",
    "length_violations",
    "module_violations",
    "pipeline_violations",
    "recompute_violations",
    "refusal",
    "schedule_shape_violations",
    "schedule_violations",
    "setting_violations",
    "split_violations",
    "stage_violations",
    "state_violations",
    "unsupported",
    "width_violations",
]


def refusal(job: Job, layout: Layout) -> str | None:
    """The first reason why the layout cannot be built, or None. See also `launch_violations`."""
    groups = (
        arithmetic_violations,
        job_violations,
        layer_violations,
        grid_violations,
        state_violations,
        pipeline_violations,
        recompute_violations,
        stage_violations,
    )
    violations = chain.from_iterable(group(job, layout) for group in groups)
    return next(chain(violations, unsupported(job, layout, *get_args(SearchStep))), None)
