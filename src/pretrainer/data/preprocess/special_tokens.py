"""Text that spells a tokenizer's special tokens, as chats do once a template has rendered them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.io.limits import SAMPLE_CHARS, batches
from pretrainer.data.preprocess.entries import Entry
from pretrainer.tokenization.tokenizer import Tokenizer

SAMPLE_RECORDS = 1000
MIN_RECORDS = 3  # fewer may only be speaking of such tokens


def _refuse_if_full(sample: list[Entry], corpus: Corpus, tokenizer: Tokenizer) -> None:
    names = sorted(filter(None, map(tokenizer.token, tokenizer.reserved)), key=len, reverse=True)
    if not (pattern := "|".join(re.escape(name) for name in names if len(name) > 2)):
        return
    texts = ["\n".join([*entry.texts, entry.pair or ""]) for entry in sample if not entry.held_out]
    spelling = list(filter(None, map(re.compile(pattern).search, texts)))
    # One that stands alone on its line separates documents, as in TinyStories.
    alone = sum(len(re.findall(f"(?m)^(?:{pattern})$", found.string)) for found in spelling)
    if len(spelling) >= max(MIN_RECORDS, len(texts) / 2) or alone >= max(
        MIN_RECORDS, len(texts) / 100
    ):
        raise UserError(
            f"{corpus.path}: {len(spelling):,} of its first {len(texts):,} records spell special "
            f"tokens, such as {spelling[0][0]}. Set data.special_tokens=tokens to train on them as "
            "those tokens, or data.special_tokens=text to keep them as ordinary text."
        )


def _unframed(entry: Entry, tokenizer: Tokenizer) -> Entry:
    """Objectives open and close each text themselves, and would otherwise do so twice."""
    start, end = (
        "" if number is None else tokenizer.token(number) or ""
        for number in (tokenizer.start_id, tokenizer.end_id)
    )

    def bare(text: str) -> str:
        inner = text.removeprefix(start)
        inner = inner.rstrip().removesuffix(end) if end and inner.rstrip().endswith(end) else inner
        return inner if inner.strip() else text

    return entry._replace(texts=list(map(bare, entry.texts)), pair=entry.pair and bare(entry.pair))


def with_special_text(
    entries: Iterable[Entry], corpus: Corpus, tokenizer: Tokenizer
) -> tuple[Iterable[Entry], Tokenizer]:
    """Apply `data.special_tokens`. Return the entries, and the tokenizer to encode them with."""
    if corpus.special_tokens == "tokens":
        return (_unframed(x, tokenizer) for x in entries), tokenizer.finding_special_tokens()
    if corpus.special_tokens == "text" or corpus.version == 1:
        return entries, tokenizer
    rest: Iterator[Entry] = iter(entries)
    sample = next(batches(rest, SAMPLE_RECORDS, lambda x: sum(map(len, x.texts)), SAMPLE_CHARS), [])
    _refuse_if_full(sample, corpus, tokenizer)
    return chain(sample, rest), tokenizer
