"""Loading the benchmarks that `validation.tasks` runs during training. This needs no torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.discovery.locate import locate
from pretrainer.evaluation.benchmarks.dispatch import load_items
from pretrainer.evaluation.benchmarks.lm_eval import require_harness
from pretrainer.evaluation.config import TaskEntry
from pretrainer.evaluation.source_names import source_names


@dataclass(frozen=True)
class Suite:
    """An entry of `validation.tasks`, with its items."""

    key: str  # such as validation.tasks.0
    entry: TaskEntry
    options: Any
    label: str | None  # `lm-eval` has none by default, since its tasks have names of their own
    items: Sequence[Any]  # `lm-eval` loads its own

    @property
    def is_harness(self) -> bool:
        return self.entry.name == "lm-eval"

    def harness_label(self, task: str) -> str:
        """Return the name under which the scores of one of the harness's tasks are logged."""
        return f"{self.label}/{task}" if self.label else task

    @property
    def labels(self) -> list[str]:
        """The names under which its scores are logged."""
        if self.is_harness:
            return list(map(self.harness_label, self.options.tasks))
        return [str(self.label)]


@contextmanager
def errors_under(key: str) -> Iterator[None]:
    """Make an error that was worded for `eval --task` name the entry `key` instead."""
    try:
        yield
    except UserError as error:
        message = str(error)
        if message.startswith("task."):
            raise UserError(key + message.removeprefix("task")) from None
        raise UserError(f"{key}: {message}") from None


def _load(key: str, entry: TaskEntry) -> Suite:
    options = entry.options(key)
    entries = DataConfig(valid=entry.data).corpora("valid")
    corpora = [locate(corpus, f"{key}.data") for corpus in entries]
    with errors_under(key):
        if entry.name == "lm-eval":
            require_harness()
            return Suite(key, entry, options, entry.label, ())
        label = entry.label or (source_names(corpora)[0] if corpora else entry.name)
        return Suite(key, entry, options, label, load_items(entry.name, options, corpora))


def load_suites(entries: Sequence[TaskEntry]) -> list[Suite]:
    """Read each entry's items, and require that their scores get distinct names."""
    suites = [_load(f"validation.tasks.{index}", entry) for index, entry in enumerate(entries)]
    taken: set[str] = set()
    for suite in suites:
        if repeated := taken.intersection(suite.labels):
            raise UserError(
                f"{suite.key}.label: an earlier entry's scores are called {min(repeated)} too. "
                "Give this one a label of its own."
            )
        taken.update(suite.labels)
    return suites
