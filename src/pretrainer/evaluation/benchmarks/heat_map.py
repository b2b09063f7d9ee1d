"""Retrieval accuracy by length and depth, as one SVG picture."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from pretrainer.core.console import one_line
from pretrainer.evaluation.benchmarks.longeval import DEPTHS

CELL, ROW, LEFT, TOP = 84, 44, 96, 48
_LOW, _HIGH = (
    (253, 236, 214),
    (24, 78, 140),
)  # they differ in lightness, so any eye tells them apart


def _label(x: float, y: float, text: str, colour: str = "#222", anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{escape(text)}</text>'


def _cell(x: int, y: int, found: Mapping[str, Any] | None) -> str:
    box = f'<rect x="{x}" y="{y}" width="{CELL - 2}" height="{ROW - 2}"'
    if found is None:
        return f'{box} fill="none" stroke="#ddd"/>'
    share = found["acc"]
    shade = ",".join(str(round(a + (b - a) * share)) for a, b in zip(_LOW, _HIGH, strict=True))
    text = _label(x + CELL / 2, y + 26, f"{share:.0%}", "#fff" if share > 0.55 else "#222")
    return f'{box} fill="rgb({shade})"><title>{found["count"]} cases</title></rect>{text}'


def heat_map(title: str, by_size: Sequence[Mapping[str, Any]], unit: str) -> str:
    bottom = TOP + ROW * len(DEPTHS)
    parts = [
        _label(8, 22, one_line(title), anchor="start"),
        _label(LEFT - 8, TOP - 4, "depth", "#666", "end"),
    ]
    for row, depth in enumerate(DEPTHS):
        parts.append(_label(LEFT - 8, TOP + ROW * row + 26, depth, anchor="end"))
    for column, found in enumerate(by_size):
        x = LEFT + CELL * column
        parts += [_cell(x, TOP + ROW * n, found["by_depth"].get(d)) for n, d in enumerate(DEPTHS)]
        parts.append(_label(x + CELL / 2, bottom + 16, f"{found['size']:,} {unit}"))
        parts.append(_label(x + CELL / 2, bottom + 32, f"{found['tokens']:,} tokens", "#666"))
    width, height = max(LEFT + CELL * len(by_size) + 8, 16 + 7 * len(title)), bottom + 44
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>\n"
    )
