"""Extracts the text and the title of an HTML page."""

import codecs
import re
from contextlib import suppress
from typing import NamedTuple

from pretrainer.curation.sources.config import Extractor
from pretrainer.curation.sources.html_layout import visible_layout
from pretrainer.curation.sources.html_nesting import limit_nesting
from pretrainer.curation.sources.main_content import main_lines
from pretrainer.curation.sources.problems import MAX_PAGE_BYTES, NoText, require, too_large

MAX_TAGS = 2**19  # a parsed tag takes about 1 kB
MAX_TITLE_CHARS = 1000

_PURPOSE = "Reading HTML"
_DECLARED_CHARSET = re.compile(
    rb"""<(?:meta\b[^<>]{0,300}?charset|\?xml\b[^<>]{0,100}?encoding)\s*=\s*["']?\s*([\w-]+)""",
    re.I,
)
_PAGE_START = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml[^>]*>|<!--(?>.*?-->))*+<(?:!doctype html|html|head|body)\b",
    re.I | re.S,
)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UTF16_START = re.compile(rb"\0?(?:\s\0){0,100}<\0[!?a-zA-Z]\0")
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")
# Browsers read these labels as the larger encodings that Windows writes.
_SUPERSETS = {"big5": "cp950", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}
# In XHTML, `<title/>` is empty. An HTML parser would take the rest of the page for its content.
_EMPTY_XHTML_TAG = re.compile(rb"<(title|script|style|textarea|iframe|a)(\s[^<>]*)?/>")


class Page(NamedTuple):
    """What is extracted from a web page or a document file."""

    text: str
    title: str | None = None


def looks_like_html(content: bytes) -> bool:
    return bool(_PAGE_START.match(content, 0, 2**12))


def _codec(label: str | None) -> str | None:
    """Return Python's codec for a page's charset label, or None if the label is unknown."""
    encodings = require("resiliparse.parse.encoding", _PURPOSE)
    with suppress(LookupError):
        if label and (name := encodings.map_encoding_to_html5(label, fallback_utf8=False)):
            name = codecs.lookup(name).name
            return _SUPERSETS.get(name, name)
    return None


def to_utf8(content: bytes, charset: str | None = None) -> bytes:
    """Convert a page to valid UTF-8. `charset` is the label in its HTTP header, if it has one.

    Labels are often wrong, so one counts only if it can decode nearly all of the page.
    """
    if content.startswith(_UTF16_MARKS):
        return content.decode("utf-16", "replace").encode()
    if _UTF16_START.match(content):
        return content.decode("utf-16-le" if content[0] else "utf-16-be", "replace").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    with suppress(UnicodeDecodeError):
        if not content.decode().isascii() or b"\x1b$" not in content:  # else it is ISO-2022-JP
            return content
    match = _DECLARED_CHARSET.search(content, 0, 2**16)
    labels = [_codec(charset), _codec(match[1].decode() if match else None)]
    # Many servers call every page Latin-1, which decodes anything.
    declared = sorted(filter(None, labels), key=lambda name: name == "cp1252")
    beyond_ascii = len(content.translate(None, bytes(range(128))))
    for name in ["utf-8", *declared] if beyond_ascii else declared:
        if not name.startswith("utf-16"):
            text = content.decode(name, "replace")
            if name == "cp950" and "\ufffd" in text:  # browsers' Big5 has Hong Kong's characters
                with suppress(UnicodeDecodeError):
                    text = content.decode("big5hkscs")
            if text.count("\ufffd") <= beyond_ascii * (0.2 if name == "utf-8" else 0.02):
                return text.encode()
    sample = b" ".join(run for run in re.split(rb"[<>]", content[: 2**20]) if not run.isascii())
    guess = require("resiliparse.parse.encoding", _PURPOSE).detect_encoding(sample or content)
    return content.decode(_codec(guess) or "cp1252", "replace").encode()


def extract_page(content: bytes, extractor: Extractor = "fast", charset: str | None = None) -> Page:
    """Return the text and the title of a page. Raise `NoText` if it is too large or binary."""
    if len(content) > MAX_PAGE_BYTES:
        raise too_large("the page", MAX_PAGE_BYTES)
    start = content[:2048]
    is_utf16 = start.startswith(_UTF16_MARKS) or _UTF16_START.match(start)
    if not is_utf16 and len(_CONTROL_BYTE.findall(start)) > max(4, len(start) // 20):
        raise NoText("not_text", "it is labelled as HTML, but holds binary data")
    content = to_utf8(content, charset)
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
