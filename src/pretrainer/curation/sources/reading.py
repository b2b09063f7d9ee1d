"""Divides a corpus's files into parts, and reads each part's documents."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pretrainer.core.errors import UserError
from pretrainer.curation.document import Document
from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.curation.sources.docx import extract_docx
from pretrainer.curation.sources.finding import find_sources
from pretrainer.curation.sources.html import Page, extract_page, looks_like_html
from pretrainer.curation.sources.kinds import Kind, SourceFile, is_secret, kind_by_name
from pretrainer.curation.sources.pdf import extract_pdf
from pretrainer.curation.sources.problems import MAX_PAGE_BYTES, RULES, MissingLibrary, NoText
from pretrainer.curation.sources.warc import read_warc, split_warc
from pretrainer.curation.sources.whole_files import (
    holds_private_key,
    holds_records,
    notebook_text,
    read_whole,
)
from pretrainer.data.config import Corpus
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.encodings import is_utf8
from pretrainer.data.io.formats import File, ReadFailure, extension_of
from pretrainer.data.parts.records import SkippedRecord, read_records
from pretrainer.data.parts.split import FilePart, split_file

__all__ = ["RULES", "find_sources", "may_crash", "read_documents", "split_source"]

_HEAD_BYTES = 2**12
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")


def _is_url(file: File) -> bool:
    return file.name.startswith(("http://", "https://"))


def _named_kind(file: File) -> Kind | None:
    if file.format == "arrow":  # a Hub dataset's file has no name of its own
        return "records"
    kind = kind_by_name(urlsplit(file.name).path if _is_url(file) else file.name)
    return "records" if kind is None and file.format else kind


def _head(file: File) -> bytes:
    """Return a file's first bytes, which are decompressed if that is possible."""
    with file.open() as raw:
        start = raw.read(_HEAD_BYTES)
    if not start.isascii():
        with suppress(UserError):
            return ByteSource(file).head(_HEAD_BYTES)
    return start


def _kind_of(file: File, corpus: Corpus) -> Kind:
    """Decide how to read a file, by its name, the user's settings and its first bytes."""
    kind = _named_kind(file)
    if kind in ("warc", "pdf", "docx"):
        return kind
    if corpus.format != "auto" or (kind == "records" and not isinstance(file, SourceFile)):
        return "records"
    if kind is None:
        start = _head(file)
        if start.startswith((b"WARC/", b"%PDF-")):
            return "warc" if start.startswith(b"WARC/") else "pdf"
        if not isinstance(file, SourceFile):
            return "html" if looks_like_html(start) else "records"
    if kind == "notebook" or (kind == "html" and not isinstance(file, SourceFile)):
        return kind
    if extension_of(file.name) == ".json":
        is_table = kind == "records" and holds_records(read_whole(file, corpus), corpus.text_field)
        return "records" if is_table else "whole"
    return "whole" if corpus.documents in ("auto", "file") else "records"


def split_source(file: File, corpus: Corpus, part_bytes: int, scratch: Path) -> list[FilePart]:
    """Divide a large file into parts. A file that cannot be divided, or is broken, is one part."""
    if isinstance(file, SourceFile):
        return [FilePart(file, file.size)]
    try:
        kind = _kind_of(file, corpus)
        if kind == "warc":
            return split_warc(file, part_bytes)
        if kind == "records":
            return split_file(file, corpus, part_bytes, scratch)
    except OSError as error:
        raise file.read_failure(error) from None
    return [FilePart(file, file.size)]


def may_crash(file: File) -> bool:
    """Return whether native code parses this file, so that it could kill its process."""
    return _named_kind(file) in ("warc", "html", "pdf", "docx", None)


def _read_table(part: FilePart, corpus: Corpus) -> Iterator[Document]:
    name = part.file.name
    previous, repeats = None, 0
    for record in read_records(part, corpus):
        repeats = repeats + 1 if record.number == previous else 0
        previous = record.number
        place = f"{record.number}+{repeats}" if repeats else record.number
        if part.index and part.file.format == "json":  # one line may run through several parts
            place = f"part{part.index + 1}:{place}"
        document = Document(record.text, f"{name}:{place}", name, record.fields)
        if isinstance(record, SkippedRecord):
            if record.problem:
                document.remove("broken_record", record.problem)
            elif record.reason == "empty":
                document.remove("empty")
            else:
                document.remove("skipped_record", record.reason)
        yield document


def _unpacked(file: File, max_bytes: int) -> bytes:
    """Return up to `max_bytes` of a file that may be compressed."""
    with file.open() as raw:
        if raw.peek(8).lstrip()[:1] in (b"<", b"%"):
            return raw.read(min(max_bytes, file.size))
    blocks, size = [], 0
    for block in ByteSource(file).blocks():
        blocks.append(block)
        if (size := size + len(block)) >= max_bytes:
            break
    return b"".join(blocks)


def _extract(file: File, kind: Kind, corpus: Corpus, keys: ExtractionKeys) -> Page:
    if kind == "html":
        content = _unpacked(file, MAX_PAGE_BYTES + 1)
        # As for any text file, UTF-8 comes first: pages are often saved so under their old label.
        charset = "utf-8" if is_utf8(content) else corpus.encoding
        return extract_page(content, keys.extractor, f"text/html; charset={charset}")
    if kind in ("pdf", "docx"):
        if _head(file).startswith(b"version https://git-lfs"):
            raise NoText("broken_file", "it is a Git LFS pointer. Fetch it with `git lfs pull`")
        if file.name.lower().endswith(_COMPRESSED):
            content = _unpacked(file, 8 * MAX_PAGE_BYTES)
            return extract_pdf(content) if kind == "pdf" else extract_docx(io.BytesIO(content))
        with file.local_copy() as path, path.open("rb") as stream:
            return extract_pdf(path) if kind == "pdf" else extract_docx(stream)
    text = read_whole(file, corpus)
    return Page(notebook_text(text) if kind == "notebook" else text)


def _read(part: FilePart, corpus: Corpus, keys: ExtractionKeys) -> Iterator[Document]:
    file = part.file
    if not file.size:
        raise NoText("empty", "the file has 0 bytes")
    # A service account's key is the largest such file.
    if is_secret(file.name) or (file.size < 2**14 and holds_private_key(_head(file))):
        raise NoText("secret_file", "it holds credentials or a private key")
    kind = _kind_of(file, corpus)
    if kind == "records":
        yield from _read_table(part, corpus)
        return
    if kind == "warc":
        yield from read_warc(part, keys.extractor)
    else:
        text, title = _extract(file, kind, corpus, keys)
        fields = {"url": file.name} if _is_url(file) else {}
        yield Document(text, file.name, file.name, fields | ({"title": title} if title else {}))
    file.require_unchanged()


def read_documents(part: FilePart, corpus: Corpus, keys: ExtractionKeys) -> Iterator[Document]:
    """Yield a part's documents. A broken file or record is yielded with its rule, not raised.

    What may pass on another attempt is raised: a failure of the disk or the store, a file that has
    changed, or a library that is not installed.
    """
    file = part.file
    name = f"{file.name}:part{part.index + 1}" if part.index else file.name
    try:
        for document in _read(part, corpus, keys):
            if document.rule is None and (not document.text or document.text.isspace()):
                document.remove("empty")
            yield document
    except NoText as problem:
        yield Document("", name, file.name, rule=problem.rule, detail=problem.detail)
    except OSError as error:
        raise file.read_failure(error) from None
    except (ReadFailure, MissingLibrary):
        raise
    except UserError as error:
        yield Document("", name, file.name, rule="broken_file", detail=str(error))
