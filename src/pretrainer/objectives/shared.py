"""What several objectives have in common: masking, packing, sentences and rows of tables."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from pretrainer.core.config import Section
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.pieces import Chunks
from pretrainer.data.stored import Records
from pretrainer.data.windows import PackedWindows
from pretrainer.objectives.base import LONGEST_AUTO, Objective, Source
from pretrainer.objectives.collate import Example
from pretrainer.objectives.masking import Masker
from pretrainer.tokenization.words import chinese_words


class Masked(Objective):
    """Its options must be a Selection."""

    special_tokens: ClassVar[tuple[str, ...]] = ("eos", "mask")
    mask = "fully_visible"
    epochs = 20  # new noise makes old text new

    @cached_property
    def masker(self) -> Masker:
        options = self.options
        if options.whole_word_masking and options.span_masking:
            notice("Warning: objective.span_masking is unused, since whole_word_masking wins.")
        return Masker(self.tokenizer, options)

    def completed(self, ready: Example, rng: np.random.Generator) -> Example:
        return ready if "labels" in ready else {**ready, **self.masker.mask(ready["inputs"], rng)}

    def review(self, records: Records) -> list[str]:
        if records.chinese and self.options.unit in ("word", "ngram"):
            chinese_words()  # so that a missing extra does not stop the run half-way
        return super().review(records)


class Packing(Section):
    full_sentences: bool = False
    """Pack documents, with the closing token between them, so that every example is full."""


class _Packed:
    """Documents end to end, with the closing token between them."""

    def __init__(self, records: Records, length: int, separator: int) -> None:
        self._windows = PackedWindows(records.texts, length, separator, separator)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._windows[index].tokens[1:]


class Packable(Objective):
    """Reads documents in pieces, which may cross documents if the options, a Packing, say so."""

    def source(self, records: Records) -> Source:
        if not self.options.full_sentences:
            return self.held_out_source(records)
        return _Packed(records, self.room, self.frame.after[-1])

    def held_out_source(self, records: Records) -> Source:
        return self.pieces(records, self.room)

    def check(self, records: Records) -> None:
        if self.options.full_sentences and self.data.isolate_documents:
            raise UserError(
                "data.isolate_documents: objective.full_sentences joins documents. Remove both; "
                "each example then lies in one document, and its padding is not computed."
            )
        if self.options.full_sentences:
            require_one_window(records, self.room)


def require_one_window(records: Records, length: int) -> None:
    if records.tokens <= length:
        raise UserError(
            f"{records.name} is too small: it has {records.tokens:,} tokens to train on, and one "
            f"example needs {length + 1:,}. Add text, or lower data.seq_len."
        )


class OnSentences(Objective):
    layout = "sentences"

    def source(self, records: Records) -> Source:
        return Chunks(records, self.room)

    def check(self, records: Records) -> None:
        if problem := lone_sentences(records):
            notice(f"Warning: {problem}")


def lone_sentences(records: Records) -> str | None:
    alone = int((records.marks == 1).sum())
    if alone <= 0.8 * len(records.marks):
        return None
    return (
        f"{records.name}: {alone:,} of its {len(records.marks):,} documents have one sentence. "
        "If each line is a sentence, put a blank line between documents."
    )


def parted(sentences: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Cut a lone sentence in two, if it has two tokens."""
    if len(sentences) > 1 or len(sentences[0]) < 2:
        return sentences
    return np.split(sentences[0], [rng.integers(1, len(sentences[0]))])


def fitted(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths left when the longer text, or on a tie the second, loses tokens."""
    first = min(first, max(room - second, (room + 1) // 2))
    return first, min(second, room - first)


class TableRows:
    """Some rows of a table, each as (text, second text, mark)."""

    def __init__(
        self, records: Records, kept: np.ndarray | None = None, classes: Sequence[int] = ()
    ) -> None:
        self.records, self.kept, self.classes = records, kept, classes

    def __len__(self) -> int:
        return len(self.records.texts if self.kept is None else self.kept)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, int | None]:
        records, row = self.records, index if self.kept is None else int(self.kept[index])
        label = self.classes[records.marks[row]] if self.classes else None
        return records.texts[row], records.pairs[row], label


def row_lengths(records: Records) -> tuple[np.ndarray, np.ndarray]:
    return np.diff(records.texts.offsets), np.diff(records.pairs.offsets)


class OnRows(Objective):
    epochs = 10
    dropout = 0.1

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[Records]) -> int:
        """Fit the longest row if that is reasonable; padding is not computed."""
        combine = np.maximum if cls.decoder else np.add
        longest = 4 + max((int(combine(*row_lengths(x)).max()) for x in records), default=0)
        fitting = min(1 << (longest - 1).bit_length(), LONGEST_AUTO)
        return max(fitting, super().auto_seq_len(usual, records))

    def source(self, records: Records) -> Source:
        return TableRows(records)
