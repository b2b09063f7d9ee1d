"""Draws line charts as inline SVG, so that a report needs no script and no network."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]
LEFT, RIGHT, TOP, BOTTOM = 54, 16, 12, 40  # margins, in pixels


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        margin = abs(high) * 0.1 or 1
        low, high = low - margin, high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * unit for unit in (1, 2, 5, 10) if (high - low) / (power * unit) <= 5)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def line_chart(
    title: str,
    series: Mapping[str, Points],
    label: Callable[[float], str] = "{:.3g}".format,
    from_zero: bool = False,
    small: bool = False,
) -> str:
    """Draw each series over steps. Series with few points also get dots."""
    points = [point for line in series.values() for point in line]
    if not points:
        return ""
    width, height = (320, 190) if small else (480, 250)
    last_step = max(x for x, _ in points)
    values = [y for _, y in points]
    if from_zero:
        values.append(0)
    y_ticks = _ticks(min(values), max(values))

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        rise = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return (
            round(LEFT + (width - LEFT - RIGHT) * x / last_step, 1),
            round(height - BOTTOM - (height - BOTTOM - TOP) * rise, 1),
        )

    elements = []
    for tick in y_ticks:
        _, y = to_pixels(0, tick)
        elements.append(f'<path class="grid" d="M{LEFT} {y}H{width - RIGHT}"/>')
        elements.append(f'<text x="{LEFT - 7}" y="{y + 4}" text-anchor="end">{label(tick)}</text>')
    for tick in (tick for tick in _ticks(0, last_step) if tick <= last_step and tick == int(tick)):
        x, y = to_pixels(tick, y_ticks[0])
        elements.append(f'<text x="{x}" y="{y + 17}" text-anchor="middle">{tick:,.0f}</text>')
    elements.append(
        f'<text x="{(width + LEFT) / 2}" y="{height - 4}" text-anchor="middle">step</text>'
    )
    legend = []
    for index, (name, line) in enumerate(series.items()):
        pixels = [to_pixels(*point) for point in line]
        path = " ".join(f"{x},{y}" for x, y in pixels)
        elements.append(f'<polyline class="series{index}" points="{path}"/>')
        if len(line) <= 25:
            elements += [
                f'<circle class="series{index}" cx="{x}" cy="{y}" r="3"/>' for x, y in pixels
            ]
        if len(series) > 1 and line:
            legend.append(f' <span class="series{index}">● {escape(name)}</span>')
    return (
        f"<figure><figcaption>{escape(title)}{''.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">'
        f"{''.join(elements)}</svg></figure>"
    )
