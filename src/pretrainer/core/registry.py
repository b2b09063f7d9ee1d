"""Names that configs can refer to, extensible by decorator or entry point."""

import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

from pretrainer.core.errors import suggest

T = TypeVar("T")


@cache
def _installed(group: str, searched: tuple[str, ...]) -> dict[str, str]:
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
        def add(entry: T) -> T:
            self._loaded[name] = entry
            return entry

        return add

    def add(self, name: str, entry: T | str) -> None:
        self._loaded.pop(name, None)
        if isinstance(entry, str):
            self._lazy[name] = entry
        else:
            self._loaded[name] = entry

    def places(self) -> dict[str, str]:
        """Say where another process can import each entry from."""
        loaded: dict[str, Any] = self._loaded
        return self._lazy | {k: f"{x.__module__}:{x.__qualname__}" for k, x in loaded.items()}

    def names(self) -> list[str]:
        for name, place in _installed(f"pretrainer.{self.kind}s", tuple(sys.path)).items():
            self._lazy.setdefault(name, place)
        return sorted({*self._lazy, *self._loaded})

    def check(self, name: str) -> str:
        """Return `name`, or raise the ValueError that a config validator reports."""
        if name not in self._lazy and name not in self._loaded and name not in self.names():
            raise ValueError(f"there is no {self.kind} {name!r}. {suggest(name, self.names())}")
        return name

    def __getitem__(self, name: str) -> T:
        if self.check(name) not in self._loaded:
            self._loaded[name] = pkgutil.resolve_name(self._lazy[name])
        return self._loaded[name]
