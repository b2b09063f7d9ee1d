"""Turns the records of WARC and WET files into documents."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zlib_ng import zlib_ng

from pretrainer.core.files import value_digest
from pretrainer.curation.document import Document
from pretrainer.curation.sources.config import Extractor
from pretrainer.curation.sources.docx import extract_docx
from pretrainer.curation.sources.html import Page, extract_page, looks_like_html
from pretrainer.curation.sources.pdf import extract_pdf
from pretrainer.curation.sources.problems import MAX_PAGE_BYTES, NoText, require, too_large
from pretrainer.curation.sources.warc_records import WarcFile, WarcRecord, read_header
from pretrainer.data.io.formats import File
from pretrainer.data.parts.split import FilePart

_NOT_DOCUMENTS = ("warcinfo", "request", "metadata")
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_VAGUE_TYPES = ("", "application/octet-stream")
_DOCX_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_DECODING_ERRORS: tuple[Any, ...] = (OSError, zlib_ng.error)
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]{1,8}[ \t]*(;[^\n]*)?\r\n")


@dataclass(frozen=True)
class WarcPart(FilePart):
    """The records that start within `size` bytes from the byte `start` of a WARC file."""

    start: int = 0


def split_warc(file: File, part_bytes: int) -> list[FilePart]:
    """Divide a file at the first record after every `part_bytes`, and read only near there."""
    starts = [0]
    with file.open() as raw:
        warc = WarcFile(raw, file.name)
        offset = 0
        while (offset := warc.next_record(offset + part_bytes, file.size)) < file.size:
            starts.append(offset)
    if len(starts) == 1:
        return [FilePart(file, file.size)]
    ranges = enumerate(zip(starts, [*starts[1:], file.size], strict=True))
    return [
        WarcPart(file, stop - start, index, value_digest(file.signature[1:], start), start=start)
        for index, (start, stop) in ranges
    ]


def _read_with(reader: str, body: bytes) -> bytes:
    stream = getattr(require("fastwarc.stream_io", "Reading WARC files"), reader)(io.BytesIO(body))
    blocks, size = [], 0
    while size <= MAX_PAGE_BYTES and (block := stream.read(2**20)):
        blocks.append(block)
        size += len(block)
    return b"".join(blocks)


def _inflate(body: bytes, window_bits: int) -> bytes:
    decompressor = zlib_ng.decompressobj(window_bits)
    content = decompressor.decompress(body, MAX_PAGE_BYTES + 1)
    if not decompressor.eof and len(content) <= MAX_PAGE_BYTES:
        raise OSError
    return content


def _decode_body(body: bytes, headers: dict[str, str]) -> bytes:
    """Undo the transfer and content encodings.

    FastWARC's `auto_decode` takes a cut gzip body for a whole one. It also refuses raw deflate, and
    a body that the crawler has decoded while keeping these headers.
    """
    names = f"{headers.get('content-encoding', '')},{headers.get('transfer-encoding', '')}"
    for name in reversed(re.findall(r"[\w-]+", names.lower())[:4]):
        try:
            if name == "chunked" and _CHUNK_SIZE.match(body):
                body = _read_with("ChunkedReader", body)
            elif name in ("gzip", "x-gzip") and body.startswith(b"\x1f\x8b"):
                body = _inflate(body, 31)
            elif name == "zstd" and body.startswith(b"\x28\xb5\x2f\xfd"):
                body = _read_with("ZstdReader", body)
            elif name == "deflate" and body and not looks_like_html(body):
                has_header = body[0] & 15 == 8 and int.from_bytes(body[:2]) % 31 == 0
                body = _inflate(body, 15 if has_header else -15)
            elif name == "br" and body and not looks_like_html(body):
                body = _read_with("BrotliReader", body)
        except _DECODING_ERRORS:
            raise NoText("broken_record", f"the response's {name} encoding is damaged") from None
        if len(body) > MAX_PAGE_BYTES:
            raise too_large("the decompressed response", MAX_PAGE_BYTES)
    return body


def _parse_response(content: bytes) -> tuple[dict[str, str], bytes]:
    """Return the headers and the body of a successful HTTP response."""
    stream = io.BytesIO(content.lstrip())
    status, headers = read_header(stream, has_status_line=True)
    while status and status < 200:  # such as 100 Continue, which precedes the response
        status, headers = read_header(stream, has_status_line=True)
    if status is None:
        raise NoText("broken_record", "the record holds no valid HTTP header")
    if status != 200:
        raise NoText("http_status", f"the HTTP status is {status}")
    return headers, stream.read()


def _extract(record: WarcRecord, extractor: Extractor) -> Page:
    headers, body = record.headers, record.content
    record_type = headers.get("warc-type", "").lower()
    if record.damage:
        raise NoText("broken_record", record.damage)
    if body is None:
        raise too_large("the record", MAX_PAGE_BYTES)
    if record_type not in ("response", "resource", "conversion"):
        raise NoText("not_text", f"a WARC record of the type {record_type[:30]!r} holds no page")
    is_http = headers.get("content-type", "").lower().startswith("application/http")
    if is_http or (record_type == "response" and body.startswith(b"HTTP/")):
        headers, body = _parse_response(body)
    content_type = headers.get("content-type", "")
    media_type = re.split(r"[;, ]", content_type)[0].lower()
    if record_type == "conversion" and media_type in ("text/plain", ""):
        return Page(body.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip("\n"))
    if media_type in (*_HTML_TYPES, *_VAGUE_TYPES, "application/pdf", _DOCX_TYPE):
        body = _decode_body(body, headers)
        if body.startswith(b"%PDF-"):
            return extract_pdf(body)
        if media_type == _DOCX_TYPE:
            return extract_docx(io.BytesIO(body))
        if media_type in _HTML_TYPES or looks_like_html(body):
            return extract_page(body, extractor, content_type)
    raise NoText("not_text", f"it is {media_type[:80] or 'of no type'}, and not HTML or PDF")


def read_warc(part: FilePart, extractor: Extractor) -> Iterator[Document]:
    """Yield a document for each response, resource and conversion, and for each damaged stretch."""
    file = part.file
    start = part.start if isinstance(part, WarcPart) else 0
    with file.open() as raw:
        previous, repeats = None, 0
        for record in WarcFile(raw, file.name).records(start, start + part.size):
            repeats = repeats + 1 if record.offset == previous else 0
            previous = record.offset
            place = f"{record.offset}+{repeats}" if repeats else record.offset
            headers = record.headers
            if headers.get("warc-type", "").lower() in _NOT_DOCUMENTS and not record.damage:
                continue
            fields: dict[str, Any] = {
                "url": headers.get("warc-target-uri", "").strip("<>") or None,
                "date": headers.get("warc-date"),
                "title": None,
                "warc_record_id": headers.get("warc-record-id"),
            }
            document = Document("", f"{file.name}:{place}", file.name, fields)
            try:
                document.text, fields["title"] = _extract(record, extractor)
            except NoText as problem:
                if problem.rule == "broken_file":  # a PDF or a Word file, here only one record
                    problem.rule = "broken_record"
                document.remove(problem.rule, problem.detail)
            is_cut = "warc-truncated" in headers or "warc-segment-number" in headers
            if is_cut and not record.damage and document.rule in (None, "broken_record"):
                reason = headers.get("warc-truncated", "segmented")[:30] or "unspecified"
                document.remove("truncated", f"the crawler gave the reason {reason!r}")
            yield document
