"""Tokenizes a changed document, such as one that has lost its end to the validation slice."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from pretrainer.core.files import DamagedFile
from pretrainer.data.io.limits import batched
from pretrainer.data.parts.split import FilePart
from pretrainer.data.preprocess.segments.recipe import Recipe
from pretrainer.data.preprocess.tokenize import BATCH_CHUNKS, text_chunks
from pretrainer.data.readers.base import Candidate
from pretrainer.tokenization.tokenizer import Tokenizer


class DocumentCursor:
    """Reads single documents of parts again. Going forward in a part does not start it over."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._part: FilePart | None = None
        self._candidates: Iterator[Candidate[str]] = iter(())
        self._next = 0

    def read(self, part: FilePart, number: int, digest: int) -> Candidate[str]:
        """Return the document that has the position `number` in `part`, and this digest."""
        if part is not self._part or number < self._next:
            self._part, self._next = part, 0
            self._candidates = self._recipe.open(part).candidates()
        document = next(islice(self._candidates, number - self._next, None), None)
        self._next = number + 1
        if document is None or document.digest != digest:
            part.file.require_unchanged()
            raise DamagedFile(f"The stored tokens of {part.file.name} do not match its text.")
        return document


class _Chunk(NamedTuple):
    number: int  # of its text
    text: str


def _chunks(texts: list[str], tokenizer: Tokenizer) -> list[_Chunk]:
    return [
        _Chunk(number, chunk)
        for number, text in enumerate(texts)
        for chunk, _ in text_chunks(text, tokenizer)
    ]


def _encode(chunks: list[_Chunk], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for batch in batched([chunk.text for chunk in chunks], BATCH_CHUNKS, len):
        yield from (np.array(x.ids, np.uint32) for x in tokenizer.encode_batch(batch))


def retokenize(
    old_texts: list[str], old_counts: np.ndarray, texts: list[str], tokenizer: Tokenizer
) -> tuple[int, np.ndarray, np.ndarray]:
    """Tokenize `texts`, given the number of tokens in each of `old_texts`, which may start alike.

    Return how many of the old tokens stay, the ids that follow them, and each text's token count.
    Texts are tokenized in independent chunks, so a book whose end is cut keeps most of its tokens.
    """
    old, new = _chunks(old_texts, tokenizer), _chunks(texts, tokenizer)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
    counts = np.zeros(len(texts), np.int64)
    kept = 0
    if sum(len(x.text) for x in old[:shared]) > sum(len(x.text) for x in old[shared:]):
        kept = int(old_counts.sum()) - sum(map(len, _encode(old[shared:], tokenizer)))
        last = new[shared - 1].number
        counts[:last] = old_counts[:last]
        counts[last] = kept - counts.sum()
        new = new[shared:]
    ids = list(_encode(new, tokenizer))
    for chunk, chunk_ids in zip(new, ids, strict=True):
        counts[chunk.number] += len(chunk_ids)
    return kept, np.concatenate([np.empty(0, np.uint32), *ids]), counts
