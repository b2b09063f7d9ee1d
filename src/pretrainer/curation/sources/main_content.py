"""Chooses the lines of a page that are its content, and not menus, teasers or comments.

Each line gets a value: prose counts for the block that holds it, and links count against it. The
block with the highest sum is the content. So text is left out only together with links or with
elements that are marked as boilerplate, and a page that has neither is kept whole.
"""

import re
from functools import lru_cache
from itertools import compress

from pretrainer.curation.sources.html_layout import HEADINGS, Block, Layout, Line

SHORT_LINE = 50  # the bytes that a line outside a paragraph, list or table needs to count as prose
LINK_LINE_COST = 30
BOILERPLATE_COST = 0.15  # for each byte
BOILERPLATE_DISCOUNT = 0.3  # for a block within boilerplate, which may be wrongly marked
MIN_CONTENT = 250  # in bytes; with less, the page has no main block

_TEXT_TAGS = HEADINGS | {"p", "li", "tr", "pre", "dd", "dt", "blockquote", "caption", "body"}
_BOILERPLATE_TAGS = frozenset(("nav", "footer", "aside", "menu", "figcaption"))
_BOILERPLATE_ROLES = frozenset(
    ("navigation", "banner", "contentinfo", "complementary", "dialog", "alertdialog", "search")
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BOILERPLATE_WORDS = re.compile(
    r"""ads?|adv|advert\w*|sponsor\w*|promo\w*|banner|werbung|anzeige|outbrain|taboola
    |nav|navi|navbar|navigation|subnav|\w*menu|breadcrumbs?|pagination|pager|toolbar|skip
    |\w*footer|masthead|\w*sidebar|copyright|disclaimer
    |comments?|commentlist|commentform|kommentare?|disqus|respond|reply
    |share\w*|sharing|social\w*|follow|likes?|rating
    |related\w*|recommend\w*|popular|trending|teasers?|similar|more|next|prev|previous
    |newsletter|subscribe|subscription|signup|login|cta|paywall|donate
    |cookies?|consent|gdpr|modal|popup|overlay
    |byline|authors?|bio|meta|metadata|postmeta\w*|date|dateline|timestamp|tags|tagcloud|categories
    |caption|credits?|gallery|slideshow|carousel|widget|noprint|editsection|linenos""",
    re.X,
)
# A class such as `has-sidebar` or `tag-cookies` describes the page, and not the element.
_DESCRIBES_PAGE = re.compile(r"(?:^|[-_])(?:has|with|no|is|and)[-_]|^(?:tag|category|format)-")
_CONTENT_NAMES = re.compile(
    r"(?:article|entry|post|story)[-_]*(?:body|content|text)|markdown-body|mw-parser-output", re.I
)
_NOTE = re.compile(r"note|admonition|warning|\btip\b|callout|caution|topic", re.I)
# Documentation names a section's id after its heading, which may be "Comments" or "Cookies".
_SECTION = re.compile(r"sect(?:ion|\d)|chapter|level\d|refsect\d|\Z")


@lru_cache(2**14)
def _mark_of(names: str) -> int:
    """Return -1 if a `class` or an `id` names boilerplate, 1 if it names content, or else 0."""
    mark = 0
    for name in names[:500].split():
        if _CONTENT_NAMES.fullmatch(name):
            return 1
        if not _DESCRIBES_PAGE.search(name) and any(
            _BOILERPLATE_WORDS.fullmatch(word.lower()) for word in _WORD.findall(name)
        ):
            mark = -1
    return mark


def _mark(block: Block) -> int:
    """Return -1 if a block is marked as boilerplate, 1 if it is marked as content, or else 0."""
    tag, attributes = block.tag, block.attributes
    classes = attributes.get("class") or ""
    if tag in _BOILERPLATE_TAGS:
        return 0 if tag == "aside" and _NOTE.search(classes) else -1
    if not attributes:
        return 0
    if attributes.get("itemprop") == "articleBody":
        return 1
    if attributes.get("role") in _BOILERPLATE_ROLES:
        return -1
    if tag == "main" or tag == "pre":
        return 0
    mark = _mark_of(classes) if classes else 0
    name = attributes.get("id")
    if mark or not name or tag in _TEXT_TAGS:
        return mark
    is_section = _SECTION.match(classes) and (classes or tag == "section")
    return 0 if is_section else _mark_of(name)


def _is_links(line: Line) -> bool:
    return line.link_size > 0.7 * line.size


def _value(line: Line, tag: str) -> float:
    if _is_links(line):
        return -LINK_LINE_COST
    prose = line.size - line.link_size
    if tag == "p" or tag == "pre" or tag == "body":
        return prose if line.size > SHORT_LINE or tag != "p" else prose / 2
    if tag in _TEXT_TAGS:
        return prose / 2
    return max(prose - SHORT_LINE, 0) * 0.8


def _best_block(layout: Layout, marks: list[int]) -> tuple[int, float]:
    """Return the index of the block whose lines have the highest value, and that value."""
    blocks = layout.blocks
    values = [0.0] * len(blocks)
    costs = [0.0] * len(blocks)  # what each block costs its parent if it is boilerplate
    for line in layout.lines:
        value = _value(line, blocks[line.block].tag)
        values[line.block] += value
        costs[line.block] += value if value < 0 else -BOILERPLATE_COST * line.size
    for index in range(len(blocks) - 1, 0, -1):
        parent = blocks[index].parent
        costs[parent] += costs[index]
        values[parent] += max(costs[index], -200) if marks[index] < 0 else values[index]
    weights = [1.0] * len(blocks)
    best, best_score = 0, values[0]
    for index in range(1, len(blocks)):
        weight = weights[blocks[index].parent]
        if marks[index] < 0:
            weight *= BOILERPLATE_DISCOUNT
        weights[index] = weight
        score = values[index] * weight * (1.5 if marks[index] > 0 else 1)
        if score > best_score:
            best, best_score = index, score
    return best, values[best]


def _unmarked_lines(layout: Layout, marks: list[int], root: int) -> list[Line]:
    """Return the lines of a block, except those in the boilerplate within it."""
    blocks = layout.blocks
    kept = {root}
    for index in range(root + 1, len(blocks)):
        parent = blocks[index].parent
        if parent < root:
            break
        if marks[index] >= 0 and parent in kept:
            kept.add(index)
    lines = layout.lines[blocks[root].start : blocks[root].stop]
    return [line for line in lines if line.block in kept]


def _with_other_sections(layout: Layout, marks: list[int], root: int) -> int:
    """Widen a block that is one of several chapters or sections to the block that holds them."""
    blocks = layout.blocks

    def opens_with_heading(block: Block) -> bool:
        line = layout.lines[block.start]
        return blocks[line.block].tag in HEADINGS and not _is_links(line)

    while root and marks[root] == 0:
        block = blocks[root]
        classes = block.attributes.get("class") or ""
        is_section = block.tag == "section" or (classes and _SECTION.match(classes))
        if not (block.tag in _TEXT_TAGS or (is_section and opens_with_heading(block))):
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


def _without_link_lines(layout: Layout, lines: list[Line], is_manual: bool) -> list[Line]:
    """Drop the lines that are only links. A manual keeps those that follow its first text."""
    blocks = layout.blocks
    is_text = [not _is_links(x) or blocks[x.block].tag in ("tr", "dt", "h1") for x in lines]
    if not any(is_text):
        return lines
    if is_manual:
        return lines[is_text.index(True) :]
    return list(compress(lines, is_text))


def _without_last_headings(layout: Layout, lines: list[Line]) -> list[Line]:
    """Drop the headings at the end whose text has been dropped, such as "Related stories"."""
    while len(lines) > 1 and lines[-1] is not layout.lines[-1]:
        if layout.blocks[lines[-1].block].tag not in HEADINGS:
            break
        lines.pop()
    return lines


def main_lines(layout: Layout) -> list[Line]:
    """Return the lines of a page's main content. The result is empty only if the page is."""
    blocks = layout.blocks
    marks = [_mark(block) if block.stop > block.start else 0 for block in blocks]
    root, value = _best_block(layout, marks)
    root = _with_other_sections(layout, marks, root) if value >= MIN_CONTENT else 0
    landmark = _main_landmark(layout, root)
    lines = layout.lines[blocks[landmark].start : blocks[landmark].stop]
    is_manual = any(blocks[line.block].tag == "pre" for line in lines)
    if is_manual and marks[root] <= 0:
        root = landmark
    lines = _without_link_lines(layout, _unmarked_lines(layout, marks, root), is_manual)
    if value < MIN_CONTENT and all(blocks[line.block].tag in HEADINGS for line in lines):
        return _without_link_lines(layout, layout.lines, is_manual)  # the marks must be wrong
    return _without_last_headings(layout, lines)
