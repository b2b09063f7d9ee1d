"""Reads the files that are one document each: code, markup, configs and notebooks."""

import json
import re
from typing import Any

from pretrainer.curation.sources.problems import NoText, too_large
from pretrainer.data.config import Corpus
from pretrainer.data.io import limits
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.fields import find_field
from pretrainer.data.io.formats import File
from pretrainer.data.io.text_stream import TextSource, without_surrogates

_PRIVATE_KEY = re.compile(
    r"\A\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)"
    r'|"private_key"\s*:\s*"-----BEGIN [A-Z ]*PRIVATE KEY'
)


def holds_private_key(start: bytes) -> bool:
    """Return whether a file is a private key, or a service account's JSON, under any name."""
    return bool(_PRIVATE_KEY.search(start.decode("utf-8-sig", "replace")))


def read_whole(file: File, corpus: Corpus) -> str:
    """Return a file's text. Only its line endings and its byte-order mark are changed."""
    source = ByteSource(file)
    start = source.head(2**13)
    # UTF-16 has zero bytes too, but in every other place.
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0\0" not in start
    if b"\0" in start and not is_utf16:
        raise NoText("not_text", "it is a binary file")
    blocks, size = [], 0
    for block in TextSource(source, corpus.replace(on_error="stop")).blocks():
        blocks.append(block)
        if (size := size + len(block)) > limits.MAX_CHARS:
            raise too_large("the file", limits.MAX_CHARS)
    return "".join(blocks)


def _is_record(value: Any, text_field: str) -> bool:
    field = find_field(list(value), text_field) if isinstance(value, dict) else None
    return field is not None and isinstance(value[field], str)


def holds_records(text: str, text_field: str) -> bool:
    """Return whether JSON among source code is a table of texts, and not a config or a fixture."""
    try:
        value, end = json.JSONDecoder().raw_decode(text := text.strip())
    except (ValueError, RecursionError):  # a config may have comments, and a table may be damaged
        return bool(re.match(r'\[\s*\{[^{}]{0,1000}?"text"\s*:', text))
    if end < len(text):
        return _is_record(value, text_field)  # JSON Lines
    if isinstance(value, dict):
        if len(value) > 1 and text_field == "auto":
            return isinstance(value.get("text"), str)
        tables = [x for x in value.values() if isinstance(x, list) and x]
        return _is_record(value, text_field) or any(_is_record(x[0], text_field) for x in tables)
    if not isinstance(value, list) or not value:
        return False
    is_prose = all(isinstance(x, str) for x in value) and any(
        len(x.encode(errors="replace")) > 80 for x in value
    )
    return is_prose or _is_record(value[0], text_field)


def notebook_text(text: str) -> str:
    """Return the cells of a Jupyter notebook, without their outputs."""
    try:
        cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"]]
    except (ValueError, RecursionError, KeyError, TypeError):
        raise NoText("broken_file", "it is not a Jupyter notebook of format 4") from None
    return without_surrogates("\n\n".join(cell for cell in cells if cell.strip()))
