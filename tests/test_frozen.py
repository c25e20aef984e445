"""`frozen` against the standard library's frozen dataclasses."""

import copy
import inspect
import pickle
from dataclasses import KW_ONLY, FrozenInstanceError, asdict, dataclass, field, replace

import pytest

from shardwise.frozen import frozen


def classes(decorate):
    @decorate
    class Base:
        size: int
        name: str = "a"
        _: KW_ONLY
        parts: dict = field(default_factory=dict, hash=False)
        note: str = field(default="", compare=False, repr=False)
        cache: list = field(default_factory=list, init=False, compare=False)

        def __post_init__(self):
            if self.size < 0:
                raise ValueError("negative")

    @decorate
    class Child(Base):
        depth: int = 2

    return Base, Child


def behaviour(base, child):
    one, first = base(1, parts={"x": 1}, note="n"), asdict(child(2, "b", depth=4, note="n"))
    for refused, error in (
        (lambda: child(1, size=1), TypeError),
        (lambda: base(), TypeError),
        (lambda: base(1, cache=[]), TypeError),
        (lambda: base(1, "a", {}), TypeError),
        (lambda: child(-1), ValueError),
        (lambda: setattr(one, "size", 2), FrozenInstanceError),
        (lambda: delattr(one, "size"), FrozenInstanceError),
    ):
        with pytest.raises(error):
            refused()
    return [
        [repr(one), repr(child(1, "b", 3)), asdict(replace(one, size=2)), hash(one), hash(child(1))],
        [one == base(1, parts={"x": 1}), one == base(1), base(1) == child(1), copy.deepcopy(one) == one],
        first,
        base(1).parts is base(1).parts,
        [(name, each.kind) for name, each in inspect.signature(child).parameters.items()],
    ]


@pytest.mark.parametrize("earlier", [0, 100])
def test_it_behaves_as_a_frozen_dataclass(earlier):
    """A class has an `__init__` of its own only after many instances."""
    base, child = classes(frozen())
    assert [child(size, depth=size).depth for size in range(earlier)] == list(range(earlier))
    assert behaviour(base, child) == behaviour(*classes(dataclass(frozen=True, slots=True)))


@frozen(kw_only=True)
class Pair:
    left: int
    right: tuple = ()


def test_it_is_pickled_whole():
    assert pickle.loads(pickle.dumps(Pair(left=1, right=(2,)))) == Pair(left=1, right=(2,))
