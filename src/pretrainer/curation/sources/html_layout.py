"""Lays a parsed page out as lines of text, and records which element holds each line."""

from dataclasses import dataclass
from typing import Any

from pretrainer.curation.sources.html_marks import BOILERPLATE, UNMARKED, mark_of

MAX_LIST_INDENT = 8  # in levels
MAX_SKIPPED_CHARS = 3000  # boilerplate with more text may be a wrapper of the whole page
MAX_MEASURED_DEPTH = 40  # measuring a subtree at every level would take quadratic time

_INVISIBLE = """applet audio button canvas datalist dialog embed head iframe input map meter noembed
noframes noscript object progress rp rt script select style svg template textarea title video
-comment"""
_BLOCKS = """address article aside blockquote caption center dd details dir div dl dt fieldset
figcaption figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li listing main menu nav ol
p plaintext pre section summary table tr ul xmp"""
_PREFORMATTED = frozenset(("pre", "listing", "plaintext", "xmp"))
_PERMALINK_SIGNS = ("¶", "#", "§", "🔗", "\uf0c1", "\u200b")
_TEXT, _SKIP, _BLOCK, _LINK, _CELL, _BREAK, _MATH = range(1, 8)
_ROLES = {
    **dict.fromkeys(_INVISIBLE.split(), _SKIP),
    **dict.fromkeys(_BLOCKS.split(), _BLOCK),
    "-text": _TEXT,
    "a": _LINK,
    "td": _CELL,
    "th": _CELL,
    "br": _BREAK,
    "math": _MATH,
}
# A cell with one of these arranges the page. Any other cell holds data, and stays on its row.
_LAYOUT_CONTENT = "table, h1, h2, h3, pre, ul, ol, form, p ~ p, div ~ div, br ~ br"


@dataclass(slots=True)
class Block:
    """A block element. It holds the lines from `start` up to `stop`."""

    tag: str
    attributes: dict[str, str | None]
    parent: int  # the index of the enclosing block, which is always lower; -1 for the body
    start: int
    stop: int
    mark: int = UNMARKED
    size: int = 0  # the characters in it, if it is boilerplate


@dataclass(slots=True)
class Line:
    """A paragraph, heading, list item, table row or code block."""

    text: str
    block: int  # the index of the innermost block that holds it
    size: int  # in UTF-8 bytes, which makes Chinese and English text roughly comparable
    link_size: int  # the part of `size` that is in links to other pages


def _is_hidden(attributes: dict[str, str | None]) -> bool:
    if "hidden" in attributes:
        return attributes["hidden"] != "until-found" and attributes.get("role") != "tabpanel"
    style = attributes.get("style")
    return bool(style and "none" in style and "display:none" in style.replace(" ", ""))


def _is_data_cell(cell: Any) -> bool:
    child = cell.first_child
    if child is None or (child.next is None and child.is_text_node):
        return True
    return cell.css_first(_LAYOUT_CONTENT) is None


def _formula(node: Any) -> str:
    """Return a MathML formula as TeX if the page has that, since MathML's own text is garbled."""
    annotation = node.css_first('annotation[encoding="application/x-tex"]')
    tex = annotation.text() if annotation is not None else node.attributes.get("alttext")
    return f"${tex.strip()}$" if tex else node.text()


def _preformatted_text(root: Any) -> str:
    """Return the text of a `<pre>`, where highlighters may have made each line an element."""
    pieces = ["\n"]
    for node in root.traverse(include_text=True):
        tag = node.tag
        if tag == "-text":
            if _ROLES.get(node.parent.tag) != _SKIP:
                pieces.append(node.text_content)
        elif tag == "br" or (tag in ("div", "p", "li", "tr") and not pieces[-1].endswith("\n")):
            pieces.append("\n")
    return "".join(pieces).replace("\xa0", " ").lstrip("\n").rstrip()


