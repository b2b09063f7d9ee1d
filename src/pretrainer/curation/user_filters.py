"""Runs a user's own Python functions as stages."""

import hashlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pretrainer.core.errors import UserError, first_line, missing_extra, suggest
from pretrainer.core.files import file_digest, user_path
from pretrainer.curation.document import Document, Stage
from pretrainer.data.io.text_stream import find_damage

Filter = Callable[[Document], bool]


def _describe_failure(error: Exception) -> str:
    """Return an exception's type and message, and the line of the user's code that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if x.filename != __file__ and not x.filename.startswith("<frozen")]
    where = f" in {own[0].filename}, line {own[0].lineno}" if own else ""
    return f"{type(error).__name__}({first_line(error)}){where}"


@cache
def _import_file(path: Path, digest: str) -> Any:
    """Run a Python file as a module, once for each content. It may import its neighbours."""
    module = ModuleType(f"pretrainer_filter_{digest[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # An import could run stale bytecode, and would leave `__pycache__` in the user's folder.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _source_digest(function: Any) -> str:
    """Return a digest of the file that defines `function`, or "" if there is none."""
    with suppress(TypeError, OSError):
        return file_digest(Path(inspect.getfile(function)))
    return ""


class UserFilter(Stage):
    """Keeps the documents for which a function returns True. The function may change the text."""

    name: str  # the function's name, which is also the rule's

    def load(self) -> Filter:
        raise NotImplementedError

    def __call__(self, documents: Sequence[Document]) -> None:
        function = self.load()
        for document in documents:
            text = document.text
            try:
                keep = function(document)
            except Exception as error:
                raise UserError(
                    f"The filter {self.name} failed on {document.id}: {_describe_failure(error)}. "
                    "It is called with a document, whose text is `document.text`."
                ) from error
            if not isinstance(keep, bool | np.bool_):
                raise UserError(
                    f"The filter {self.name} returned {keep!r:.60} for {document.id}. Return True "
                    "to keep a document, or False to remove it. To change it, set `document.text`."
                )
            changed = document.text
            if changed is not text and (not isinstance(changed, str) or find_damage(changed)):
                raise UserError(
                    f"The filter {self.name} set the text of {document.id} to {changed!a:.60}. "
                    "Set it to a string of valid characters."
                )
            if not keep or not changed.strip():
                document.text = text
                document.remove(self.name, "the filter left no text" if keep else None)


class NamedFilter(UserFilter):
    """A function named as `FILE.py:FUNCTION` or `MODULE:FUNCTION`, which each worker imports."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._module, _, self._function = reference.rpartition(":")
        self.name = self._function
        if not self._module or not self._function.isidentifier():
            raise UserError(
                f"curate.filters: {reference!r} names no function. Write FILE.py:FUNCTION or "
                "MODULE:FUNCTION."
            )
        if self._module.endswith(".py"):
            path = user_path(self._module).absolute()
            if not path.is_file():
                raise UserError(f"curate.filters: {self._module} does not exist. Check the path.")
            self.shared_paths, self.fingerprint = (path,), file_digest(path)
        function = self.load()
        self.fingerprint = self.fingerprint or _source_digest(function)

    def load(self) -> Filter:
        try:
            if self.shared_paths:
                module = _import_file(self.shared_paths[0], self.fingerprint)
            else:
                module = pkgutil.resolve_name(f"{self._module}:")
        except Exception as error:
            raise UserError(
                f"curate.filters: cannot import {self._module}: {_describe_failure(error)}."
            ) from error
        function = getattr(module, self._function, None)
        if not callable(function):
            names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            raise UserError(
                f"curate.filters: {self._module} has no function {self._function}. "
                f"{suggest(self._function, names, 'Define it there.')}"
            )
        return function


class GivenFilter(UserFilter):
    """A function that was passed in Python. It is sent to the workers, and is never stored."""

    def __init__(self, function: Filter) -> None:
        try:
            import cloudpickle
        except ImportError:
            raise missing_extra("Passing a filter as a function", "curate") from None
        if not callable(function):
            raise UserError(f"filters: expected functions, not {function!r:.60}.")
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.name = name if name.isidentifier() else "filter"
        try:
            self._serialized = cloudpickle.dumps(function)
        except Exception as error:  # each object that cannot be sent has its own exception
            raise UserError(
                f"The filter {self.name} cannot be sent to the workers: {first_line(error)}. Put "
                "it in a file, and set curate.filters=FILE.py:FUNCTION."
            ) from None
        self.fingerprint = hashlib.sha256(self._serialized).hexdigest() + _source_digest(function)

    def load(self) -> Filter:
        import cloudpickle

        try:
            return cloudpickle.loads(self._serialized)
        except ImportError as error:
            raise UserError(
                f"A worker cannot load the filter {self.name}: {first_line(error)}. Install that "
                "module on every machine, or set curate.filters=FILE.py:FUNCTION."
            ) from None


def build_user_filters(
    filters: Sequence[str | Filter], taken_rules: Collection[str]
) -> list[Stage]:
    """Return a stage for each filter. Its rule is the function's name, numbered if taken."""
    taken = set(taken_rules)
    stages: list[Stage] = []
    for entry in filters:
        stage = NamedFilter(entry) if isinstance(entry, str) else GivenFilter(entry)
        name, number = stage.name, 1
        while stage.name in taken:
            number += 1
            stage.name = f"{name}_{number}"
        taken.add(stage.name)
        stage.title = "Your filters"
        stage.rules = {stage.name: f"The function {name} removed it."}
        stages.append(stage)
    return stages
