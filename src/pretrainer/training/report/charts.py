"""Draws charts as inline SVG, so that a page needs no script and no network.

Positions are percentages, so a chart fills any width while its text and lines keep their size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from markupsafe import Markup

from pretrainer.training.report.axes import PLAIN_AXIS, Axis, Scale
from pretrainer.training.report.page import join, tag

Points = Sequence[tuple[float, float]]
GRID = 2000  # lines are rounded to this many positions along each axis
MAX_MARKERS = 25  # by default, a series with more points is a plain line
COLORS = 7  # as many as style.css defines
# Series differ in more than color: each has a marker's shape, and those past the seventh a dash.
SHAPES = (
    "M-3.4 0a3.4 3.4 0 1 0 6.8 0a3.4 3.4 0 1 0-6.8 0",
    "M-3-3h6v6h-6z",
    "M0-4.2 4 3h-8z",
    "M0-4.4 4.4 0 0 4.4-4.4 0z",
    "M0 4.2 4-3h-8z",
)
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
FIT_DASH = "5 4"


@dataclass(frozen=True)
class Series:
    """Points with a name. Series of the same `style` have the same color and marker.

    `errors` are vertical bars, as (x, low, high). `notes` are the points' tooltips.
    """

    name: str
    points: Points
    style: int | None = None  # by default, the series' position in the chart
    line: bool = True
    markers: bool | None = None
    dashed: bool = False
    hollow: bool = False
    errors: Sequence[tuple[float, float, float]] = ()
    notes: Sequence[str] = ()

    @property
    def has_markers(self) -> bool:
        if self.markers is None:
            return not self.line or len(self.points) <= MAX_MARKERS
        return self.markers


@dataclass(frozen=True)
class Mark:
    """An event at `x`: a vertical line with a short label, or without one a cross on the axis."""

    x: float
    note: str
    label: str = ""
    style: int | None = None  # that of the series that it belongs to


def _classes(style: int | None) -> str:
    return "soft" if style is None else f"s{style} color{style % COLORS}"


def _stroke(series: Series, path: str) -> Markup:
    dash = FIT_DASH if series.dashed else DASHES[(series.style or 0) // COLORS % len(DASHES)]
    return tag("path", class_="line", d=path, stroke_dasharray=dash)


def _marker(series: Series, x: str, y: str, note: str = "") -> Markup:
    shape = SHAPES[(series.style or 0) % len(SHAPES)]
    path = tag("path", class_="hollow" if series.hollow else None, d=shape)
    return tag("svg", tag("title", note) if note else "", path, x=x, y=y)


def swatch(series: Series) -> Markup:
    """Draw a sample of a series' line and marker, as a legend shows it."""
    line = _stroke(series, "M0 6h26") if series.line else ""
    marker = _marker(series, "13", "6") if series.has_markers else ""
    return tag("svg", line, marker, class_=f"swatch {_classes(series.style)}", aria_hidden="true")


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"


