"""The `curate` keys for extracting text."""

from pretrainer.core.config import Section


class ExtractionKeys(Section):
    """The keys that decide how text is extracted from web pages and documents."""
