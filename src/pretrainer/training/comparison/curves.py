"""Draws the curves of several runs on shared axes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from markupsafe import Markup

from pretrainer.core.console import quantity
from pretrainer.training.comparison import columns
from pretrainer.training.comparison.stored_runs import StoredRun
from pretrainer.training.report import events
from pretrainer.training.report.axes import PLAIN_AXIS, Axis
from pretrainer.training.report.charts import COLORS, Mark, Series, chart
from pretrainer.training.report.history import Curve, History, Unit
from pretrainer.training.report.labels import STEPS, metric_title
from pretrainer.training.report.page import grid, note, section

UNITS: dict[Unit, str] = {"tokens": "tokens", "step": "steps", "seconds": "training time"}
LOG_AXIS_RATIO = 8  # between the longest and the shortest run
BLOWN_UP_LOSS = 30  # times the lowest; on a linear axis, it would flatten every other curve
_OTHER_LOSS = {"objective.name", "data.train", "data.seq_len", "stages", "tokens in data.train"}
FindCurve = Callable[[History], Curve]


def _training_loss(history: History) -> Curve:
    """Return the cross-entropy of a distilled run, whose loss has the teacher's term in it."""
    return history.curves["cross_entropy"] or history.curves["loss"]


def _x_axis(unit: Unit, longest: float) -> tuple[Axis, int]:
    """Return the axis, and the number of tokens, steps or seconds in one of its units."""
    if unit == "step":
        return STEPS, 1
    if unit == "tokens":
        return Axis("tokens", quantity, from_zero=True), 1
    name, size = ("seconds", 1)
    if longest >= 180:
        name, size = ("minutes", 60) if longest < 3 * 3600 else ("hours", 3600)
    return Axis(f"{name} of training", from_zero=True), size


class Curves:
    """Draws the runs against one unit. A run's style is its position among them."""

    def __init__(self, runs: Sequence[StoredRun], unit: Unit) -> None:
        self._runs, self._unit = runs, unit
        lengths = [run.history.last[unit] for run in runs if run.step]
        self._x, self._size = _x_axis(unit, max(lengths, default=0))
        log = bool(lengths) and max(lengths) > LOG_AXIS_RATIO * min(lengths)
        self._late_x = replace(self._x, from_zero=False, log=log)

    def _first_step(self, run: StoredRun) -> int:
        """Return where a run's curves begin. A branch leaves its parent's part to the parent."""
        parent = run.manifest.parent if run.manifest else None
        if parent and any(x.manifest and x.manifest.id == parent.id for x in self._runs):
            return parent.step
        return 0

    def _placed(self, run: StoredRun, curve: Curve) -> Curve:
        return [(x / self._size, y) for x, y in run.history.against(self._unit, curve)]

    def _marks(self, with_skips: bool) -> list[Mark]:
        """Return the runs' events. A boundary that several runs share is drawn once, in gray."""
        marks: dict[tuple[float, str], Mark] = {}
        for style, run in enumerate(self._runs):
            own = list(events.boundaries(run.manifest)) if run.manifest else []
            own += events.skip_marks(run.history) if with_skips else ()
            first = self._first_step(run)
            own = [mark for mark in own if first <= mark.x <= run.step]
            positions = self._placed(run, [(mark.x, 0) for mark in own])
            for mark, (x, _) in zip(own, positions, strict=True):
                if (x, mark.label) in marks:
                    marks[x, mark.label] = replace(mark, x=x, style=None)
                else:
                    marks[x, mark.label] = Mark(x, f"{run.name}: {mark.note}", mark.label, style)
        return list(marks.values())

    def _chart(
        self,
        title: str,
        find: FindCurve,
        second_half: bool = False,
        y: Axis = PLAIN_AXIS,
        skips: bool = False,
    ) -> Markup:
        series = []
        for style, run in enumerate(self._runs):
            if second_half and run.status in ("failed", "diverged"):
                continue  # it would flatten all the others
            first = max(self._first_step(run), run.step / 2 if second_half else 0)
            points = self._placed(run, [point for point in find(run.history) if point[0] >= first])
            markers = None if len(self._runs) <= COLORS or len(points) == 1 else False
            series.append(Series(run.name, points, style, markers=markers))
        values = [value for one in series for _, value in one.points]
        if values and min(values) > 0 and max(values) > BLOWN_UP_LOSS * max(1, min(values)):
            y = replace(y, log=True)
        x = self._late_x if second_half else self._x
        return chart(title, series, x, y, self._marks(skips), legend=False)

    def _whole_and_late(self, title: str, find: FindCurve, skips: bool = False) -> Iterator[Markup]:
        """Draw a metric twice, since the fall of the first steps hides the later differences."""
        yield self._chart(title, find, skips=skips)
        yield self._chart(f"{title}, second half of each run", find, second_half=True, skips=skips)

    def sections(self, result: columns.Result) -> Iterator[Markup]:
        pooled: list[Markup] = []
        names = columns.shown_metrics(result)
        if names == ["loss", "bits_per_byte"] and len(result["metrics"]) == 1:
            names = ["loss"]  # with one tokenizer, the two curves have the same shape
        for name in names:
            find = partial(_validation_curve, (name,))
            pooled += self._whole_and_late(metric_title(name), find)
        yield section("Validation", grid(pooled))

        sources: list[Markup] = []
        for source, name in columns.source_metrics(result):
            find = partial(_validation_curve, ("sources", source, name))
            sources += self._whole_and_late(f"{source}: {metric_title(name).lower()}", find)
        yield section("Validation by source", grid(sources))

        suites = [
            self._chart(f"{suite}: {name}", partial(History.suite_curve, suite=suite, metric=name))
            for suite, name in columns.task_metrics(result)
        ]
        yield section("Tasks", grid(suites))

        from_zero = Axis(label="{:.3g}".format, from_zero=True)
        training = [
            *self._whole_and_late("Loss", _training_loss, skips=True),
            self._chart("Learning rate", lambda history: history.curves["lr"], y=from_zero),
            self._chart(
                "Gradient norm",
                lambda history: history.curves["grad_norm"],
                y=Axis(label="{:.3g}".format, log=True),
                skips=True,
            ),
        ]
        caveat = Markup()
        if _OTHER_LOSS & result["differences"].keys():
            caveat = note(
                "These runs differ in their examples or their objective, so their training losses "
                "do not say which is better."
            )
        yield section("Training", caveat, grid(training))


def _validation_curve(path: tuple[str, ...], history: History) -> Curve:
    return history.validation_curve(*path)
