"""Which tokens a word, or an answer, has become."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from pretrainer.tokenization.tokenizer import Tokenizer

Offsets = Sequence[tuple[int, int]]  # each token's characters


def by_word(tokenizer: Tokenizer, words: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the tokens of the words as running text, and where each word's begin.

    A word that the tokenizer drops, such as a lone control character, still gets a token.
    """
    sentence, ends = " ".join(words), list(accumulate(len(word) + 1 for word in words))
    own: list[list[int]] = [[] for _ in words]
    for token, (start, stop) in zip(*tokenizer.encode_with_offsets(sentence), strict=True):
        gap = sentence[start:stop] == " "  # it belongs to the word after it
        if not (gap and token == tokenizer.unknown_id):
            own[min(bisect_right(ends, max(start, stop - 1) + gap), len(words) - 1)].append(token)
    spare = tokenizer.end_id if tokenizer.unknown_id is None else tokenizer.unknown_id
    own = [tokens or [spare or 0] for tokens in own]
    return [x for tokens in own for x in tokens], [0, *accumulate(map(len, own))][:-1]


def covering(offsets: Offsets, start: int, stop: int) -> tuple[int, int] | None:
    """Return the first and the last token that hold any of these characters."""
    first = bisect_right(offsets, start, key=lambda span: span[1])
    last = bisect_left(offsets, stop, key=lambda span: span[0]) - 1
    return (first, last) if first <= last else None
