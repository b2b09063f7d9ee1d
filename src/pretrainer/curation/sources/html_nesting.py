"""Bounds the nesting of a page before it is parsed.

The HTML standard's algorithm searches all open elements for most tags, and copies all unclosed
formatting elements into each new paragraph. A page with many of either would take hours.
"""

import re
from collections import Counter

MAX_OPEN_PER_TAG = 256
MAX_OPEN = 1024
MAX_OPEN_FORMATTING = 4  # for each tag
MAX_ATTRIBUTES = 1000
# A page within these is parsed in a few seconds at worst, and so is spared the slower check.
SMALL_PAGE_BYTES, SMALL_PAGE_TAGS, SMALL_PAGE_COPIES = 2**19, 16_000, 10**6

_FORMATTING = frozenset(b"b big code em font i nobr s small strike strong tt u".split())
# These have no content, or are closed by the next one of their kind.
_NEVER_NESTED = frozenset(
    b"a area base body br col dd dt embed head hr html img input li link meta option p param source"
    b" tbody td th thead tr track wbr".split()
)
_FORMATTING_TAG = re.compile(rb"<(?:%s)\s[^<>]*" % b"|".join(sorted(_FORMATTING)), re.I)
# Every alternative succeeds once it has begun, which keeps the search linear.
_TAG = re.compile(
    rb"""<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1|\Z)
    |<(/?)([a-z][^\s/>]*+)((?:[^>=]++|=\s*+"[^"]*+"?|=\s*+'[^']*+'?|=)*+)>?""",
    re.I | re.S | re.X,
)
_CROWDED_TAG = re.compile(
    rb"""</?[a-zA-Z][^\s/>]*+(?>[\s/]*+[^\s/>=]++(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>]*+))?){%d}"""
    % MAX_ATTRIBUTES
)


def _is_small(page: bytes) -> bool:
    if (tags := page.count(b"<")) > SMALL_PAGE_TAGS:
        return False
    if len(page) > SMALL_PAGE_BYTES and _CROWDED_TAG.search(page):
        return False
    if tags**2 < 4 * SMALL_PAGE_COPIES:
        return True
    return tags * len(set(_FORMATTING_TAG.findall(page))) < SMALL_PAGE_COPIES


def limit_nesting(page: bytes) -> bytes:
    """Remove the start tags that nest too deeply, as browsers do. All text stays."""
    if _is_small(page):
        return page
    open_tags: Counter[bytes] = Counter()
    depth = 0

    def rewrite(match: re.Match[bytes]) -> bytes:
        nonlocal depth
        tag, is_end, name, attributes = match[0], match[2], match[3], match[4]
        if name is None:
            return tag
        if len(attributes) > 2 * MAX_ATTRIBUTES and _CROWDED_TAG.match(tag):
            tag = b"<%s%s>" % (is_end, name)
        if (name := name.lower()) in _NEVER_NESTED:
            return tag
        if is_end:
            if open_tags[name]:
                open_tags[name] -= 1
                depth -= 1
            return tag
        if name in _FORMATTING and open_tags[name] >= MAX_OPEN_FORMATTING:
            return b""
        if attributes.endswith(b"/") and name not in _FORMATTING and name != b"div":
            return tag + b"</%s>" % name  # as in SVG
        if open_tags[name] >= MAX_OPEN_PER_TAG or depth >= MAX_OPEN:
            return b"" if name == b"span" else b"<br>"
        open_tags[name] += 1
        depth += 1
        return tag

    return _TAG.sub(rewrite, page)
