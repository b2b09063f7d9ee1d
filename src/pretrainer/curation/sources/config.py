"""The `curate` keys for extracting text."""

from typing import Literal

from pretrainer.core.config import Section

Extractor = Literal["fast", "trafilatura", "all_text"]


class ExtractionKeys(Section):
    """The keys that decide how text is extracted from web pages and documents."""

    extractor: Extractor = "fast"
    """How text is taken from HTML. `fast` and the much slower `trafilatura` keep a page's main
    content, and `all_text` keeps all visible text, including menus and comments."""
