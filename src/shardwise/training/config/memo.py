"""Memoizing a function of a layout on only the settings that it reads.

The function is given a layout with those settings and no others. Reading any other raises an error, so a
cache key cannot silently leave a setting out.
"""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter, itemgetter
from typing import Any, Final, NoReturn, TypeVar

from shardwise.training.config.layout import DEFAULTS, SETTINGS, Layout, settings_of

Result = TypeVar("Result")


class _Withheld:
    """A descriptor that raises for a setting outside the scope. An instance's own value takes precedence."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layout: object, owner: object) -> NoReturn:
        raise LookupError(
            f"A memoized function read {self._name}, which is outside its scope. "
            f"Is {SETTINGS[self._name].step!r} the right step for it?"
        )


_PartialLayout: Final[Any] = type("PartialLayout", (Layout,), {name: _Withheld(name) for name in SETTINGS})


def filled(layout: Layout) -> Layout:
    """The layout that a memoized function was given, with defaults for the settings outside its scope."""
    return layout_of(Layout, DEFAULTS | layout.__dict__)


class Scope:
    """The settings of some steps of the search, with those in `plus` added and those in `less` removed.

    A new setting joins every scope that names its step.
    """

    def __init__(self, *steps: str, plus: Iterable[str] = (), less: Iterable[str] = ()) -> None:
        self.names = sorted({*settings_of(*steps), *plus}.difference(less))
        self.key: Callable[[Layout], tuple[Any, ...]] = attrgetter(*self.names)

    def memoize(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function` takes a layout, and then any hashable arguments."""
        return _Memo(self.names, function).get


class _Table:
    """One job's results. The `settings` of its first layout are quicker to copy than to gather anew."""

    def __init__(self, fixed: Hashable, settings: dict[str, Any]) -> None:
        self.fixed, self.settings = fixed, settings
        self.results: dict[Hashable, Any] = {}


class _Memo:
    """The settings of the job are half of a key, and seldom change. So each job has a table of its own."""

    def __init__(self, names: list[str], function: Callable[..., Any]) -> None:
        fixed = [name for name in names if SETTINGS[name].step == "job"]
        free = [name for name in names if name not in fixed]
        self._names, self._free, self._function = names, free, function
        self._fixed_in, self._free_in = _values_of(fixed), _values_of(free)
        self._tables: dict[Hashable, _Table] = {}
        self._last = _Table(object(), {})

    def get(self, layout: Layout, *arguments: Hashable) -> Any:
        settings = layout.__dict__
        try:
            fixed, free = self._fixed_in(settings), self._free_in(settings)
        except KeyError as withheld:
            getattr(layout, withheld.args[0])  # which says what is wrong
            raise
        table = self._last
        if fixed != table.fixed:
            if fixed not in self._tables:
                self._tables[fixed] = _Table(fixed, {name: settings[name] for name in self._names})
            table = self._last = self._tables[fixed]
        key: Hashable = free, arguments
        if (result := table.results.get(key, self)) is self:
            own = table.settings.copy()
            for name in self._free:
                own[name] = settings[name]
            result = table.results[key] = self._function(layout_of(_PartialLayout, own), *arguments)
        return result


def layout_of(kind: type[Layout], settings: dict[str, Any]) -> Layout:
    """One that has only these settings. The class says what reading any other does."""
    layout = object.__new__(kind)
    object.__setattr__(layout, "__dict__", settings)
    return layout


def _values_of(names: list[str]) -> Callable[[dict[str, Any]], Any]:
    return itemgetter(*names) if names else lambda _: ()


# All that the cost of a layer depends on.
LAYER_COST = Scope("job", "layers", "experts", "features")
