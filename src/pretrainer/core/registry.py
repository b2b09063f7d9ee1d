"""Registries that map the names used in configs to classes and functions."""

import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

from pretrainer.core.errors import suggest

T = TypeVar("T")


@cache
def _entry_points(group: str, sys_path: tuple[str, ...]) -> dict[str, str]:
    """Return the installed entry points of a group. `sys_path` is only part of the cache key."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=group)}


class Registry(Generic[T]):
    """Maps names to objects. Built-in entries are `module:attribute` strings, imported on use.

    Installed packages add entries under the entry-point group `pretrainer.<kind>s`.
    """

    def __init__(self, kind: str, **built_in: str) -> None:
        self.kind = kind
        self._lazy = dict(built_in)
        self._loaded: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that registers an object under `name`."""

        def add(entry: T) -> T:
            self._loaded[name] = entry
            return entry

        return add

    def add(self, name: str, entry: T | str) -> None:
        """Add or replace an entry, given as an object or as a `module:attribute` string."""
        self._loaded.pop(name, None)
        if isinstance(entry, str):
            self._lazy[name] = entry
        else:
            self._loaded[name] = entry

    def import_paths(self) -> dict[str, str]:
        """Return each entry's `module:attribute` path, so that another process can import it."""
        loaded: dict[str, Any] = self._loaded
        paths = {name: f"{entry.__module__}:{entry.__qualname__}" for name, entry in loaded.items()}
        return self._lazy | paths

    def names(self) -> list[str]:
        """Return all names, including those from installed packages."""
        for name, path in _entry_points(f"pretrainer.{self.kind}s", tuple(sys.path)).items():
            self._lazy.setdefault(name, path)
        return sorted({*self._lazy, *self._loaded})

    def check(self, name: str) -> str:
        """Return `name` if it is registered, or raise a `ValueError` for pydantic to report."""
        if name not in self._lazy and name not in self._loaded and name not in self.names():
            raise ValueError(f"there is no {self.kind} {name!r}. {suggest(name, self.names())}")
        return name

    def __getitem__(self, name: str) -> T:
        if self.check(name) not in self._loaded:
            self._loaded[name] = pkgutil.resolve_name(self._lazy[name])
        return self._loaded[name]
