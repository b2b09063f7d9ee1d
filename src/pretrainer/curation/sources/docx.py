"""Extracts the text of a Word file, in reading order and with tracked changes accepted."""

import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from pretrainer.core.errors import Outage, UserError, first_line
from pretrainer.curation.sources.html import MAX_TITLE_CHARS, Page
from pretrainer.curation.sources.problems import NoText, require, too_large

MAX_XML_BYTES = 2**25  # parsed XML takes about 20 times its size
MAX_UNPACKED_BYTES = 2**28

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_TEXT = (f"{_W}t", "{http://schemas.openxmlformats.org/officeDocument/2006/math}t")
_CHARACTERS = {f"{_W}tab": "\t", f"{_W}br": "\n", f"{_W}cr": "\n", f"{_W}noBreakHyphen": "-"}
# Formatting, deleted text, readings above characters, and a text box's copy for old programs.
_LEFT_OUT = {
    *(f"{_W}{name}" for name in ("pPr", "rPr", "del", "moveFrom", "rt")),
    "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback",
}


def _inline_text(element: Any) -> Iterator[str]:
    for child in element:
        if child.tag in _TEXT:
            yield child.text or ""
        elif child.tag in _CHARACTERS:
            yield _CHARACTERS[child.tag]
        elif child.tag == f"{_W}txbxContent":
            yield "\n{}\n".format("\n".join(_lines(child)))
        elif child.tag not in _LEFT_OUT and child.find(f"{_W}rPr/{_W}vanish") is None:
            yield from _inline_text(child)


def _cells(row: Any) -> Iterator[str]:
    for child in row:
        if child.tag == f"{_W}tc":
            yield " ".join(" ".join(_lines(child)).split())
        else:
            yield from _cells(child)


def _lines(element: Any) -> Iterator[str]:
    """Yield each paragraph and table row, including those in content controls."""
    for child in element:
        if child.tag == f"{_W}p":
            if (text := "".join(_inline_text(child)).strip("\n")).strip():
                is_item = child.find(f"{_W}pPr/{_W}numPr") is not None
                yield f"- {text}" if is_item else text
        elif child.tag == f"{_W}tr":
            if len(child.findall(f".//{_W}tc")) == 1:  # a frame around paragraphs
                yield from _lines(child)
            elif any(cells := list(_cells(child))):
                yield " | ".join(cells)
        elif child.tag not in _LEFT_OUT:
            yield from _lines(child)


def _check_archive(stream: BinaryIO) -> None:
    if stream.read(4) == b"\xd0\xcf\x11\xe0":
        if "EncryptedPackage".encode("utf-16-le") in stream.read(MAX_UNPACKED_BYTES):
            raise NoText("encrypted", "the Word file is encrypted. Save it without a password")
        raise NoText("broken_file", "it is in Word's old format. Save it as .docx")
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
    if sum(x.file_size for x in entries if x.filename.endswith((".xml", ".rels"))) > MAX_XML_BYTES:
        raise too_large("the Word file's XML", MAX_XML_BYTES)
    if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
        raise too_large("the unpacked Word file", MAX_UNPACKED_BYTES)


def extract_docx(stream: BinaryIO) -> Page:
    """Return the text and the title of a `.docx` file. Its notes follow the text."""
    docx = require("docx", "Reading Word files")
    try:
        _check_archive(stream)
        document = docx.Document(stream)
        lines = list(_lines(document.element.body))
        title = ""
        for part in sorted(document.part.package.iter_parts(), key=lambda x: x.partname)[::-1]:
            if part.content_type.endswith(("footnotes+xml", "endnotes+xml")):
                lines += [line.strip() for line in _lines(docx.oxml.parse_xml(part.blob))]
            elif part.content_type.endswith("core-properties+xml"):
                title = document.core_properties.title
    except (NoText, UserError, Outage):
        raise
    except Exception as error:  # zipfile, zlib, lxml and python-docx each have their own types
        # python-docx would quote the stream's address.
        reason = "it is another kind of file" if "not a Word" in str(error) else first_line(error)
        raise NoText("broken_file", f"the Word file cannot be read: {reason}") from None
    return Page("\n".join(lines), title.strip()[:MAX_TITLE_CHARS] or None)
