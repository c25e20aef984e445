"""Memoizing a function of a layout on the settings that it turns out to read.

A rule may read any setting of its step, but most read two or three. So each result is filed in a decision
tree, under the settings that were read for it. `memo.py` is quicker for a function that reads many.
"""

from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar, cast

from shardwise.training.config.layout import SETTINGS, Layout
from shardwise.training.config.memo import layout_of

Result = TypeVar("Result")

_TRACE: Final = "_trace"


class _Noted:
    """A descriptor that gives a setting's value, and notes it. One that `Layout.but` set is not noted."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layout: Any, owner: object) -> Any:
        settings, read = layout.__dict__[_TRACE]
        read[self._name] = settings[self._name]
        return read[self._name]


_TracedLayout: Final[Any] = type("TracedLayout", (Layout,), {name: _Noted(name) for name in SETTINGS})


class _Branch:
    """It leads on by the value of a `setting`. A leaf has none, but a `result`."""

    def __init__(self) -> None:
        self.setting, self.is_leaf = "", False
        self.result: Any = None
        self.branches: dict[object, _Branch] = {}


class Traced(Generic[Result]):
    """`function` must read the layout only through its attributes, and its result must hold no layout."""

    def __init__(self, function: Callable[[Layout], Result]) -> None:
        self._function, self._root = function, _Branch()

    def of(self, layout: Layout, changes: dict[str, Any] | None = None) -> Result:
        """The result for the layout with these changes."""
        settings: dict[str, Any] = layout.__dict__
        branch: _Branch | None = self._root
        while branch is not None and (name := branch.setting):
            branch = branch.branches.get(changes[name] if changes and name in changes else settings[name])
        if branch is not None and branch.is_leaf:
            return cast(Result, branch.result)
        return self._traced(settings | changes if changes else settings)

    def _traced(self, settings: dict[str, Any]) -> Result:
        read: dict[str, Any] = {}
        result, branch = self._function(layout_of(_TracedLayout, {_TRACE: (settings, read)})), self._root
        for name, value in read.items():
            branch.setting = name
            if value not in branch.branches:
                branch.branches[value] = _Branch()
            branch = branch.branches[value]
        branch.is_leaf, branch.result = True, result
        return result
