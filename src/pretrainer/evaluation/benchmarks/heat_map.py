"""Drawing retrieval accuracy by length and depth as an SVG heat map."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from pretrainer.core.console import one_line
from pretrainer.evaluation.benchmarks.longeval import DEPTHS

CELL, ROW, LEFT, TOP = 84, 44, 96, 48
# The two colours differ in lightness, so colour-blind readers can tell them apart.
_LOW = (253, 236, 214)
_HIGH = (24, 78, 140)


def _label(x: float, y: float, text: str, colour: str = "#222", anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{escape(text)}</text>'


def _cell(x: int, y: int, result: Mapping[str, Any] | None) -> str:
    box = f'<rect x="{x}" y="{y}" width="{CELL - 2}" height="{ROW - 2}"'
    if result is None:
        return f'{box} fill="none" stroke="#ddd"/>'
    accuracy = result["acc"]
    shade = ",".join(str(round(a + (b - a) * accuracy)) for a, b in zip(_LOW, _HIGH, strict=True))
    text = _label(x + CELL / 2, y + 26, f"{accuracy:.0%}", "#fff" if accuracy > 0.55 else "#222")
    return f'{box} fill="rgb({shade})"><title>{result["count"]} cases</title></rect>{text}'


def heat_map(title: str, by_size: Sequence[Mapping[str, Any]], unit: str) -> str:
    bottom = TOP + ROW * len(DEPTHS)
    parts = [
        _label(8, 22, one_line(title), anchor="start"),
        _label(LEFT - 8, TOP - 4, "depth", "#666", "end"),
    ]
    for row, depth in enumerate(DEPTHS):
        parts.append(_label(LEFT - 8, TOP + ROW * row + 26, depth, anchor="end"))
    for column, result in enumerate(by_size):
        x = LEFT + CELL * column
        parts += [_cell(x, TOP + ROW * n, result["by_depth"].get(d)) for n, d in enumerate(DEPTHS)]
        parts.append(_label(x + CELL / 2, bottom + 16, f"{result['size']:,} {unit}"))
        parts.append(_label(x + CELL / 2, bottom + 32, f"{result['tokens']:,} tokens", "#666"))
    width, height = max(LEFT + CELL * len(by_size) + 8, 16 + 7 * len(title)), bottom + 44
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>\n"
    )
