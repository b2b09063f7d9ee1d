"""Renders report.html, a self-contained page about a curation job. Jinja escapes all text."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

from pretrainer.core.console import escape_controls, quantity
from pretrainer.curation.tally import KEPT, SCORE_BINS, Tally

MAX_LANGUAGES = 20
MAX_UNREAD = 100


class Step(NamedTuple):
    """A step of the funnel, with a sentence for each of its rules."""

    title: str
    rules: Mapping[str, str]


class UnreadFile(NamedTuple):
    name: str
    status: str  # such as "ignored" or "test_split"
    reason: str = ""  # why it was ignored, such as "in .gitignore"


class Bar(NamedTuple):
    """A row of a bar chart."""

    label: str
    kept: int
    removed: int


def _funnel_rows(tally: Tally, steps: Sequence[Step]) -> list[dict[str, Any]]:
    rows, left = [], tally.documents.total()
    for step in steps:
        rules = {name: text for name, text in step.rules.items() if tally.documents[name]}
        removed = sum(tally.documents[name] for name in rules)
        left -= removed
        rows.append({"title": step.title, "rules": rules, "removed": removed, "left": left})
    return rows


def _language_bars(tally: Tally) -> list[Bar]:
    kept, removed = tally.kept_languages, tally.removed_languages
    bars = [Bar(code, kept[code], removed[code]) for code, _ in (kept + removed).most_common()]
    if rest := bars[MAX_LANGUAGES:]:
        sums = sum(bar.kept for bar in rest), sum(bar.removed for bar in rest)
        bars[MAX_LANGUAGES:] = [Bar(f"{len(rest)} more", *sums)]
    return bars


def _histogram(kept: Counter[str], removed: Counter[str], label: Callable[[int], str]) -> list[Bar]:
    bins = sorted(map(int, kept + removed))
    return [Bar(label(index), kept[str(index)], removed[str(index)]) for index in bins]


def _length_label(bits: int) -> str:
    return f"{2 ** (bits - 1):,} to {2**bits - 1:,}" if bits > 1 else str(bits)


def _score_label(index: int) -> str:
    return f"{index / SCORE_BINS:.2f} to {(index + 1) / SCORE_BINS:.2f}"


def _share(part: int, whole: int) -> str:
    if 0 < part < whole / 1000:
        return "under 0.1%"
    return f"{part / max(whole, 1):.1%}"


def _printable(value: object) -> object:
    is_plain_text = type(value) is str  # what a macro returns is a subclass, and already escaped
    return escape_controls(str(value)) if is_plain_text else value


def render_report(
    tally: Tally, steps: Sequence[Step], unread: Sequence[UnreadFile], settings: Mapping[str, Any]
) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=_printable, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": "{:,}".format, "quantity": quantity, "share": _share}
    template = Path(__file__).with_name("report_template.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        tally=tally,
        KEPT=KEPT,
        read=tally.documents.total(),
        kept=tally.documents[KEPT],
        funnel=_funnel_rows(tally, steps),
        languages=_language_bars(tally),
        lengths=_histogram(tally.kept_lengths, tally.removed_lengths, _length_label),
        scores=_histogram(tally.kept_scores, tally.removed_scores, _score_label),
        unread=unread[:MAX_UNREAD],
        num_unread=len(unread),
        settings=yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True),
    )
