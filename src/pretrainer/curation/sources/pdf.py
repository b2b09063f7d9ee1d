"""Extracts the text of a PDF with PDFium, and joins its printed lines into paragraphs."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path

from pretrainer.core.errors import first_line
from pretrainer.curation.sources.html import MAX_TITLE_CHARS, Page
from pretrainer.curation.sources.problems import NoText, require

MAX_PAGES = 20_000
MAX_CHARS = 2**25
MIN_CHARS_PER_PAGE = 20  # with fewer, a page that has an image is a scan
MAX_RUNNING_LINE_CHARS = 120
MIN_COLUMN_WIDTH = 36  # in Latin characters; lines narrower than this are never joined

_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"  # written without spaces
_WIDE_CHAR = re.compile(f"[{_WIDE}]")
_UNMAPPED = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\uffff]")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_LIST_ITEM = re.compile(r"[•◦▪●■*–-]\s|\(?\d{1,3}[.)]\s|\d{1,2}(\.\d{1,2})+\.? [A-Z]")
_PAGE_NUMBER = re.compile(r"\b[0-9]{1,5}(?=( ?(/|of) ?[0-9]+)?\W*$)|^[0-9]{1,5}\b")
_SENTENCE_ENDS = tuple('.!?:。！？：」”"')
# PDFium puts one of these in place of a hyphen and the line break after it.
_LINE_HYPHEN = "[\x02\ufffe\xad]"
_BROKEN_WORD = re.compile(rf"\b(\w++){_LINE_HYPHEN}\n?(\w++)")


def _width(line: str) -> int:
    return len(line) if line.isascii() else len(line) + len(_WIDE_CHAR.findall(line))


def _running_key(line: str, page: int) -> tuple[str, int | None]:
    """Return a key that is equal for lines that differ only in a number that counts the pages."""
    if match := _PAGE_NUMBER.search(line):
        return line[: match.start()] + line[match.end() :], int(match[0]) - page
    return line, None


def _without_running_lines(pages: list[list[str]]) -> list[list[str]]:
    """Drop page numbers, and the first or last lines that many pages repeat."""
    keys = {
        (page, index): _running_key(lines[index], page)
        for page, lines in enumerate(pages)
        for index in (-1, 0)
        if len(lines) > 2 and len(lines[index]) < MAX_RUNNING_LINE_CHARS
    }
    counts = Counter(keys.values())
    # Once the pages' numbering is known, it shows the header of even a short chapter.
    numberings = {offset for (_, offset), count in counts.items() if count >= 3}
    for (page, index), (rest, offset) in keys.items():
        if offset is None:
            is_running = counts[rest, offset] >= max(3, 0.4 * len(pages))
        else:
            is_page_number = offset in numberings or not rest.strip("- ")
            is_running = counts[rest, offset] >= (2 if is_page_number else 3)
        if is_running:
            del pages[page][index]
    return pages


def _column_width(lines: Iterable[str]) -> int:
    # PDFium has already joined hyphenated lines, which are thus too long to be a measure.
    widths = sorted(_width(line) for line in lines if not re.search(_LINE_HYPHEN, line))
    return widths[len(widths) * 4 // 5] if widths else 0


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
    pieces: list[str] = []
    separator = ""
    pages = _without_running_lines(pages)
    usual_column = max(_column_width(chain.from_iterable(pages)), MIN_COLUMN_WIDTH)
    for lines in pages:
        column = max(_column_width(lines), usual_column)
        for line in lines:
            if separator == " " and _LIST_ITEM.match(line):
                separator = "\n"
            elif separator == " " and _WIDE_CHAR.match(pieces[-1][-1]) and _WIDE_CHAR.match(line):
                separator = ""
            pieces += [separator, line]
            last_row = _width(re.split(_LINE_HYPHEN, line.rstrip("\x02\ufffe\xad"))[-1])
            fill = last_row / column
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
