"""Builds the stages that decontaminate, classify and mask."""

from collections.abc import Callable, Iterator
from pathlib import Path

from pretrainer.core.config import value_or
from pretrainer.core.errors import missing_extra
from pretrainer.curation.document import Stage
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.data.config import Corpus


def build_decontamination(keys: ContentKeys, work: Path) -> Stage | None:
    """Index the evaluation files into the shared folder `work`."""
    return None


def build_classifier(
    keys: ContentKeys,
    read_texts: Callable[[Corpus], Iterator[str]],
    sample_corpus: Callable[[int], list[str]],
    work: Path,
) -> Stage | None:
    """Load or train the quality classifier, and store what the workers need in `work`.

    `read_texts` reads any corpus that `curate` can. `sample_corpus(n)` returns the same sample on
    every call, of up to `n` texts that pass the earlier stages, in a random order.
    """
    return None


def build_masking(keys: ContentKeys, is_web: bool) -> Stage | None:
    """Return the stage that masks. It runs last, and also gets the removed documents."""
    if not value_or(keys.mask, is_web):
        return None
    try:
        from pretrainer.curation.filters.masking.stage import Masking
    except ImportError:
        raise missing_extra("Masking personal data (curate.mask)", "curate") from None
    return Masking()
