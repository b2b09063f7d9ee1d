"""The `curate` keys for deduplication."""

from typing import Annotated, Literal

from pydantic import Field

from pretrainer.core.config import Section


class DedupKeys(Section):
    """The keys that decide which documents count as duplicates."""

    deduplicate: Literal["near", "exact", "none"] = "near"
    """Which duplicates to remove. `near` includes the exact ones."""
    duplicate_similarity: Annotated[float, Field(ge=0.5, le=0.99)] = 0.75
    """The Jaccard similarity of word 5-grams, as MinHash estimates it, from which a document is a
    near duplicate of an earlier one. In text without spaces, each character counts as a word."""
