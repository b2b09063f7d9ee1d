"""Compares a validation with a run's first one, which shows what it has learned or forgotten."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.state import TrainerState

Metrics = Mapping[str, Any]


def baseline_step(state: TrainerState, manifest: RunManifest) -> int:
    """Return the step from which the run trains on its own, and at which it is first validated."""
    changed_at = [ancestor.step for ancestor in manifest.ancestors if ancestor.changes]
    return max(changed_at, default=state.first_step)


def _coverage(metrics: Metrics) -> object:
    """Return a value that is equal for two validations of the same examples."""
    sources = metrics.get("sources", {})
    return metrics["tokens"], [(name, scores["tokens"]) for name, scores in sources.items()]


class ValidationHistory:
    """A run's validations on the subset, from step `since` on."""

    def __init__(self, since: int) -> None:
        self._since = since
        self._by_step: dict[int, Metrics] = {}

    @classmethod
    def read(cls, path: Path, since: int) -> "ValidationHistory":
        """Read the validation lines of a metrics.jsonl."""
        history = cls(since)
        with path.open("rb") as file:
            for text in (text for text in file if b'"valid_loss"' in text):
                with suppress(ValueError):  # a crash may have cut the line short
                    line = json.loads(text)
                    step = line.pop("step")
                    history.add(step, {key.removeprefix("valid_"): x for key, x in line.items()})
        return history

    def add(self, step: int, metrics: Metrics) -> None:
        if step >= self._since:
            self._by_step[step] = metrics.get("subset", metrics)

    def baseline(self, step: int) -> dict[str, Any] | None:
        """Return the metrics `after` this step, and those `before`, on the very same examples.

        They are from the first validation, unless the subset has changed since, as it does when a
        run is extended.
        """
        after = self._by_step.get(step)
        for first, before in self._by_step.items():
            if after and first < step and _coverage(before) == _coverage(after):
                return {"step": first, "before": before, "after": after}
        return None
