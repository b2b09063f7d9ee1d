"""Reads small text files that people edit, such as configs, vocabularies and templates."""

import codecs
import re
from itertools import chain
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError

MAX_BYTES = 2**28
MAX_LEVELS = 100


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Read a file in UTF-8, or in UTF-16 with a byte-order mark, and normalize its newlines."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            raw = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, len(raw)) > max_bytes:
        limit = f"{max_bytes >> 20} MiB"
        raise UserError(f"{path} is over {limit}, too large for its kind. Check the path.")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text[:2]:  # a character vocabulary may have a NUL further on
        raise UserError(f"{path} is binary, or UTF-16 without its mark. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def require_no_bom(path: Path) -> None:
    """Reject a byte-order mark, which other libraries fail on or read into the first token."""
    with path.open("rb") as file:
        if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} starts with a byte-order mark. Save it as UTF-8 without one.")


def is_too_deep(value: Any) -> bool:
    """Return whether a list or dictionary is nested more than `MAX_LEVELS` levels deep."""
    level = [value]
    for _ in range(MAX_LEVELS):
        contents = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in chain.from_iterable(contents) if isinstance(child, dict | list)]
        if not level:
            return False
    return True
