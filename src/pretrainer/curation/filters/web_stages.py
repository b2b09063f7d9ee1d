"""Builds the stages for language, repetition and quality."""

from pretrainer.curation.document import Stage
from pretrainer.curation.filters.config import RuleKeys


def build_web_stages(keys: RuleKeys, is_web: bool) -> list[Stage]:
    """Return the stages that `keys` ask for, in order. `is_web` decides each `auto`."""
    return []
