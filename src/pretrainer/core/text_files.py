"""Small files that people edit, read whole: configs, vocabularies and templates."""

import codecs
import re
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError

MAX_BYTES = 2**28
MAX_LEVELS = 100


def read_text(path: Path, most: int = MAX_BYTES) -> str:
    """Read UTF-8, or UTF-16 with its mark. Every kind of line end becomes a newline."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # which a pipe does not have
            raw = b"" if size > most else file.read(size or most + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, len(raw)) > most:
        raise UserError(f"{path} is over {most >> 20} MiB, too large for its kind. Check the path.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text[:2]:  # further on, a list of characters may well hold one
        raise UserError(f"{path} is binary, or UTF-16 without its mark. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def require_unmarked(path: Path) -> None:
    """Other libraries stumble on a byte-order mark, or take it for a part of the first token."""
    with path.open("rb") as file:
        if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} starts with a byte-order mark. Save it as UTF-8 without one.")


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_LEVELS):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [y for x in inner for y in x if isinstance(y, dict | list)]):
            return False
    return True
