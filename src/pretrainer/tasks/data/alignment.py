"""Aligns words and answer spans with tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from pretrainer.tokenization.tokenizer import Tokenizer

Offsets = Sequence[tuple[int, int]]  # the (start, stop) character offsets of each token


def tokenize_words(tokenizer: Tokenizer, words: Sequence[str]) -> tuple[list[int], list[int]]:
    """Tokenize words as one sentence. Return the token ids, and each word's first token index.

    A word that the tokenizer drops, such as a lone control character, gets the unknown token.
    """
    sentence = " ".join(words)
    ends = list(accumulate(len(word) + 1 for word in words))
    word_tokens: list[list[int]] = [[] for _ in words]
    for token, (start, stop) in zip(*tokenizer.encode_with_offsets(sentence), strict=True):
        is_space = sentence[start:stop] == " "  # a space token belongs to the next word
        if not (is_space and token == tokenizer.unknown_id):
            last_char = max(start, stop - 1) + (1 if is_space else 0)
            word_tokens[min(bisect_right(ends, last_char), len(words) - 1)].append(token)
    fallback = tokenizer.end_id if tokenizer.unknown_id is None else tokenizer.unknown_id
    word_tokens = [tokens or [fallback or 0] for tokens in word_tokens]
    starts = [0, *accumulate(map(len, word_tokens))][:-1]
    return [token for tokens in word_tokens for token in tokens], starts


def token_span(offsets: Offsets, start: int, stop: int) -> tuple[int, int] | None:
    """Return the first and last token that overlap a range of characters, or None if none does."""
    first = bisect_right(offsets, start, key=lambda span: span[1])
    last = bisect_left(offsets, stop, key=lambda span: span[0]) - 1
    return (first, last) if first <= last else None
