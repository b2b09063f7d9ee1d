"""Writes the page of `compare`. Its switches are plain inputs that CSS reads, with no script."""

import os
from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from pretrainer.core.console import pluralize
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, write_text
from pretrainer.core.storage import is_remote
from pretrainer.training.comparison import columns
from pretrainer.training.comparison.columns import Column, Result
from pretrainer.training.comparison.curves import UNITS, Curves
from pretrainer.training.comparison.stored_runs import StoredRun
from pretrainer.training.report.charts import COLORS, Series, swatch
from pretrainer.training.report.page import join, note, page, page_start, section, table, tag

COMMAND = "compare"
MAX_KEYS_WIDTH = 24  # in characters; keys that need more get a table of their own


def require_page_path(out: str | os.PathLike[str]) -> Path:
    """Return where to write the page. The only file that it may replace is an earlier such page."""
    path = user_path(out)
    if is_remote(os.fspath(out)) or path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: cannot write {out}. Name a local file that ends in .html.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"--out: cannot write {out}. Name a file in a writable folder that exists.")
    if path.exists() and not _is_own_page(path):
        raise UserError(f"--out: {out} exists, and is not a page of `compare`. Name another file.")
    return path


def _is_own_page(path: Path) -> bool:
    if not path.is_file():
        return False
    start = page_start(COMMAND).encode()
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _run_names(runs: Sequence[StoredRun]) -> list[Markup]:
    markers = len(runs) <= COLORS
    return [
        swatch(Series(run.name, [], style, markers=markers)) + tag("bdi", run.name)
        for style, run in enumerate(runs)
    ]


def _results(names: Sequence[Markup], result: Result, keys: Sequence[Column]) -> Markup:
    text = columns.status_columns(result)
    shown = [*text, *columns.score_columns(result), *keys, *columns.cost_columns(result)]
    rows = zip(names, *(column.cells for column in shown), strict=True)
    return table(["run", *(column.title for column in shown)], rows, text=1 + len(text))


def _keys(names: Sequence[Markup], keys: Sequence[Column]) -> Markup:
    """Return the keys' values in a table, whose longer side runs down the page."""
    if not keys:
        return Markup()
    if len(keys) >= len(names):
        return table(["key", *names], [[x.title, *x.cells] for x in keys], text=1 + len(names))
    rows = zip(names, *(key.cells for key in keys), strict=True)
    return table(["run", *(key.title for key in keys)], rows, text=1 + len(keys))


def _differences(names: Sequence[Markup], result: Result, keys: Sequence[Column]) -> Markup:
    parts = [_keys(names, keys)]
    if derived := columns.key_columns(result, derived=True):
        summary = tag("summary", f"Not set by hand: {', '.join(key.title for key in derived)}")
        parts.append(
            tag("details", summary, _keys(names, derived), open="" if len(derived) < 4 else None)
        )
    if len(names) > 1 and not result["differences"]:
        parts.append(note("The runs have the same settings."))
    return section("Differences", *parts)


def _switches(names: Sequence[Markup]) -> Markup:
    """Return the legend, which chooses the x axis, hides runs and highlights them."""
    units: list[Markup] = []
    runs, rules = [], []
    for unit, title in UNITS.items():
        checked = None if units else ""
        radio = tag("input", type="radio", name="unit", id=f"by-{unit}", checked=checked)
        units.append(tag("label", radio, title))
        rules.append(f"body:has(#by-{unit}:not(:checked)) .by-{unit} {{ display: none; }}")
    for style, name in enumerate(names):
        runs.append(tag("label", tag("input", type="checkbox", id=f"s{style}", checked=""), name))
        rules += [
            f"body:has(#s{style}:not(:checked)) .plot .s{style} {{ display: none; }}",
            f"body:has(#s{style}:checked:hover) .series:not(.s{style}) {{ opacity: .15; }}",
        ]
    bar = tag("div", tag("p", "Against", *units), tag("p", *runs), class_="switches")
    return tag("style", Markup("\n".join(rules))) + bar


def write_page(path: Path, runs: Sequence[StoredRun], result: Result) -> None:
    names = _run_names(runs)
    curves = [tag("div", *Curves(runs, x).sections(result), class_=f"by-{x}") for x in UNITS]
    keys = columns.key_columns(result, derived=False)
    keys_width = sum(max(map(len, (key.title, *key.cells))) for key in keys)
    beside_scores, below = (keys, []) if keys_width <= MAX_KEYS_WIDTH else ([], keys)
    subtitle = ""
    if result["best"] and sum(run["rank"] == 1 for run in result["runs"]) == 1:
        (metric,) = result["metrics"].values()
        subtitle = f"{result['best']} has the best validation score, by {metric}."
    html = page(
        COMMAND,
        f"Comparison of {pluralize(len(runs), 'run')}",
        subtitle,
        _results(names, result, beside_scores),
        join(map(note, result["notes"])),
        _differences(names, result, below),
        tag("div", _switches(names), *curves),
    )
    write_text(path, html)
