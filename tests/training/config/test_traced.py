"""A function that is memoized on what it reads, against the function itself."""

import random

import pytest

from shardwise.training.config.layout import Layout
from shardwise.training.config.memo import Scope
from shardwise.training.config.traced import Traced

CHOICES = {"tp": (1, 2), "pp": (1, 2, 4), "cp": (1, 2), "dp": (1, 2), "zero": (0, 1), "ep": (1, 8)}


def rule(layout):
    """What it reads depends on what it finds, and some is read by a property of a changed copy."""
    if layout.zero:
        return layout.but(tp=4).devices if layout.pp > 1 else None
    return layout.ep + layout.tp


def test_it_gives_what_the_function_does_and_calls_it_once_for_what_is_read():
    calls, draw = [], random.Random(0)
    traced = Traced(lambda layout: calls.append(1) or rule(layout))
    for _ in range(1000):
        layout = Layout(**{name: draw.choice(values) for name, values in CHOICES.items()})
        changes = {name: draw.choice(CHOICES[name]) for name in draw.sample(sorted(CHOICES), 2)}
        assert traced.of(layout, changes) == rule(layout.but(**changes))
        assert traced.of(layout) == rule(layout)
    assert len(calls) == 2 * 2 + 1 + 2 * 2 * 2


def test_a_setting_outside_a_scope_is_still_withheld():
    inside = Scope(plus=("zero", "ep")).memoize(Traced(rule).of)
    with pytest.raises(LookupError, match="tp"):
        inside(Layout())
