"""The reasons why a file or a record gives no text, and the limits that extraction applies."""

import importlib
from types import ModuleType

from pretrainer.core.errors import UserError, missing_extra

MAX_PAGE_BYTES = 2**25  # for an HTML page or a WARC record, once it is decompressed

RULES = {
    "empty": "It has no text.",
    "broken_record": "The record cannot be read.",
    "broken_file": "The file, or the rest of it, cannot be read.",
    "skipped_record": "The record is a header row, has a weight of 0, or is of another split.",
    "not_text": "It is not of a kind that text is extracted from, such as an image.",
    "http_status": "The server answered with an error or a redirect.",
    "truncated": "The crawler stored only the start of the page.",
    "too_large": "It is over a size limit.",
    "encrypted": "It needs a password.",
    "scanned": "The PDF has pictures of text, or fonts without characters, and so needs OCR.",
    "secret_file": "The file holds credentials or a private key. Its text is not stored.",
}


class NoText(Exception):
    """A file or a record gives no text, for the reason that one of `RULES` names."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(rule, detail)
        self.rule, self.detail = rule, detail


class MissingLibrary(UserError):
    """A library is not installed. This stops the command, since no file is at fault."""


def too_large(what: str, max_bytes: int) -> NoText:
    return NoText("too_large", f"{what} has over {max_bytes >> 20} MiB")


def require(module: str, purpose: str) -> ModuleType:
    """Import a library of the `curate` extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingLibrary(str(missing_extra(purpose, "curate"))) from None