class _Plot:
    """The area inside the axes."""

    def __init__(self, x: Scale, y: Scale) -> None:
        self.x, self.y = x, y

    def left(self, value: float) -> str:
        return _percent(self.x.share(value))

    def top(self, value: float) -> str:
        return _percent(1 - self.y.share(value))

    def axes(self) -> Iterator[Markup]:
        for value, label in self.y.ticks():
            top = self.top(value)
            yield tag("line", class_="grid", x2="100%", y1=top, y2=top)
            yield tag("text", label, x=-7, y=top, dy=4, text_anchor="end")
        yield tag("line", class_="axis", x2="100%", y1="100%", y2="100%")
        for value, label in self.x.ticks():
            left = self.left(value)
            yield tag("line", class_="grid", x1=left, x2=left, y2="100%")
            yield tag("text", label, x=left, y="100%", dy=17, text_anchor="middle")
        yield tag("text", self.x.axis.title, x="50%", y="100%", dy=34, text_anchor="middle")
        if self.y.axis.title:
            title = tag("text", self.y.axis.title, transform="rotate(-90)", text_anchor="middle")
            yield tag("svg", title, x=-58, y="50%")

    def mark(self, mark: Mark, row: int) -> Markup:
        left = self.left(mark.x)
        if mark.label:
            anchor, dx = ("end", -4) if self.x.share(mark.x) > 0.8 else ("start", 4)
            drawn = tag("line", x1=left, x2=left, y2="100%") + tag(
                "text", mark.label, x=left, dx=dx, y=10 + 13 * row, text_anchor=anchor
            )
        else:
            drawn = tag("svg", tag("path", d="M-3-3 3 3M3-3-3 3"), x=left, y="100%")
        return tag("g", tag("title", mark.note), drawn, class_=f"mark {_classes(mark.style)}")

    def series(self, series: Series) -> Markup:
        parts = [tag("title", series.name)] if series.name else []
        if series.line:
            path = "M" + " ".join(
                f"{self.x.share(x) * GRID:.0f},{(1 - self.y.share(y)) * GRID:.0f}"
                for x, y in series.points
            )
            box = f"0 0 {GRID} {GRID}"
            parts.append(tag("svg", _stroke(series, path), viewBox=box, preserveAspectRatio="none"))
        for x, low, high in series.errors:
            left = self.left(x)
            parts.append(tag("line", x1=left, x2=left, y1=self.top(low), y2=self.top(high)))
            cap = tag("line", x1=-4, x2=4)
            parts += [tag("svg", cap, x=left, y=self.top(end)) for end in (low, high)]
        if series.has_markers:
            for (x, y), note in zip(series.points, series.notes, strict=True):
                parts.append(_marker(series, self.left(x), self.top(y), note))
        return tag("g", *parts, class_=f"series {_classes(series.style)}")


def _drawable(series: Series, position: int, x: Axis, y: Axis) -> Series:
    """Return the series with its defaults filled in, and only what the axes can show."""
    kept = [n for n, (a, b) in enumerate(series.points) if x.can_show(a) and y.can_show(b)]
    points = [series.points[n] for n in kept]
    notes = [series.notes[n] for n in kept if series.notes]
    if series.has_markers and not notes:
        notes = [f"{series.name}: {b:.5g} at {x.label(a)}".removeprefix(": ") for a, b in points]
    return replace(
        series,
        points=points,
        notes=notes,
        markers=series.has_markers,
        style=position if series.style is None else series.style,
        errors=[e for e in series.errors if x.can_show(e[0]) and all(map(y.can_show, e[1:]))],
    )


def chart(
    title: str,
    series: Sequence[Series],
    x: Axis,
    y: Axis = PLAIN_AXIS,
    marks: Sequence[Mark] = (),
    legend: bool = True,
) -> Markup:
    """Draw series on shared axes, or nothing if they have no point that the axes can show."""
    drawn = [_drawable(one, position, x, y) for position, one in enumerate(series)]
    drawn = [one for one in drawn if one.points]
    if not drawn:
        return Markup()
    points = [point for one in drawn for point in one.points]
    points += [(at, end) for one in drawn for at, *ends in one.errors for end in ends]
    plot = _Plot(Scale(x, [a for a, _ in points]), Scale(y, [b for _, b in points]))
    marks = [mark for mark in marks if x.can_show(mark.x) and 0 <= plot.x.share(mark.x) <= 1]
    marks.sort(key=lambda mark: (not mark.label, mark.x))
    picture = tag(
        "svg",
        *plot.axes(),
        *map(plot.series, drawn),
        *(plot.mark(mark, index % 3) for index, mark in enumerate(marks)),
        role="img",
        aria_label=title,
    )
    keys = [tag("span", swatch(one), tag("bdi", one.name)) for one in drawn if one.name and legend]
    return tag(
        "figure",
        tag("figcaption", title),
        tag("div", picture, class_="plot titled" if y.title else "plot"),
        tag("p", join(keys), class_="legend") if keys else "",
    )
