"""Handles text that contains the strings of special tokens, such as already rendered chats."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.io.limits import SAMPLE_CHARS, batched
from pretrainer.data.preprocess.entries import Entry
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

SAMPLE_RECORDS = 1000
MIN_RECORDS = 3  # fewer records may just be discussing such tokens


def _refuse_if_frequent(sample: list[Entry], corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Raise an error if the sampled records contain so many special tokens that they seem meant."""
    names = sorted(
        filter(None, map(tokenizer.id_to_token, tokenizer.all_special_ids)), key=len, reverse=True
    )
    if not (pattern := "|".join(re.escape(name) for name in names if len(name) > 2)):
        return
    texts = ["\n".join([*entry.texts, entry.pair or ""]) for entry in sample if not entry.held_out]
    matches = list(filter(None, map(re.compile(pattern).search, texts)))
    # A token that is alone on its line separates documents, as in TinyStories.
    alone = sum(len(re.findall(f"(?m)^(?:{pattern})$", match.string)) for match in matches)
    in_most_records = len(matches) >= max(MIN_RECORDS, len(texts) / 2)
    if in_most_records or alone >= max(MIN_RECORDS, len(texts) / 100):
        raise UserError(
            f"{corpus.path}: {len(matches):,} of its first {len(texts):,} records spell special "
            f"tokens, such as {matches[0][0]}. Set data.special_tokens=tokens to train on them as "
            "those tokens, or data.special_tokens=text to keep them as ordinary text."
        )


def strip_bos_eos(entry: Entry, tokenizer: Tokenizer) -> Entry:
    """Remove a leading BOS and a trailing EOS, since objectives add these tokens themselves."""
    start, end = (
        "" if token_id is None else tokenizer.id_to_token(token_id) or ""
        for token_id in (tokenizer.start_id, tokenizer.end_id)
    )

    def strip(text: str) -> str:
        inner = text.removeprefix(start)
        inner = inner.rstrip().removesuffix(end) if end and inner.rstrip().endswith(end) else inner
        return inner if inner.strip() else text

    return entry._replace(
        texts=list(map(strip, entry.texts)), pair=entry.pair and strip(entry.pair)
    )


def apply_special_tokens(
    entries: Iterable[Entry], corpus: Corpus, processor: Processor
) -> tuple[Iterable[Entry], Processor]:
    """Apply `data.special_tokens`. Return the entries, and the processor to encode them with."""
    tokenizer = processor.input_tokenizer
    if corpus.special_tokens == "tokens":
        stripped = (strip_bos_eos(entry, tokenizer) for entry in entries)
        return stripped, processor.with_special_token_parsing()
    if corpus.special_tokens == "text" or corpus.version == 1:
        return entries, processor
    rest: Iterator[Entry] = iter(entries)
    sample = next(
        batched(rest, SAMPLE_RECORDS, lambda entry: sum(map(len, entry.texts)), SAMPLE_CHARS), []
    )
    _refuse_if_frequent(sample, corpus, tokenizer)
    return chain(sample, rest), processor
