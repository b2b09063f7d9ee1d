"""Masked tokens, and whether a second text follows the first (Devlin et al., 2019)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.chunks import SentenceChunks
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.masked_lm import Masked
from pretrainer.objectives.common.masking import Masking
from pretrainer.objectives.common.sentence_pairs import OnSentences, lone_sentences
from pretrainer.objectives.common.tabular import fitted

MAX_DRAWS = 16


class SentencePairs(Masked, OnSentences):
    """Examples of two texts. Class 0 means that they stand as they did in their document."""

    class Options(Masking):
        short_seq_prob: float = Field(default=0.1, ge=0, le=1)
        """The share of the examples that is shortened at random."""

    heads = ("mlm", "sp")

    def source(self, records: TokenizedDataset) -> Source:
        return SentenceChunks(records, self.room - len(self.frame.between))

    def shortened(
        self, sentences: list[np.ndarray], room: int, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], int]:
        """Now and then, keep only the sentences that reach a random length; at least two."""
        if len(sentences) < 3 or rng.random() >= self.options.short_seq_prob:
            return sentences, room
        sentences, wanted = sentences[rng.integers(len(sentences) - 1) :], rng.integers(2, room + 1)
        count = 1 + sum(total < wanted for total in accumulate(map(len, sentences)))
        kept = sentences[: max(2, count)]
        return kept, sum(map(len, kept))

    def masked_pair(
        self, first: np.ndarray, second: np.ndarray, changed: bool, rng: np.random.Generator
    ) -> Example:
        pair = self.framed_pair(first, second)
        return pair | self.masker.mask(pair["inputs"], rng) | {"class": int(changed)}


class NextSentence(SentencePairs):
    family = "bert"

    @classmethod
    def resolve(
        cls, options: Any, records: Sequence[TokenizedDataset], known: Sequence[str]
    ) -> Any:
        for part in records:
            if len(part.marks) < 2:
                raise UserError(
                    f"{part.name} has one document to train on, and bert takes half of its second "
                    "texts from another. Put a blank line between documents, set "
                    "data.documents=line if each line is one, or use the objective albert or mlm."
                )
            if problem := lone_sentences(part):
                raise UserError(f"{problem} Or use the objective mlm, which needs no next one.")
        return options

    def review(self, records: TokenizedDataset) -> list[str]:
        alone = f"{records.name} has one document held out, so acc_sp there is not comparable."
        return super().review(records) + [alone] * (len(records.marks) < 2)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        sentences, room = self.shortened(source[index], source.length, rng)
        if len(sentences) == 1:
            sentences = [*sentences, source.sequel(index)]
        cut = int(rng.integers(1, len(sentences)))
        texts = [concat_ids(*sentences[:cut]), concat_ids(*sentences[cut:])]
        if changed := not len(texts[1]) or rng.random() < 0.5:
            # It is to fit just if the true one does, or a cut would give the class away.
            left = room - len(texts[0])
            fits = len(texts[1]) <= left
            for _ in range(MAX_DRAWS):
                texts[1] = source.elsewhere(index, left * fits, rng)
                if (len(texts[1]) <= left) == fits:
                    break
        for side, length in enumerate(fitted(len(texts[0]), len(texts[1]), source.length)):
            front = rng.integers(len(texts[side]) - length + 1)
            texts[side] = texts[side][front : front + length]
        return self.masked_pair(texts[0], texts[1], changed, rng)
