"""The `curate` keys for deduplication."""

from typing import Literal

from pretrainer.core.config import Section


class DedupKeys(Section):
    """The keys that decide which documents count as duplicates."""

    deduplicate: Literal["near", "exact", "none"] = "near"
    """Which duplicates to remove. `near` includes the exact ones."""
