"""Chooses the n-grams of an evaluation file that documents are searched for.

An n-gram is a run of letters from the start of a word. It covers 12 words, or 20 Chinese
characters, or the whole of a shorter item. Its first few letters are its anchor.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.curation.filters.decontamination.passages import Passage
from pretrainer.curation.filters.decontamination.short_items import WORD_WEIGHTS, is_distinctive
from pretrainer.curation.filters.letters import (
    DIGIT,
    IDEOGRAPH,
    PIECE_CHARS,
    SPACED,
    Letters,
    batches_of_pieces,
    split_letters,
)

NGRAM_WORDS = 12
MIN_NEW_WORDS = 6  # in an n-gram: those that are no repeats, numbers or single letters
MAX_NGRAMS = 2**25
# An n-gram's number of letters is rounded down to one of these, so that a set of them fits 32 bits.
LENGTHS = np.array([*range(8, 32, 2), *range(32, 80, 4), *range(80, 144, 8)])
ANCHOR_LETTERS, UNSPACED_ANCHOR_LETTERS = 20, 8
# Text that recurs in this many items is a template or a stock phrase, and identifies none of them.
MAX_SHORT_REPEATS = 10
MAX_NGRAM_REPEATS, MAX_NGRAM_SHARE = 20, 0.1
MAX_ANSWER_CHARS = 60
PIECE_OVERLAP = 1024  # in characters, and more than an n-gram has

NGRAM = np.dtype([("hash", "u8"), ("anchor", "u4"), ("place", "u4"), ("length", "u1")])
_ANSWER_MARKS = (" ", " A ", " Answer ", "答", "答案")
_WEIGHTS = np.array([WORD_WEIGHTS[kind] for kind in sorted(WORD_WEIGHTS)])


def find_anchors(letters: Letters) -> tuple[np.ndarray, np.ndarray]:
    """Return the 32-bit hash and the length of the anchor at each word."""
    starts, total = letters.word_starts[:-1], len(letters.values)
    lengths = np.full(len(starts), ANCHOR_LETTERS)
    if (is_unspaced := letters.kinds >= IDEOGRAPH).any():
        counts = np.append(0, np.cumsum(is_unspaced))
        ahead = np.minimum(starts + UNSPACED_ANCHOR_LETTERS, total)
        lengths[counts.take(ahead) > counts.take(starts)] = UNSPACED_ANCHOR_LETTERS
    return letters.hash_spans(starts, np.minimum(starts + lengths, total)) >> 32, lengths


def _full_windows(letters: Letters) -> tuple[np.ndarray, np.ndarray]:
    """Return the first word of each full-length n-gram, and the word after its last."""
    starts, stops = letters.word_starts[:-1], letters.word_starts[1:]
    kinds, texts = letters.kinds.take(starts), letters.text_of_word
    weights = _WEIGHTS.take(kinds)
    is_new = (kinds != DIGIT) & ((kinds != SPACED) | (stops - starts > 1))
    words = letters.hash_spans(starts, stops)
    for distance in range(1, NGRAM_WORDS):
        is_repeat = words[distance:] == words[:-distance]
        is_new[distance:] &= ~is_repeat | (texts[distance:] != texts[:-distance])
    totals = np.append(0, np.cumsum(weights))
    new_totals = np.append(0, np.cumsum(weights * is_new))
    ends = totals.searchsorted(totals[:-1] + NGRAM_WORDS * WORD_WEIGHTS[SPACED])
    firsts = np.flatnonzero(ends <= letters.bounds.take(texts + 1))
    ends = ends.take(firsts)
    is_varied = new_totals[ends] - new_totals[firsts] >= MIN_NEW_WORDS * WORD_WEIGHTS[SPACED]
    return firsts[is_varied], ends[is_varied]


def _ngrams(
    letters: Letters, firsts: np.ndarray, ends: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """Return the n-grams that cover the words from each of `firsts` to each of `ends`."""
    anchors, anchor_lengths = find_anchors(letters)
    starts = letters.word_starts[firsts]
    sizes = letters.word_starts[ends] - starts
    fits = sizes >= anchor_lengths[firsts]
    starts, lengths = starts[fits], LENGTHS.searchsorted(sizes[fits], "right") - 1
    ngrams = np.empty(len(starts), NGRAM)
    ngrams["hash"] = letters.hash_spans(starts, starts + LENGTHS[lengths])
    ngrams["anchor"], ngrams["length"] = anchors[firsts[fits]], lengths
    ngrams["place"] = places[fits]
    return ngrams


def require_few_enough(count: int) -> None:
    if count > MAX_NGRAMS:
        raise UserError(
            f"curate.decontaminate: the files have over {MAX_NGRAMS:,} words. Name only the "
            "evaluation sets, without their training splits."
        )


class NgramCollector:
    """Collects the n-grams of one file. An n-gram's `place` is a position in `places`."""

    def __init__(self, places: list[str]) -> None:
        self._places = places
        self._passages: list[Passage] = []
        self._first_places: list[int] = []

    def collect(self, passages: Iterable[Passage]) -> np.ndarray:
        repeats: dict[str, int] = {}
        words = 0
        for passage in passages:
            repeats[passage.text] = repeats.get(passage.text, 0) + 1
            if repeats[passage.text] == 1:
                words += len(passage.text) // 16  # too low an estimate, but it stops a huge file
                require_few_enough(words)
                self._passages.append(passage)
                self._first_places.append(len(self._places))
                self._places += passage.places
        long, short = self._long_ngrams()
        short = [
            i
            for i in short
            if self._passages[i].is_question or repeats[self._passages[i].text] <= MAX_SHORT_REPEATS
        ]
        return np.concatenate([self._without_templates(long), *self._short_ngrams(short)])

    def _long_ngrams(self) -> tuple[np.ndarray, list[int]]:
        """Return the full-length n-grams, and the numbers of the passages that have none."""
        parts = [np.empty(0, NGRAM)]
        is_short = np.ones(len(self._passages), bool)
        count = line = 0
        for pieces in batches_of_pieces((x.text for x in self._passages), PIECE_OVERLAP):
            letters = split_letters([piece.text for piece in pieces])
            firsts, ends = _full_windows(letters)
            places = np.empty(len(letters.origins), np.int64)
            offset = 0
            for index, (text, owner, start) in enumerate(pieces):
                words = slice(letters.bounds[index], letters.bounds[index + 1])
                places[words] = self._first_places[owner]
                if len(self._passages[owner].places) > 1:
                    line = line if start else 0
                    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
                    line_ends = np.flatnonzero(codes == ord("\n"))
                    places[words] += line + line_ends.searchsorted(letters.origins[words] - offset)
                    line += text.count("\n", 0, PIECE_CHARS - PIECE_OVERLAP)
                offset += len(text) + 1
            owners = np.array([piece.owner for piece in pieces])
            is_short[owners[letters.text_of_word[firsts]]] = False
            # The line of its middle word holds most of an n-gram.
            parts.append(_ngrams(letters, firsts, ends, places[(firsts + ends) // 2]))
            count += len(parts[-1])
            require_few_enough(count // 2)  # a line and its paragraph give the same n-grams
        return np.concatenate(parts), np.flatnonzero(is_short).tolist()

    def _without_templates(self, ngrams: np.ndarray) -> np.ndarray:
        _, firsts, counts = np.unique(ngrams["hash"], return_index=True, return_counts=True)
        limit = max(MAX_NGRAM_REPEATS, MAX_NGRAM_SHARE * len(self._passages))
        return ngrams[firsts[counts <= limit]]

    def _short_ngrams(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield each distinctive passage as one n-gram, and join other questions with answers."""
        whole = [(i, self._passages[i].text) for i in numbers if self._passages[i].may_match_whole]
        matched: set[int] = set()
        yield from self._whole_texts(whole, matched)
        joined = [
            (i, self._passages[i].text + mark + answer[:MAX_ANSWER_CHARS])
            for i in numbers
            if i not in matched
            for answer in self._passages[i].answers
            for mark in _ANSWER_MARKS
        ]
        yield from self._whole_texts(joined, matched)

    def _whole_texts(
        self, texts: Sequence[tuple[int, str]], matched: set[int]
    ) -> Iterator[np.ndarray]:
        """Yield the n-grams of the distinctive (passage number, text) pairs, and note them."""
        for pieces in batches_of_pieces((text[: LENGTHS[-1]] for _, text in texts), overlap=0):
            letters = split_letters([piece.text for piece in pieces])
            chosen = np.flatnonzero([is_distinctive(letters.words(i)) for i in range(len(pieces))])
            numbers = [texts[pieces[i].owner][0] for i in chosen]
            matched.update(numbers)
            places = np.array([self._first_places[number] for number in numbers], np.int64)
            yield _ngrams(letters, letters.bounds[chosen], letters.bounds[chosen + 1], places)
