"""Extracts the text and the title of an HTML page."""

import re
from typing import NamedTuple

from pretrainer.curation.sources.config import Extractor
from pretrainer.curation.sources.html_layout import visible_layout
from pretrainer.curation.sources.html_nesting import limit_nesting
from pretrainer.curation.sources.main_content import main_lines
from pretrainer.curation.sources.problems import MAX_PAGE_BYTES, NoText, require, too_large

MAX_TAGS = 2**19  # a parsed tag takes about 1 kB
MAX_TITLE_CHARS = 1000

_PURPOSE = "Reading HTML"
_PAGE_START = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml[^>]*>|<!--(?>.*?-->))*+<(?:!doctype html|html|head|body)\b",
    re.I | re.S,
)
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1a]")
# In XHTML, `<title/>` is empty. An HTML parser would take the rest of the page for its content.
_EMPTY_XHTML_TAG = re.compile(rb"<(title|script|style|textarea|iframe|a)(\s[^<>]*)?/>")


class Page(NamedTuple):
    """What is extracted from a web page or a document file."""

    text: str
    title: str | None = None


def looks_like_html(content: bytes) -> bool:
    return bool(_PAGE_START.match(content, 0, 2**12))


def extract_page(
    content: bytes, extractor: Extractor = "fast", content_type: str | None = None
) -> Page:
    """Return the text and the title of a page. Raise `NoText` if it is too large or binary.

    The page is decoded as a browser does it. `content_type` is its HTTP header, if it has one.
    """
    if len(content) > MAX_PAGE_BYTES:
        raise too_large("the page", MAX_PAGE_BYTES)
    _, source = require("w3lib.encoding", _PURPOSE).html_to_unicode(content_type, content)
    start = source[:2048]
    if len(_CONTROL_CHARACTER.findall(start)) > max(4, len(start) // 20):
        raise NoText("not_text", "it is labelled as HTML, but holds binary data")
    content = source.encode()
    if len(content) > MAX_TAGS and content.count(b"<") > MAX_TAGS:
        raise NoText("too_large", f"the page has over {MAX_TAGS:,} tags")
    if content.startswith(b"<?xml"):
        content = _EMPTY_XHTML_TAG.sub(rb"<\1\2></\1>", content)
    content = limit_nesting(content)
    lexbor = require("selectolax.lexbor", _PURPOSE)
    tree = lexbor.LexborHTMLParser(content, options=lexbor.LexborDocumentOptions.WO_EVENTS)
    element = tree.css_first("title")
    title = "" if element is None else " ".join(element.text().split())[:MAX_TITLE_CHARS]
    if extractor == "trafilatura":
        trafilatura = require("trafilatura", "curate.extractor=trafilatura")
        text = trafilatura.extract(content.decode(), include_comments=False) or ""
    elif tree.body is None:  # a frameset
        text = ""
    else:
        lines = main_lines(tree.body) if extractor == "fast" else visible_layout(tree.body).lines
        text = "\n".join([line.text for line in lines]).replace("\xad", "")
    return Page(text, title or None)


def html_to_text(content: bytes, extractor: Extractor = "fast") -> str:
    """Return the text of an HTML page in any encoding."""
    return extract_page(content, extractor).text
