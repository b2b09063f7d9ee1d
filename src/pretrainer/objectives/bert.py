"""BERT: masked language modelling and next sentence prediction (Devlin et al., 2019)."""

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
from pretrainer.objectives.common.lengths import truncated_pair_lengths
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import MaskingOptions
from pretrainer.objectives.common.sentence_pairs import SentenceObjective, single_sentence_warning

MAX_DRAWS = 16


class SentencePairs(MaskedLMObjective, SentenceObjective):
    """Masked examples of two texts. Class 0 means that the second follows the first."""

    class Options(MaskingOptions):
        short_seq_prob: float = Field(default=0.1, ge=0, le=1)
        """The fraction of examples that is shortened to a random length."""

    heads = ("mlm", "sp")

    def source(self, records: TokenizedDataset) -> Source:
        return SentenceChunks(records, self.room - len(self.special_template.between))

    def maybe_shorten(
        self, sentences: list[np.ndarray], room: int, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], int]:
        """With probability `short_seq_prob`, keep a random run of at least two sentences.

        Return the sentences and the number of tokens that the example may use.
        """
        if len(sentences) < 3 or rng.random() >= self.options.short_seq_prob:
            return sentences, room
        sentences = sentences[rng.integers(len(sentences) - 1) :]
        target_length = rng.integers(2, room + 1)
        count = 1 + sum(total < target_length for total in accumulate(map(len, sentences)))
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
    def resolve_options(
        cls, options: Any, datasets: Sequence[TokenizedDataset], model_labels: Sequence[str]
    ) -> Any:
        for dataset in datasets:
            if len(dataset.marks) < 2:
                raise UserError(
                    f"{dataset.name} has one document to train on, and bert takes half of its "
                    "second texts from another. Put a blank line between documents, set "
                    "data.documents=line if each line is one, or use the objective albert or mlm."
                )
            if problem := single_sentence_warning(dataset):
                raise UserError(f"{problem} Or use the objective mlm, which needs no next one.")
        return options

    def data_warnings(self, dataset: TokenizedDataset) -> list[str]:
        warnings = super().data_warnings(dataset)
        if len(dataset.marks) < 2:
            warnings.append(
                f"{dataset.name} has one validation document, so acc_sp there is not comparable."
            )
        return warnings

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        sentences, room = self.maybe_shorten(source[index], source.length, rng)
        if len(sentences) == 1:
            sentences = [*sentences, source.next_sentence(index)]
        cut = int(rng.integers(1, len(sentences)))
        texts = [concat_ids(*sentences[:cut]), concat_ids(*sentences[cut:])]
        changed = not len(texts[1]) or rng.random() < 0.5
        if changed:
            # The random text must fit exactly when the true one does. Otherwise truncation would
            # reveal the class.
            room_left = room - len(texts[0])
            fits = len(texts[1]) <= room_left
            for _ in range(MAX_DRAWS):
                texts[1] = source.sample_other_document(index, room_left if fits else 0, rng)
                if (len(texts[1]) <= room_left) == fits:
                    break
        for side, length in enumerate(
            truncated_pair_lengths(len(texts[0]), len(texts[1]), source.length)
        ):
            start = rng.integers(len(texts[side]) - length + 1)
            texts[side] = texts[side][start : start + length]
        return self.masked_pair(texts[0], texts[1], changed, rng)
