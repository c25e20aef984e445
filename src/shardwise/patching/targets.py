"""Finding the place that a dotted path names, and writing to it in a way that can be undone."""

import importlib
import inspect
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardwise.errors import InputError, nearest

MISSING: Any = object()


class PatchError(InputError):
    """A patch has no target, or conflicts with another."""


@dataclass(frozen=True)
class Place:
    """An attribute of a module or class. With no holder, an entry of `sys.modules`."""

    holder: Any
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def read(self) -> Any:
        """The value, or `MISSING`. A class gives a static or class method as it was declared."""
        if self.holder is None:
            return sys.modules.get(self.name) or MISSING
        if isinstance(self.holder, type):
            return inspect.getattr_static(self.holder, self.name, MISSING)
        return getattr(self.holder, self.name, MISSING)

    def write(self, value: Any, undo: ExitStack) -> None:
        """Sets the value. Undoing deletes one that was absent or only inherited."""
        before = self._own().get(self.name, MISSING)
        self._set(value)
        undo.callback(self._set, before)

    def _own(self) -> Any:
        return sys.modules if self.holder is None else vars(self.holder)

    def _set(self, value: Any) -> None:
        if value is MISSING and self.name not in self._own():
            return
        if self.holder is None and value is MISSING:
            del sys.modules[self.name]
        elif self.holder is None:
            sys.modules[self.name] = value
        elif value is MISSING:
            delattr(self.holder, self.name)
        else:
            setattr(self.holder, self.name, value)


class Finder:
    """Resolves dotted paths. It reuses its dummy modules, as their importers keep them across a repatch."""

    def __init__(self) -> None:
        self._dummies: dict[str, ModuleType] = {}

    def find(self, target: str, create_dummy: bool, undo: ExitStack) -> Place:
        """The place of `target`. With `create_dummy` it may be empty, and missing modules are made."""
        names = target.split(".")
        holder: Any = None
        for depth, name in enumerate(names, 1):
            place, path, last = Place(holder, name), ".".join(names[:depth]), depth == len(names)
            value = place.read()
            # On the way, a submodule goes before a function that its package exports under the same name.
            if value is MISSING or not (last or isinstance(value, ModuleType | type)):
                module = _import(path) if holder is None or hasattr(holder, "__path__") else None
                value = module or value
            if value is MISSING and create_dummy and last and holder is not None:
                break
            if value is MISSING and create_dummy and isinstance(holder, ModuleType | None):
                value = self._dummy(path)
                place.write(value, undo)
                Place(None, path).write(value, undo)
            if value is MISSING:
                hint = "" if holder is None else nearest(name, dir(holder))
                raise PatchError(f"{path} does not exist{hint}")
            holder = value
        return place

    def _dummy(self, path: str) -> ModuleType:
        if path not in self._dummies:
            module = self._dummies[path] = ModuleType(path)
            module.__spec__, module.__path__ = ModuleSpec(path, None, is_package=True), []
        return self._dummies[path]


def _import(path: str) -> ModuleType | None:
    """The module, if there is one. One that exists but lacks a dependency is an error, not absent."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name != path:
            raise
        return None
