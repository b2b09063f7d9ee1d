"""Recognizes the elements that a page itself marks as boilerplate or as content."""

import re
from collections.abc import Mapping
from functools import lru_cache

BOILERPLATE, UNMARKED, CONTENT = -1, 0, 1
HEADINGS = frozenset(("h1", "h2", "h3", "h4", "h5", "h6"))

_BOILERPLATE_TAGS = frozenset(("nav", "footer", "aside", "menu", "figcaption"))
_BOILERPLATE_ROLES = frozenset(
    ("navigation", "banner", "contentinfo", "complementary", "dialog", "alertdialog", "search")
)
# The words of a `class` or an `id` that name boilerplate.
_WORDS = """ad ads adv banner werbung anzeige nav navi navbar navigation subnav pagination pager
toolbar skip masthead copyright disclaimer comment comments commentlist commentform kommentar
kommentare disqus respond reply share shares sharebar sharedaddy sharing follow like likes rating
popular trending teaser teasers similar more next prev previous subscribe subscription signup login
cta donate promo promos cookie cookies consent gdpr modal popup overlay byline author authors
bio meta metadata postmeta postmetadata date dateline timestamp tags tagcloud categories caption
credit credits gallery slideshow carousel noprint editsection linenos"""
_BOILERPLATE_WORDS = frozenset(_WORDS.split())
# These count even as a part of a word.
_BOILERPLATE_PARTS = re.compile(
    "advert|sponsor|outbrain|taboola|menu|breadcrumb|footer|sidebar|social|related|recommend"
    "|newsletter"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A class such as `has-sidebar` or `tag-cookies` describes the page, and not the element.
_DESCRIBES_PAGE = re.compile(r"(?:^|[-_])(?:has|with|no|is|and)[-_]|^(?:tag|category|format|js)-")
_CONTENT_NAMES = re.compile(
    r"(?:article|entry|post|story)[-_]*(?:body|content|text)|markdown-body|mw-parser-output", re.I
)
_NOTE = re.compile(r"note|admonition|warning|\btip\b|callout|caution|topic", re.I)
_SECTION_CLASS = re.compile(r"(?:sect(?:ion|\d)|chapter|level\d|refsect\d)(?: |\Z)")
_ID_FROM_TEXT = HEADINGS | {"p", "li", "tr", "dt", "dd"}


@lru_cache(2**15)
def _mark_of_name(name: str) -> int:
    if _CONTENT_NAMES.fullmatch(name):
        return CONTENT
    lower = name.lower()
    words = _WORD.findall(name)
    has_word = not _BOILERPLATE_WORDS.isdisjoint(words if name == lower else map(str.lower, words))
    if (has_word or _BOILERPLATE_PARTS.search(lower)) and not _DESCRIBES_PAGE.search(lower):
        return BOILERPLATE
    return UNMARKED


def _mark_of_names(names: str) -> int:
    if " " not in names:
        return _mark_of_name(names[:100])
    marks = set(map(_mark_of_name, names[:500].split()))
    return CONTENT if CONTENT in marks else min(marks, default=UNMARKED)


def is_section(tag: str, attributes: Mapping[str, str | None]) -> bool:
    """Return whether an element is a chapter or a section, as books and manuals mark them."""
    classes = attributes.get("class")
    return bool(_SECTION_CLASS.match(classes)) if classes else tag == "section"


def mark_of(tag: str, attributes: Mapping[str, str | None]) -> int:
    """Return `BOILERPLATE`, `CONTENT` or `UNMARKED` for a block element."""
    if tag in _BOILERPLATE_TAGS:
        is_note = tag == "aside" and _NOTE.search(attributes.get("class") or "")
        return UNMARKED if is_note else BOILERPLATE
    if not attributes or tag == "main" or tag == "pre":
        return UNMARKED
    if attributes.get("itemprop") == "articleBody":
        return CONTENT
    if attributes.get("role") in _BOILERPLATE_ROLES:
        return BOILERPLATE
    classes = attributes.get("class")
    if classes and "hentry" in classes:  # WordPress lists a post's author and tags in its class
        return UNMARKED
    if classes and (mark := _mark_of_names(classes)):
        return mark
    # A manual names a section's id after its heading, which may be "Comments" or "Cookies".
    name = attributes.get("id")
    if not name or tag in _ID_FROM_TEXT or is_section(tag, attributes):
        return UNMARKED
    return _mark_of_names(name)
