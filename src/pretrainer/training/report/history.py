"""Reads a run's metrics.jsonl into curves whose size does not depend on the run's length."""

import math
import re
import statistics
from codecs import BOM_UTF8
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic_core import from_json

from pretrainer.core import storage

Line = dict[str, Any]
Curve = list[tuple[float, float]]
Unit = Literal["tokens", "step", "seconds"]

MAX_POINTS = 400
BYTES_PER_LINE = 250  # roughly, to estimate the number of steps from the file's size
RECENT_STEPS = 100
PEAK_DEVIATIONS = 10  # in median absolute deviations, so almost 7 standard deviations
_CLOCK = ("step", "tokens", "seconds")
# These describe the machine or the schedule, so they also hold for a step that was skipped.
_ALWAYS_VALID = ("lr", "mfu", "peak_memory_bytes", "data_wait_seconds")
_NOT_CURVES = (*_CLOCK, "tokens_per_second", "stage", "spike_score")


def is_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def finite_scores(values: Any) -> Line:
    """Return the finite numbers of a mapping, and those of the mappings within it."""
    return {
        name: finite_scores(value) if isinstance(value, Mapping) else value
        for name, value in (values.items() if isinstance(values, Mapping) else ())
        if is_number(value) or isinstance(value, Mapping)
    }


def score(scores: Line, *path: str) -> float | None:
    """Return the number at a path such as ("sources", "zh", "loss"), or None."""
    value: Any = scores
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if is_number(value) else None


def _parse(text: bytes) -> Line | None:
    try:
        line = from_json(text.removeprefix(BOM_UTF8))
    except ValueError:
        return None
    if not isinstance(line, dict) or type(line.get("step")) is not int:
        return None
    if "loss" in line and not (is_number(line.get("tokens")) and is_number(line.get("seconds"))):
        return None
    return line


def _is_half_written(text: bytes) -> bool:
    """Return whether this may be the beginning of a line that a run is still writing."""
    return text.startswith(b"{") and not re.search(rb"[\x00-\x1f]", text)


class History:
    """What a run has logged. Each point of `curves` is the mean of `steps_per_point` steps."""

    def __init__(self, steps_per_point: int = 1) -> None:
        self.steps_per_point = steps_per_point
        self.curves: dict[str, Curve] = defaultdict(list)
        self.validations: dict[int, Line] = {}  # by step, on the same subset throughout
        self.last_validation: Line = {}  # of a finished run, on all of the data
        self.suites: dict[str, dict[int, Line]] = defaultdict(dict)  # by name and step
        self.skipped: list[Line] = []
        self.last: Line = dict.fromkeys(_CLOCK, 0)  # the newest step's line
        self.damaged_lines = 0
        self._clock = [self.last]
        self._pending: list[Line] = []
        self._recent: dict[str, deque[float]] = {
            name: deque(maxlen=RECENT_STEPS) for name in ("loss", "cross_entropy", "grad_norm")
        }

    @classmethod
    def read(cls, path: Path, max_points: int = MAX_POINTS) -> Self:
        """Read a file in one pass. It may be missing, or a run may still be appending to it."""
        size = storage.file_size(path)
        if not size:
            return cls()
        # With a power of two, a branch's points coincide with its parent's more often.
        steps_per_point = 2 ** max(0, math.ceil(math.log2(size / BYTES_PER_LINE / max_points)))

        def read_file() -> Any:
            history = cls(steps_per_point)
            with path.open("rb") as file:
                history._add_lines(file)
            return history

        return storage.retry_remote(path, read_file)

    def _add_lines(self, lines: Iterable[bytes]) -> None:
        for text in lines:
            line = _parse(text)
            if line is None or ("loss" in line and line["step"] <= self.last["step"]):
                if text.strip() and not _is_half_written(text):
                    self.damaged_lines += 1
            elif "loss" in line:
                self.last = line
                self._pending.append(line)
                if line["step"] % self.steps_per_point == 0:
                    self._add_point()
            elif "tasks" in line:
                for name, scores in finite_scores(line["tasks"]).items():
                    self.suites[name][line["step"]] = finite_scores(scores)
            else:
                self._add_validation(line)
        self._add_point()

    def _add_validation(self, line: Line) -> None:
        scores = finite_scores({name.removeprefix("valid_"): x for name, x in line.items()})
        subset = scores.pop("subset", None)
        self.validations[scores.pop("step")] = subset or scores
        self.last_validation = scores
        self._clock.append(self.last)

    def _add_point(self) -> None:
        lines, self._pending = self._pending, []
        if not lines:
            return
        trained = [line for line in lines if not line.get("skipped")]
        self.skipped += [line for line in lines if line.get("skipped")]
        middle = (lines[0]["step"] + lines[-1]["step"]) / 2
        for name in (trained or lines)[-1]:
            if name not in _NOT_CURVES:
                self._add_mean(name, lines if name in _ALWAYS_VALID else trained, middle)
        self._clock.append(self.last)
        before = next(line for line in reversed(self._clock) if line["step"] < lines[0]["step"])
        if (seconds := self.last["seconds"] - before["seconds"]) > 0:
            speed = (self.last["tokens"] - before["tokens"]) / seconds
            self.curves["tokens_per_second"].append((middle, speed))

    def _add_mean(self, name: str, lines: list[Line], middle: float) -> None:
        """Add a point. A spike that the mean would hide is drawn as well, at its own step."""
        values: list[float] = [line[name] for line in lines if is_number(line.get(name))]
        if not values:
            return
        mean, peak = statistics.fmean(values), max(values)
        points = [(middle, mean)]
        if (recent := self._recent.get(name)) is not None:
            recent.extend(values)
            around = np.array(values if len(values) > len(recent) else recent)
            usual = np.median(around)
            deviation = np.median(abs(around - usual))
            if peak - max(usual, mean) > PEAK_DEVIATIONS * deviation > 0:
                step = next(line["step"] for line in lines if line.get(name) == peak)
                rest = statistics.median_low(values)
                points = [(step, rest), (step, peak), (step, rest)]
        self.curves[name] += points

    def recent_mean(self, name: str) -> float | None:
        """Return a loss's mean over the last twentieth of the run, or `RECENT_STEPS` if fewer."""
        values = list(self._recent[name])[-max(1, self.last["step"] // 20) :]
        return statistics.fmean(values) if values else None

    @property
    def last_suites(self) -> dict[str, Line]:
        """The newest scores of each of `validation.tasks`, which run at their own intervals."""
        return {name: scores[max(scores)] for name, scores in self.suites.items()}

    def validation_curve(self, *path: str) -> Curve:
        return _curve(self.validations, path)

    def suite_curve(self, suite: str, metric: str) -> Curve:
        return _curve(self.suites.get(suite, {}), (metric,))

    def against(self, unit: Unit, curve: Curve) -> Curve:
        """Return a curve over steps as one over tokens or seconds."""
        if unit == "step" or not curve:
            return curve
        known = np.array([(line["step"], line[unit]) for line in self._clock], float)
        positions = np.interp([step for step, _ in curve], known[:, 0], known[:, 1])
        return [(x, y) for x, (_, y) in zip(positions.tolist(), curve, strict=True)]


def _curve(scores_by_step: Mapping[int, Line], path: tuple[str, ...]) -> Curve:
    values = ((step, score(scores, *path)) for step, scores in scores_by_step.items())
    return thinned([(step, value) for step, value in values if value is not None], MAX_POINTS)


def thinned(items: list[Any], count: int) -> list[Any]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return items
    return [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)]
