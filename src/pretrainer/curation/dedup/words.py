"""Normalizes text and splits it into hashed words, in any script.

A word is a run of letters and digits, a run of symbols, or one character of a script that is
written without spaces. Case, white space and a sentence's punctuation are ignored. Numbers,
operators and accents are not, since they are what tells tables, logs and programs apart.
"""

import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pretrainer.curation.dedup.hashing import hash_spans, mix

PIECE_LENGTH = 2**16  # characters; a longer text is never copied whole
MAX_WORD_LENGTH = 32  # a longer run, such as DNA or Base64, counts as several words

# The kinds of characters. Those from DIGIT upwards are parts of words.
_UNKNOWN, _SPACE, _PUNCTUATION, _SYMBOL, _DIGIT, _MARK, _LETTER, _UNSPACED = range(8)
# The first words of the Unicode names of letters that are written without spaces.
UNSPACED_SCRIPTS = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "BOPOMOFO", "YI "),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TAI ", "NEW TAI", "JAVANESE", "BALINESE"),
)
_SENTENCE_PUNCTUATION = ".,;:!?'\"¡¿،؛؟।་"
_LOOKALIKES = str.maketrans("‘’‚“”„«»「」『』。、…‐–—−", "'''" + '"' * 9 + ".,.----")

# Neither NFC nor a CRLF joins one of these characters to the one before it.
_SAFE_CUT = re.compile("[ -~а-я\u0621-\u064a\u0905-\u0939\u0e01-\u0e2e\u4e00-\u9fff\uac00-\ud7a3]")
# NFC takes quadratic time on a run of combining marks. No language has a run this long.
_ENDLESS_MARKS = re.compile(r"(?<![^\w\s])[^\w\s]{1000}")
_NOT_SPACE = re.compile(r"\S")

# Each character's kind and hash. They are filled in as characters are first seen.
_kinds = np.zeros(sys.maxunicode + 1, np.uint8)
_hashes = np.zeros(sys.maxunicode + 1, np.uint64)


def _normalize(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii() or unicodedata.is_normalized("NFC", text) or _ENDLESS_MARKS.search(text):
        return text
    return unicodedata.normalize("NFC", text)


def normalized_pieces(text: str) -> Iterator[str]:
    """Yield `text` in NFC, with LF line ends and no outer white space, in bounded pieces."""
    if len(text) <= PIECE_LENGTH // 4:  # NFC makes a text at most three times as long
        yield _normalize(text.strip())
        return
    first = _NOT_SPACE.search(text)
    start, end = first.start() if first else len(text), len(text)
    while end > start and text[end - 1].isspace():
        end -= 1
    while start < end:
        cut = _SAFE_CUT.search(text, start + PIECE_LENGTH - 100, end)
        stop = cut.start() if cut else end
        part = _normalize(text[start:stop])
        for offset in range(0, len(part), PIECE_LENGTH):
            yield part[offset : offset + PIECE_LENGTH]
        start = stop


def _fold(character: str) -> str:
    """Return the character that stands for all cases and widths of this one."""
    if unicodedata.decomposition(character).startswith(("<wide>", "<narrow>", "<small>")):
        character = unicodedata.normalize("NFKC", character)[0]
    return character.translate(_LOOKALIKES).casefold()[0]


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or category == "Cf":
        return _SPACE
    if category[0] == "L":
        is_unspaced = unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
        return _UNSPACED if is_unspaced else _LETTER
    if category[0] == "M":
        return _MARK
    if category[0] == "N" or character == "_":
        return _DIGIT
    return _PUNCTUATION if character in _SENTENCE_PUNCTUATION else _SYMBOL


def _look_up(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the kind and the hash of each code point. White space has the hash 0."""
    kinds = _kinds.take(codes)
    if kinds.min() == _UNKNOWN:
        new = np.unique(codes[kinds == _UNKNOWN])
        folded = [_fold(chr(code)) for code in new.tolist()]
        new_kinds = np.array([_kind(character) for character in folded])
        new_hashes = mix(np.array([ord(character) + 1 for character in folded], np.uint64))
        _hashes[new] = np.where(new_kinds == _SPACE, 0, new_hashes)
        _kinds[new] = new_kinds
        kinds = _kinds.take(codes)
    return kinds, _hashes.take(codes)


def _word_starts(kinds: np.ndarray) -> np.ndarray:
    """Return the positions at which words start. The first character must be a space."""
    # Letters, marks and digits continue each other. A mark also continues any other word.
    runs = np.minimum(kinds, _DIGIT) + (kinds == _UNSPACED)
    is_start = kinds == _UNSPACED
    is_start[1:] |= (runs[1:] != runs[:-1]) & ((kinds[1:] != _MARK) | (kinds[:-1] == _SPACE))
    is_start &= kinds != _SPACE
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(kinds))
    too_long = np.flatnonzero(lengths > MAX_WORD_LENGTH)
    if not len(too_long):
        return starts
    for start, length in zip(starts[too_long].tolist(), lengths[too_long].tolist(), strict=True):
        is_start[start : start + length : MAX_WORD_LENGTH] = True
    return np.flatnonzero(is_start & (kinds != _SPACE))


class Words(NamedTuple):
    """The words of several texts, one text after the other."""

    hashes: np.ndarray
    is_lettered: np.ndarray  # whether a word starts with a letter
    bounds: np.ndarray  # text `i` has the words from `bounds[i]` to `bounds[i + 1]`


def split_words(texts: Sequence[str]) -> Words:
    """Return the words of `texts`, which together have at most `hashing.MAX_LENGTH` characters."""
    joined = f" {' '.join(texts)} ".encode("utf-32-le", "surrogatepass")
    kinds, hashes = _look_up(np.frombuffer(joined, "<u4").astype(np.intp))

    # Up to two marks beside a word are ignored. Others may be the content, as in Morse code.
    marks = np.flatnonzero(kinds == _PUNCTUATION)
    is_ignored = np.zeros(len(marks), bool)
    for step in (-1, 1):
        neighbours = marks + step
        neighbours[kinds[neighbours] == _PUNCTUATION] += step
        is_ignored |= kinds[neighbours] >= _DIGIT
    ignored = marks[is_ignored]
    kinds[marks] = _SYMBOL
    kinds[ignored] = _SPACE
    hashes[ignored] = 0

    starts = _word_starts(kinds)
    stops = np.append(starts, len(kinds))[1:]
    offsets = np.cumsum([0, *(len(text) + 1 for text in texts)])
    return Words(
        hash_spans(hashes, starts, stops),
        kinds.take(starts) >= _LETTER,
        starts.searchsorted(offsets),
    )
