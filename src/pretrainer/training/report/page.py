"""Builds self-contained HTML pages, which run no script and make no request.

Every function here escapes a plain `str`, and passes on `Markup` as it is.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup, escape

from pretrainer.core.console import escape_controls

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_VOID_TAGS = ("img", "input", "meta")


def _escape(value: object) -> Markup:
    return value if isinstance(value, Markup) else escape(escape_controls(str(value)))


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(map(_escape, parts)))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Return an element. `aria_label` is written `aria-label`, and None omits an attribute."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if name in _VOID_TAGS else f"</{name}>"
    return Markup(f"<{name}{written}>{join(children)}{end}")


def section(title: str, *parts: object) -> Markup:
    """Return a heading and its content, or nothing if there is no content."""
    return tag("h2", title) + join(parts) if any(parts) else Markup()


def note(*parts: object) -> Markup:
    """Return a paragraph in a softer color."""
    return tag("p", *parts, class_="soft")


def cards(figures: Mapping[str, str]) -> Markup:
    """Return a row of key figures, each under its name."""
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", x)) for name, x in figures.items()))


def grid(charts: Iterable[Markup], small: bool = False) -> Markup:
    """Return charts in as many columns as the window has room for."""
    drawn = join(charts)
    return tag("div", drawn, class_="charts small" if small else "charts") if drawn else Markup()


def table(header: Sequence[object], rows: Iterable[Sequence[object]], text: int = 1) -> Markup:
    """Return a table whose first `text` columns are text, which may wrap, and the rest numbers."""

    def line(name: str, cells: Sequence[object]) -> Markup:
        texts = [tag(name, tag("div", cell), class_="text") for cell in cells[:text]]
        return tag("tr", *texts, *(tag(name, cell) for cell in cells[text:]))

    lines = [line("th", header), *(line("td", row) for row in rows)]
    return tag("div", tag("table", *lines), class_="wide")


def page_start(command: str) -> str:
    """Return the text with which every page that `command` writes begins."""
    generator = tag("meta", name="generator", content=f"pretrainer {command}")
    return f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{generator}\n'


def page(command: str, title: str, subtitle: str, *parts: object) -> str:
    """Return a whole page. `command` is the one that writes it, such as "sweep"."""
    style = Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
    lines = [
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=Markup(_POLICY)),
        tag("title", f"{title} · Pretrainer"),
        tag("style", style),
        tag("h1", title),
        note(subtitle) if subtitle else "",
        *(_escape(part) for part in parts if part),
    ]
    return page_start(command) + "\n".join(lines) + "\n</html>\n"
