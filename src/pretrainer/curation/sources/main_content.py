"""Chooses the lines of a page that are its content, and not menus, teasers or comments.

Each line gets a value: prose counts for the block that holds it, and links count against it. The
block with the highest sum is the content. So text is left out only together with links or with
elements that are marked as boilerplate, and a page that has neither is kept whole.
"""

from itertools import compress
from typing import Any

from pretrainer.curation.sources.html_layout import Block, Layout, Line, visible_layout
from pretrainer.curation.sources.html_marks import (
    BOILERPLATE,
    CONTENT,
    HEADINGS,
    UNMARKED,
    is_section,
)

SHORT_LINE = 50  # the bytes that a line outside a paragraph, list or table needs to count as prose
LINK_LINE_COST = 30
MAX_LINKS_COST = 300  # for one block, so that a table of contents does not outweigh a preface
BOILERPLATE_COST = 0.15  # for each character
MAX_BOILERPLATE_COST = 100
BOILERPLATE_DISCOUNT = 0.3  # for a block within boilerplate, which may be wrongly marked
CONTENT_BONUS = 1.5  # for a block that is marked as the content
MIN_CONTENT = 250  # in bytes; with less, the page has no main block

_TEXT_TAGS = HEADINGS | {"p", "li", "tr", "pre", "dd", "dt", "blockquote", "caption", "body"}


def _is_links(line: Line) -> bool:
    return line.link_size > 0.7 * line.size


def _value(line: Line, tag: str) -> float:
    if _is_links(line):
        return 0 if tag == "dt" else -LINK_LINE_COST
    prose = line.size - line.link_size
    if tag == "p" or tag == "pre" or tag == "body":
        return prose if line.size > SHORT_LINE or tag != "p" else prose / 2
    if tag in _TEXT_TAGS:
        return prose / 2
    return max(prose - SHORT_LINE, 0) * 0.8


def _best_block(layout: Layout) -> tuple[int, float]:
    """Return the index of the block whose lines have the highest value, and that value."""
    blocks = layout.blocks
    values = [0.0] * len(blocks)
    for line in layout.lines:
        values[line.block] += _value(line, blocks[line.block].tag)
    for index in range(len(blocks) - 1, 0, -1):
        block = blocks[index]
        if block.mark != BOILERPLATE:
            values[block.parent] += max(values[index], -MAX_LINKS_COST)
        else:
            values[block.parent] -= min(BOILERPLATE_COST * block.size, MAX_BOILERPLATE_COST)
    weights = [1.0] * len(blocks)
    best, best_score = 0, values[0]
    for index in range(1, len(blocks)):
        weight = weights[blocks[index].parent]
        if blocks[index].mark == BOILERPLATE:
            weight *= BOILERPLATE_DISCOUNT
        weights[index] = weight
        score = values[index] * weight * (CONTENT_BONUS if blocks[index].mark == CONTENT else 1)
        if score > best_score:
            best, best_score = index, score
    return best, values[best]


def _unmarked_lines(layout: Layout, root: int) -> list[Line]:
    """Return the lines of a block, except those in the boilerplate within it."""
    blocks = layout.blocks
    kept = {root}
    for index in range(root + 1, len(blocks)):
        parent = blocks[index].parent
        if parent < root:
            break
        if blocks[index].mark != BOILERPLATE and parent in kept:
            kept.add(index)
    lines = layout.lines[blocks[root].start : blocks[root].stop]
    return [line for line in lines if line.block in kept]


def _with_other_sections(layout: Layout, root: int) -> int:
    """Widen a block that is one of several chapters or sections to the block that holds them."""
    blocks = layout.blocks

    def opens_with_heading(block: Block) -> bool:
        line = layout.lines[block.start]
        return blocks[line.block].tag in HEADINGS and not _is_links(line)

    while root and blocks[root].mark == UNMARKED:
        block = blocks[root]
        is_chapter = is_section(block.tag, block.attributes) and opens_with_heading(block)
        if not (block.tag in _TEXT_TAGS or is_chapter):
            break
        root = block.parent
    return root


def _main_landmark(layout: Layout, root: int) -> int:
    """Return the innermost article or main element at or above a block, or else that block."""
    index = root
    while index:
        block = layout.blocks[index]
        if block.tag in ("main", "article") or block.attributes.get("role") == "main":
            return index
        index = block.parent
    return root


def _is_manual(layout: Layout, root: int) -> bool:
    """Return whether a block has code, or the named sections that documentation tools write."""
    blocks = layout.blocks
    for line in layout.lines[blocks[root].start : blocks[root].stop]:
        block = blocks[line.block]
        if block.tag == "pre":
            return True
        if block.tag == "h1":
            parent = blocks[block.parent]
            if "id" in parent.attributes and is_section(parent.tag, parent.attributes):
                return True
    return False


def _without_link_lines(layout: Layout, lines: list[Line], is_manual: bool) -> list[Line]:
    """Drop the lines that are only links, except in a manual or in a list that also has text."""
    blocks = layout.blocks
    is_text = [not _is_links(x) or blocks[x.block].tag in ("tr", "dt", "h1") for x in lines]
    if not any(is_text):
        return lines
    if is_manual:
        return lines[is_text.index(True) :]

    def list_of(line: Line) -> int | None:
        return blocks[line.block].parent if blocks[line.block].tag == "li" else None

    lists_with_text = set(map(list_of, compress(lines, is_text))) - {None}
    return [
        x for x, keeps in zip(lines, is_text, strict=True) if keeps or list_of(x) in lists_with_text
    ]


def _without_last_headings(layout: Layout, lines: list[Line]) -> list[Line]:
    """Drop the headings at the end whose text has been dropped, such as "Related stories"."""
    while len(lines) > 1 and lines[-1] is not layout.lines[-1]:
        if layout.blocks[lines[-1].block].tag not in HEADINGS:
            break
        lines.pop()
    return lines


def main_lines(body: Any) -> list[Line]:
    """Return the lines of a page's main content. The result is empty only if the page is."""
    # Most of a page's elements are in boilerplate. It is laid out only if it could be the best.
    layout = Layout(body, skips_boilerplate=True)
    root, value = _best_block(layout)
    if value < max(MIN_CONTENT, BOILERPLATE_DISCOUNT * layout.most_skipped):
        layout = visible_layout(body)
        root, value = _best_block(layout)
    blocks = layout.blocks
    root = _with_other_sections(layout, root) if value >= MIN_CONTENT else 0
    landmark = _main_landmark(layout, root)
    is_manual = _is_manual(layout, landmark)
    if is_manual and blocks[root].mark != CONTENT:
        root = landmark
    lines = _without_link_lines(layout, _unmarked_lines(layout, root), is_manual)
    if value < MIN_CONTENT and all(blocks[line.block].tag in HEADINGS for line in lines):
        return _without_link_lines(layout, layout.lines, is_manual)  # the marks must be wrong
    return _without_last_headings(layout, lines)
