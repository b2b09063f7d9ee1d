"""Formats the result of `compare` as a table, which continues below itself if it is too wide."""

import shutil
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells

from pretrainer.core.console import one_line
from pretrainer.training.comparison import columns
from pretrainer.training.comparison.columns import Column

GAP = "  "
WIDTH_WITHOUT_TERMINAL = 120
MIN_WIDTH = 30
# These get a column even if `auto` chose them. Other such keys are only named.
MAIN_KEYS = (
    *("model.layers", "model.width", "tokenizer.vocab_size", "data.seq_len"),
    *("optim.lr", "train.batch_size", "train.precision"),
)


def _width(column: Column) -> int:
    return max(cell_len(one_line(text)) for text in (column.title, *column.cells))


def _blocks(numbers: Column, table: Sequence[Column], width: int) -> list[list[Column]]:
    """Divide the columns into blocks that fit the width. Each starts with the runs' numbers."""
    blocks: list[list[Column]] = []
    for column in table:
        if not blocks or sum(_width(x) + len(GAP) for x in blocks[-1]) + _width(column) > width:
            blocks.append([numbers])
        blocks[-1].append(column)
    return blocks


def _format_block(block: Sequence[Column], width: int) -> str:
    """Format columns side by side. A column that is too wide on its own is folded."""
    widths = [min(_width(x), width - _width(block[0]) - len(GAP)) for x in block]
    lines = []
    for row in zip(*([column.title, *column.cells] for column in block), strict=True):
        folded = [chop_cells(one_line(text), size) for text, size in zip(row, widths, strict=True)]
        for parts in zip_longest(*folded, fillvalue=""):
            cells = []
            for text, size, column in zip(parts, widths, block, strict=True):
                padding = " " * (size - cell_len(text))
                cells.append(text + padding if column.is_text else padding + text)
            lines.append(GAP.join(cells).rstrip())
    return "\n".join(lines)


def format_comparison(result: dict[str, Any]) -> str:
    width = max(MIN_WIDTH, shutil.get_terminal_size((WIDTH_WITHOUT_TERMINAL, 0)).columns)
    runs = result["runs"]
    numbers = Column("#", [str(number) for number in range(1, len(runs) + 1)])
    derived = columns.key_columns(result, derived=True)
    table = [
        Column("run", [run["name"] for run in runs], is_text=True),
        *columns.status_columns(result),
        *columns.score_columns(result),
        *columns.key_columns(result, derived=False),
        *(column for column in derived if column.title in MAIN_KEYS),
        *columns.cost_columns(result),
    ]
    notes = list(result["notes"])
    if others := [column.title for column in derived if column.title not in MAIN_KEYS]:
        notes.append(f"These also differ, though not set by hand: {', '.join(others)}.")
    if len(runs) > 1 and not result["differences"]:
        notes.append("The runs have the same settings.")
    paragraphs = [_format_block(block, width) for block in _blocks(numbers, table, width)]
    lines = [textwrap.fill(one_line(note), width) for note in notes]
    if result["page"]:
        lines.append(f"The curves are in {one_line(result['page'])}")
    else:
        lines.append(textwrap.fill("For a page with the curves, add --out FILE.html.", width))
    return "\n\n".join([*paragraphs, "\n".join(lines)])