class Layout:
    """The visible lines of a page's body, and the blocks that hold them, in document order."""

    def __init__(
        self, body: Any, skips_boilerplate: bool = False, show_hidden: bool = False
    ) -> None:
        self.blocks = [Block("body", {}, -1, 0, 0)]
        self.lines: list[Line] = []
        self.most_skipped = 0  # the characters in the largest boilerplate that has been left out
        self._skips_boilerplate, self._show_hidden = skips_boilerplate, show_hidden
        self._pieces: list[str] = []  # of the current line
        self._link_pieces: list[str] = []
        self._marker = ""  # the bullet or number that the next line starts with
        self._lists: list[int | None] = []  # the next number of each open list; None for bullets
        self._has_breaks = False
        self._walk(body)
        self._end_line(0)
        self.blocks[0].stop = len(self.lines)

    def _end_line(self, block: int) -> None:
        raw = "".join(self._pieces)
        self._pieces.clear()
        if self._has_breaks:  # the parser leaves no zero byte in text, so it can stand for <br>
            text = "\n".join(" ".join(row.split()) for row in raw.split("\0")).strip("\n")
            while "\n\n\n" in text:
                text = text.replace("\n\n\n", "\n\n")
            self._has_breaks = False
        else:
            text = " ".join(raw.split())
        link_size = 0
        if self._link_pieces:
            link_size = len(" ".join("".join(self._link_pieces).split()).encode())
            self._link_pieces.clear()
        if text.strip("| \u200b\ufeff"):
            self.lines.append(Line(self._marker + text, block, len(text.encode()), link_size))
            self._marker = ""

    def _open_list_item(self) -> None:
        number = self._lists[-1] if self._lists else None
        indent = "  " * min(len(self._lists) - 1, MAX_LIST_INDENT)
        self._marker = f"{indent}- " if number is None else f"{indent}{number}. "
        if number is not None:
            self._lists[-1] = number + 1

    def _skips(self, node: Any, block: Block) -> bool:
        """Measure a block of boilerplate, and return whether to leave it out."""
        block.size = len(node.text(strip=True))
        if not self._skips_boilerplate:
            return False
        if block.tag == "nav" or block.size > MAX_SKIPPED_CHARS:
            return block.tag == "nav"
        self.most_skipped = max(self.most_skipped, block.size)
        return True

    def _walk(self, body: Any) -> None:
        """Visit every node. This is the hot loop, and is not recursive since pages may be deep."""
        blocks, lines, pieces = self.blocks, self.lines, self._pieces
        ancestors: list[tuple[Any, int | None]] = []
        block = links = data_cells = 0
        node = body.first_child
        while True:
            if node is None:
                if not ancestors:
                    return
                node, role = ancestors.pop()
                if role == _BLOCK:
                    if pieces:
                        self._end_line(block)
                    closed = blocks[block]
                    closed.stop, block = len(lines), closed.parent
                    if closed.tag == "li":
                        self._marker = ""
                    elif closed.tag == "ul" or closed.tag == "ol":
                        self._lists.pop()
                elif role == _LINK:
                    links -= 1
                elif role == _CELL:
                    data_cells -= 1
                node = node.next
                continue
            tag = node.tag
            role = _ROLES.get(tag)
            if role == _TEXT:
                text = node.text_content
                if pieces or not text.isspace():
                    pieces.append(text)
                    if links:
                        self._link_pieces.append(text)
                node = node.next
                continue
            if role == _BLOCK and data_cells:
                pieces.append(" ")
                role = None
            elif role == _CELL:
                if data_cells or _is_data_cell(node):
                    if pieces:
                        pieces.append(" | ")
                    pieces.append("")  # so that the next cell gets a bar, even if this is empty
                    data_cells += 1
                else:
                    role = _BLOCK
            if role == _BLOCK:
                if pieces:
                    self._end_line(block)
                child = node.first_child
                if child is None or (
                    (attributes := node.attributes)
                    and not self._show_hidden
                    and _is_hidden(attributes)
                ):
                    node = node.next
                    continue
                opened = Block(
                    tag, attributes, block, len(lines), len(lines), mark_of(tag, attributes)
                )
                blocks.append(opened)
                if (
                    opened.mark == BOILERPLATE
                    and len(ancestors) < MAX_MEASURED_DEPTH
                    and self._skips(node, opened)
                ):
                    node = node.next
                    continue
                block = len(blocks) - 1
                if tag == "li":
                    self._open_list_item()
                elif tag == "ul":
                    self._lists.append(None)
                elif tag == "ol":
                    start = attributes.get("start") or ""
                    self._lists.append(int(start) if start.isdecimal() and len(start) < 9 else 1)
                elif tag in _PREFORMATTED:
                    if text := _preformatted_text(node):
                        lines.append(Line(text, block, len(text.encode()), 0))
                    child = None
            elif role is None or role == _CELL:
                child = node.first_child
            elif role == _LINK:
                child = node.first_child
                target = node.attrs.get("href")
                if target and target[0] != "#":
                    links += 1
                else:
                    role = None
                    if target and node.text().strip() in _PERMALINK_SIGNS:
                        child = None
            else:
                if role == _BREAK:
                    pieces.append(" " if data_cells else "\0")
                    self._has_breaks = True
                elif role == _MATH:
                    pieces.append(_formula(node))
                node = node.next
                continue
            ancestors.append((node, role))
            node = child


def visible_layout(body: Any) -> Layout:
    """Lay out all that is visible. If that is nothing, a script would have revealed the rest."""
    layout = Layout(body)
    if layout.lines:
        return layout
    body.unwrap_tags(["noscript"])
    return Layout(body, show_hidden=True)
