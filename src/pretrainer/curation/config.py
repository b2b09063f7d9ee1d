"""The config of `curate`."""

from typing import Literal

from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.curation.filters.config import RuleKeys
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.curation.sources.config import ExtractionKeys


class CurateConfig(ContentKeys, RuleKeys, DedupKeys, ExtractionKeys):
    """The stages of curation. Each stage's module defines its own keys."""

    preset: Literal["safe", "web"] = "safe"
    """`safe` extracts text and removes duplicates, and judges no content. `web` also applies
    FineWeb-2's rules on language and quality, and masks personal data and keys."""
