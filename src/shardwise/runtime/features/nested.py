"""Walking the tuples, lists, mappings and dataclasses in which modules pass tensors.

Unlike PyTorch's pytrees, this needs no class to be registered, and a container in which nothing
changes stays the same object.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    parts = _parts(value)
    if parts is None:
        yield value
    else:
        for part in parts.values():
            yield from leaves(part)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each leaf changed, in the order of `leaves`."""
    parts = _parts(value)
    if parts is None:
        return change(value)
    changed = {key: map_leaves(change, part) for key, part in parts.items()}
    return value if all(changed[key] is parts[key] for key in parts) else _rebuilt(value, changed)


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(list(parts.values()))
    rebuilt = copy.copy(value)
    for key, part in parts.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)
    return rebuilt
