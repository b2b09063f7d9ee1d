"""Builds the stages that decontaminate, classify and mask."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError, missing_extra
from pretrainer.curation.document import Stage
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import require_present


def build_decontamination(keys: ContentKeys, work: Path) -> Stage | None:
    """Index the evaluation files into the shared folder `work`."""
    if not keys.decontaminate:
        return None
    from pretrainer.curation.filters.decontamination.stage import Decontamination

    return Decontamination(keys.decontaminate, work)


def _read_examples(read_texts: Callable[[Corpus], Iterator[str]], corpus: Corpus) -> Iterator[str]:
    try:
        yield from read_texts(corpus)
    except UserError as error:
        message = str(error).replace("data.train:", "curate.good_examples:")
        if " data." in message:
            message += (
                " For good examples, such a key goes into their entry, as in "
                f"'curate.good_examples=[{{path: {corpus.path}, KEY: VALUE}}]'."
            )
        raise UserError(message) from None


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
    if not keys.classifier and not keys.good_examples:
        return None
    from pretrainer.curation.filters.classifier import build

    if keys.classifier:
        return build.build_given_filter(keys, keys.classifier, work)
    for corpus in keys.good_examples:
        require_present(corpus, "curate.good_examples")
    corpora = [x if x.split else x.replace(split="train") for x in keys.good_examples]
    examples = chain.from_iterable(_read_examples(read_texts, corpus) for corpus in corpora)
    return build.build_trained_filter(keys, examples, sample_corpus, work)


def build_masking(keys: ContentKeys, is_web: bool) -> Stage | None:
    """Return the stage that masks. It runs last, and also gets the removed documents."""
    if not value_or(keys.mask, is_web):
        return None
    try:
        from pretrainer.curation.filters.masking.stage import Masking
    except ImportError:
        raise missing_extra("Masking personal data (curate.mask)", "curate") from None
    return Masking()
