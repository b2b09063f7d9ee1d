"""Carries a user's objectives, schedules, model classes and callbacks to another process."""

import importlib
import os
import pickle  # noqa: TID251 (only to check what multiprocessing is about to send)
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pretrainer.core.errors import UserError, first_line
from pretrainer.models.hf_wrapper.registry import CUSTOM
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config


@dataclass(frozen=True)
class UserCode:
    """What a new process must import to know the names that some configs use."""

    modules: list[str]  # those that define the objectives and the schedules
    classes: dict[str, dict[str, str]]  # the registered models' import paths, by role and type

    @classmethod
    def used_by(cls, configs: Sequence[Config]) -> Self:
        modules = {OBJECTIVES[config.objective.name].__module__ for config in configs}
        schedules = {config.optim.schedule for config in configs} - {"auto"}
        modules |= {SCHEDULES[name].__module__ for name in schedules}
        classes = {role: registry.import_paths() for role, registry in CUSTOM.items()}
        return cls(sorted(modules), classes)

    @property
    def imports(self) -> list[str]:
        """The names of all the modules involved."""
        paths = [path for entries in self.classes.values() for path in entries.values()]
        return self.modules + [path.partition(":")[0] for path in paths]

    def register(self) -> None:
        """Repeat the parent's registrations in this process."""
        for role, entries in self.classes.items():
            for model_type, entry in entries.items():
                CUSTOM[role].add(model_type, entry)
        for name in self.modules:
            importlib.import_module(name)


def main_is_script() -> bool:
    """Return whether another process can import `__main__`, unlike that of a notebook."""
    return os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))


def callbacks_need_main(callbacks: Sequence[Callback], key: str) -> bool:
    """Return whether a process must import the user's script to unpickle its copy of `callbacks`.

    `key` is the config key that asks for the processes.
    """
    other_fix = "start the ranks with torchrun" if key == "parallel.processes" else f"remove {key}"
    fix = f"Define them at the top level of a module or a script, or {other_fix}."
    try:
        needs_main = b"__main__" in pickle.dumps(callbacks)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise UserError(
            f"callbacks: {key} copies them to each process, but they cannot be pickled "
            f"({first_line(error)}). Open files in on_start. {fix}"
        ) from None
    if needs_main and not main_is_script():
        raise UserError(
            f"callbacks: the processes of {key} cannot import code from a notebook or an "
            f"interactive session. {fix}"
        )
    return needs_main
