"""Reduces texts to their letters and digits, and finds where each word starts.

Case, accents, width, white space and all punctuation are dropped, so a copy that was formatted
differently has the same letters. Deduplication keeps more, since symbols tell programs apart. In a
script without spaces, each character counts as a word.

Stored classifiers depend on these rules.
"""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pretrainer.curation.dedup.hashing import MAX_LENGTH, hash_spans
from pretrainer.curation.dedup.words import UNSPACED_SCRIPTS
from pretrainer.data.io.limits import batched

MAX_EXPANSION = 3  # letters for one character, as in the ligature "ffi" or a Korean syllable
MAX_CHARS = MAX_LENGTH // MAX_EXPANSION  # in one call of `split_letters`, with one for each text
PIECE_CHARS = 20_000

# A letter is a code point, with its kind in the bits above.
SPACED, DIGIT, IDEOGRAPH, UNSPACED = range(4)
_KIND_SHIFT = 24
_IGNORED, _SEPARATOR = 0, 1

# The letters of each character, and their number. They are filled in as characters are first seen.
_letters = np.zeros((MAX_EXPANSION, sys.maxunicode + 1), np.uint32)
_counts = np.zeros(sys.maxunicode + 1, np.uint8)


def _letter(character: str) -> int:
    name = unicodedata.name(character, "")
    if not unicodedata.category(character).startswith(("L", "M", "N")):
        return _SEPARATOR
    if character.isdecimal():
        kind = DIGIT
    elif name.startswith(("CJK", "HIRAGANA", "KATAKANA")):
        kind = IDEOGRAPH
    else:
        kind = UNSPACED if name.startswith(UNSPACED_SCRIPTS) else SPACED
    return ord(character) | kind << _KIND_SHIFT


def _fold(character: str) -> list[int]:
    if unicodedata.category(character) == "Cf" and character != "\u200b":  # as a soft hyphen is
        return [_IGNORED]
    if _letter(character) == _SEPARATOR:
        return [_SEPARATOR]
    plain = unicodedata.normalize("NFKD", character).casefold()
    return [_letter(x) for x in plain if not unicodedata.combining(x)][:MAX_EXPANSION] or [_IGNORED]


class Letters(NamedTuple):
    """The letters of several texts, one text after the other."""

    values: np.ndarray
    word_starts: np.ndarray  # word `i` has the letters from `word_starts[i]` to the next start
    bounds: np.ndarray  # text `i` has the words from `bounds[i]` to `bounds[i + 1]`
    origins: np.ndarray  # the position of each word in the texts, joined by single spaces

    @property
    def kinds(self) -> np.ndarray:
        """The kind of each letter."""
        return self.values >> _KIND_SHIFT

    @property
    def text_of_word(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def hash_spans(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return hash_spans(self.values, starts, stops)

    def words(self, text: int) -> list[tuple[str, int]]:
        """Return each word of one text, with the kind of its first letter."""
        starts = self.word_starts[self.bounds[text] : self.bounds[text + 1] + 1]
        values = self.values[starts[0] : starts[-1]]
        letters = (values & (2**_KIND_SHIFT - 1)).astype("<u4").tobytes().decode("utf-32-le")
        edges = (starts - starts[0]).tolist()
        kinds = (values[edges[:-1]] >> _KIND_SHIFT).tolist()
        return [(letters[a:b], kind) for a, b, kind in zip(edges, edges[1:], kinds, strict=False)]


class Piece(NamedTuple):
    """A part of a text, short enough for `split_letters`."""

    text: str
    owner: int  # the number of the whole text
    start: int


def batches_of_pieces(texts: Iterable[str], overlap: int) -> Iterator[list[Piece]]:
    """Cut each text into pieces, and yield as many at a time as `split_letters` takes."""
    pieces = (
        Piece(text[start : start + PIECE_CHARS], owner, start)
        for owner, text in enumerate(texts)
        for start in range(0, max(1, len(text) - overlap), PIECE_CHARS - overlap)
    )
    return batched(pieces, MAX_CHARS, lambda x: len(x.text) + 1, MAX_CHARS - PIECE_CHARS - 1)


def split_letters(texts: Sequence[str]) -> Letters:
    """Return the letters of `texts`, which together have at most `MAX_CHARS` characters."""
    joined = f"{' '.join(texts)} ".encode("utf-32-le", "surrogatepass")
    codes = np.frombuffer(joined, "<u4").astype(np.intp)
    counts = _counts.take(codes)
    if not counts.all():
        for code in np.unique(codes[counts == 0]).tolist():
            folded = _fold(chr(code))
            _letters[: len(folded), code] = folded
            _counts[code] = len(folded)
        counts = _counts.take(codes)
    if counts.max() == 1:
        origins, values = np.arange(len(codes)), _letters[0].take(codes)
    else:
        origins = np.repeat(np.arange(len(codes)), counts)
        firsts = np.cumsum(counts, dtype=np.intp) - counts
        values = _letters[np.arange(len(origins)) - firsts.take(origins), codes.take(origins)]
    if not values.all():
        origins, values = origins[values != _IGNORED], values[values != _IGNORED]

    is_letter = values != _SEPARATOR
    is_start = values >= IDEOGRAPH << _KIND_SHIFT
    is_start[1:] |= is_start[:-1] | ~is_letter[:-1]
    is_start[0] = True
    kept = np.flatnonzero(is_letter)
    starts = np.flatnonzero(is_start.take(kept))
    origins = origins.take(kept.take(starts))
    offsets = np.cumsum([0, *(len(text) + 1 for text in texts)])
    return Letters(
        values.take(kept), np.append(starts, len(kept)), origins.searchsorted(offsets), origins
    )
