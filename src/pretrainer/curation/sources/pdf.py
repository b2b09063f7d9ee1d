"""Extracts the text of a PDF with PDFium, and joins its printed lines into paragraphs."""

import re
from collections import Counter
from contextlib import closing
from pathlib import Path

from pretrainer.core.errors import first_line
from pretrainer.curation.sources.html import MAX_TITLE_CHARS, Page
from pretrainer.curation.sources.problems import NoText, require

MAX_PAGES = 20_000
MAX_CHARS = 2**25
MIN_CHARS_PER_PAGE = 20  # with fewer, a page that has an image is a scan

_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"  # written without spaces
_WIDE_CHAR = re.compile(f"[{_WIDE}]")
_UNMAPPED = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\uffff]")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_LIST_ITEM = re.compile(r"[•◦▪●■*–-]\s|\(?\d{1,3}[.)]\s")
_SENTENCE_ENDS = tuple('.!?:。！？：」”"')
# PDFium puts one of these in place of a hyphen and the line break after it.
_LINE_HYPHEN = "[\x02\ufffe\xad]"
_BROKEN_WORD = re.compile(rf"\b(\w++){_LINE_HYPHEN}\n?(\w++)")


def _width(line: str) -> int:
    return len(line) if line.isascii() else len(line) + len(_WIDE_CHAR.findall(line))


def _without_running_lines(pages: list[list[str]]) -> list[list[str]]:
    """Drop page numbers, and the first or last lines that most pages repeat."""

    def shape(line: str) -> str:
        return re.sub(r"^\W*\d+|\d+\W*$|\d+(?= ?(/|of) ?\d+\W*$)", "0", line[:200])

    edges = Counter(x for lines in pages if len(lines) > 2 for x in {*map(shape, _edges(lines))})
    running = {x for x, count in edges.items() if count >= max(3, 0.4 * len(pages)) or x == "0"}
    for lines in pages:
        if len(lines) > 2 and len(pages) > 1:
            for index in (-1, 0):
                if len(lines[index]) < 120 and shape(lines[index]) in running:
                    del lines[index]
    return pages


def _edges(lines: list[str]) -> tuple[str, str]:
    return lines[0], lines[-1]


def _join_broken_words(text: str) -> str:
    """Join the words that were hyphenated at a line's end. A compound keeps its hyphen."""
    if not re.search(_LINE_HYPHEN, text):
        return text
    compounds = set(re.findall(r"\b(?=(\w++-\w++))", text.lower()))

    def join(match: re.Match[str]) -> str:
        compound = f"{match[1]}-{match[2]}"
        is_one_word = match[2][0].islower() and match[1][-1].isalpha()
        return (
            match[1] + match[2] if is_one_word and compound.lower() not in compounds else compound
        )

    return re.sub("[\x02\ufffe]", "-", _BROKEN_WORD.sub(join, text)).replace("\xad", "")


def join_lines(page_texts: list[str]) -> str:
    """Return the text of the pages, with one paragraph on each line.

    A printed line continues in the next one if it fills its column.
    """
    pages = [[x for line in text.splitlines() if (x := line.strip())] for text in page_texts]
    pieces = []
    separator = ""
    for lines in _without_running_lines(pages):
        widths = [_width(line) for line in lines]
        # PDFium has already joined hyphenated lines, which are thus too long to be a measure.
        usual = sorted(_width(x) for x in lines if not re.search(_LINE_HYPHEN, x)) or [0]
        column = max(usual[len(usual) * 4 // 5], 36)
        for line, width in zip(lines, widths, strict=True):
            if separator == " " and _LIST_ITEM.match(line):
                separator = "\n"
            elif separator == " " and _WIDE_CHAR.match(pieces[-1][-1]) and _WIDE_CHAR.match(line):
                separator = ""
            pieces += [separator, line]
            last_row = _width(re.split(_LINE_HYPHEN, line.rstrip("\x02\ufffe\xad"))[-1])
            fill = min(width, last_row) / column
            if re.match(_LINE_HYPHEN, line[-1]):
                separator = ""
            elif fill < (0.95 if line.endswith(_SENTENCE_ENDS) else 0.75):
                separator = "\n"
            else:
                separator = "" if line[-1] == "-" and line[-2:-1].isalpha() else " "
    return _CONTROL.sub("", _join_broken_words("".join(pieces))).translate(_LIGATURES)


def extract_pdf(source: bytes | Path) -> Page:
    """Return the text and the title of a PDF, or raise `NoText` with the reason why it has none."""
    pdfium = require("pypdfium2", "Reading PDF files")
    texts: list[str] = []
    size = scans = 0
    try:
        with closing(pdfium.PdfDocument(source)) as document:
            if len(document) > MAX_PAGES:
                raise NoText("too_large", f"the PDF has over {MAX_PAGES:,} pages")
            title = document.get_metadata_value("Title")
            for page in document:
                with closing(page), closing(page.get_textpage()) as text_page:
                    if (size := size + text_page.count_chars()) > MAX_CHARS:
                        raise NoText("too_large", f"the PDF has over {MAX_CHARS:,} characters")
                    texts.append(text_page.get_text_range())
                    if len(texts[-1].strip()) < MIN_CHARS_PER_PAGE:
                        images = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
                        scans += next(images, None) is not None
    except pdfium.PdfiumError as error:
        if re.search("password|security", str(error), re.I):
            raise NoText("encrypted", "the PDF is encrypted. Save it without a password") from None
        raise NoText("broken_file", f"the PDF is damaged: {first_line(error)}") from None
    except UnicodeDecodeError:
        raise NoText("broken_file", "the PDF's title is damaged") from None
    if scans and size < MIN_CHARS_PER_PAGE * len(texts):
        raise NoText("scanned", f"the PDF has images but no text on {scans} of {len(texts)} pages")
    if sum(len(_UNMAPPED.findall(text)) for text in texts) > 0.2 * size:
        raise NoText("scanned", "the PDF's fonts do not say which characters they show")
    return Page(join_lines(texts), _CONTROL.sub("", title).strip()[:MAX_TITLE_CHARS] or None)
