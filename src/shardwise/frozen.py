"""Frozen dataclasses that are quick to define.

`dataclass` compiles six methods of each class from text, and a command defines about a hundred classes as it
starts, which would make an estimate about 8% slower. Here only `__init__` has code of its own, which is
compiled once a class has had many instances. There is no `InitVar` and no ordering: use `dataclass` for
those.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields, is_dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)

_FEW = 50  # instances, which take about as long to fill in as an `__init__` does to compile


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(*, kw_only: bool = False, slots: bool = True) -> Callable[[Class], Class]:
    """As `dataclass(frozen=True)`. A class with a `cached_property` cannot have `slots`."""

    def decorate(plain: Class) -> Class:
        plain.__doc__ = plain.__doc__ or plain.__name__  # or `dataclass` would work out its signature
        options = {"frozen": is_dataclass(plain), "kw_only": kw_only}  # a subclass must be as its base is
        made: Any = dataclass(slots=slots, init=False, eq=False, repr=False, **options)(plain)
        made.__dataclass_params__.frozen = True
        compared = _values_of([each for each in fields(made) if each.compare])
        hashed = _values_of([each for each in fields(made) if each.compare and each.hash is not False])

        def equals(self: object, other: object) -> Any:
            return compared(self) == compared(other) if other.__class__ is self.__class__ else NotImplemented

        methods = {
            "__init__": _LateInit(made),
            "__eq__": equals,
            "__hash__": lambda self: hash(hashed(self)),
            "__repr__": _printed,
            "__getstate__": _state,
            "__setstate__": _restore,
            "__setattr__": _refuse,
            "__delattr__": _refuse,
        }
        for name, method in methods.items():
            if vars(made).get(name) is None:  # the class's own method wins
                setattr(made, name, method)
        return made  # type: ignore[no-any-return]

    return decorate


class _LateInit:
    """Stands for `__init__` while a class has few instances, and then puts the real one in its place."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._made, self._fields = owner, 0, fields(owner)
        self._positional = [each.name for each in self._fields if each.init and not each.kw_only]
        self._taken = {each.name for each in self._fields if each.init}

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        self._made += 1
        if instance is None or self._made > _FEW:
            return self._real().__get__(instance, kind)
        return partial(self._fill, instance)

    def _real(self) -> Any:
        self._owner.__init__ = init = _init_of(self._owner)
        return init

    def _fill(self, instance: Any, /, *arguments: Any, **keywords: Any) -> None:
        given = dict(zip(self._positional, arguments, strict=False), **keywords)
        is_right = len(given) == len(arguments) + len(keywords) and self._taken.issuperset(keywords)
        for each in self._fields:
            if (value := given.get(each.name, each.default)) is MISSING and callable(each.default_factory):
                value = each.default_factory()
            if value is not MISSING:
                object.__setattr__(instance, each.name, value)
            elif each.init:
                is_right = False
        if not is_right:
            self._real()(instance, *arguments, **keywords)  # which says what is wrong
        elif hasattr(instance, "__post_init__"):
            instance.__post_init__()


def _init_of(owner: type) -> Any:
    names: dict[str, Any] = {"_set": object.__setattr__, "_missing": MISSING}
    positional, keywords, body = ["self"], list[str](), ["pass"]
    for each in fields(owner):
        name, has_factory = each.name, each.default_factory is not MISSING
        has_default = has_factory or each.default is not MISSING
        names |= {f"_default_{name}": each.default, f"_make_{name}": each.default_factory}
        default = f"_make_{name}()" if has_factory else f"_default_{name}"
        if each.init:
            parameters = keywords if each.kw_only else positional
            parameters.append(f"{name}=_default_{name}" if has_default else name)
            value = f"{default} if {name} is _missing else {name}" if has_factory else name
            body.append(f"_set(self, {name!r}, {value})")
        elif has_default:
            body.append(f"_set(self, {name!r}, {default})")
    if hasattr(owner, "__post_init__"):
        body.append("self.__post_init__()")
    signature = ", ".join([*positional, "*", *keywords] if keywords else positional)
    exec(f"def __init__({signature}): {'; '.join(body)}", names)
    names["__init__"].__qualname__ = f"{owner.__qualname__}.__init__"
    return names["__init__"]


def _values_of(chosen: list[Field[Any]]) -> Callable[[Any], Any]:
    return attrgetter(*(each.name for each in chosen)) if chosen else type


def _printed(self: Any) -> str:
    values = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({values})"


def _state(self: Any) -> list[Any]:
    return [getattr(self, each.name) for each in fields(self)]


def _restore(self: Any, state: list[Any]) -> None:
    for each, value in zip(fields(self), state, strict=True):
        object.__setattr__(self, each.name, value)


def _refuse(self: object, name: str, *value: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change field {name!r}")
