"""Denoising: restore text whose sentences are shuffled and spans masked (Lewis et al., 2020)."""

from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Smoothing, Source, concat_ids
from pretrainer.objectives.common.masked_lm import Masked
from pretrainer.objectives.common.masking import Masking
from pretrainer.objectives.common.sentence_pairs import OnSentences


class Denoising(Masked, OnSentences):
    class Options(Masking, Smoothing):
        mask_rate: float = Field(default=0.3, gt=0, lt=1)
        """The share of the tokens that is masked."""
        poisson_lambda: PositiveFloat | None = 3.0
        """The mean length of the spans that one mask replaces. With `null`, or a unit of masking,
        it masks as `mlm` does."""
        permute_sentences: bool = True
        """Shuffle the sentences."""

        @property
        def infills(self) -> bool:
            return self.poisson_lambda is not None and self.unit == "token"

        @model_validator(mode="after")
        def _nothing_ignored(self) -> Self:
            usual = Masking()
            shares = self.mask_share, self.random_share
            if self.infills and shares != (usual.mask_share, usual.random_share):
                raise ValueError(
                    "every span becomes a mask, so mask_share and random_share have no effect. "
                    "Remove them, or set poisson_lambda=null."
                )
            return self

    decoder = True
    family = "bart"

    def check(self, records: TokenizedDataset) -> None:
        """Documents of one sentence serve too."""

    def _infilled(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Put one mask in place of each span. A span of no tokens adds a mask."""
        budget = max(1, round(self.options.mask_rate * len(tokens)))
        kept = len(tokens) - budget
        ends = np.cumsum(rng.poisson(self.options.poisson_lambda, len(tokens)))
        # Masks may not touch, and must fit in the example.
        ends = ends[ends < budget][: min(kept, self.room - kept - 1)]
        lengths = np.diff(concat_ids([0], ends, [budget]))
        lengths, slots = (
            rng.permutation(lengths),
            np.sort(rng.choice(kept + 1, len(lengths), False)),
        )
        removed = np.repeat(slots, lengths) + np.arange(budget)
        return np.insert(np.delete(tokens, removed), slots, self.tokenizer.special["mask"])

    def _masked(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        inputs = self.masker.mask(tokens, rng)["inputs"]
        masks = inputs == self.tokenizer.special["mask"]
        return np.delete(inputs, np.flatnonzero(masks[1:] & masks[:-1]))

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        sentences, options = source[index], self.options
        order = (
            rng.permutation(len(sentences)) if options.permute_sentences else range(len(sentences))
        )
        shuffled = concat_ids(*(sentences[number] for number in order))
        return self.source_to_target(self._noised(shuffled, rng), concat_ids(*sentences))

    def _noised(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (self._infilled if self.options.infills else self._masked)(tokens, rng)

    def completed(self, ready: Example, rng: np.random.Generator) -> Example:
        text = ready["inputs"][len(self.frame.before) : -len(self.frame.after)]
        if not len(text) or self.tokenizer.special["mask"] in text:
            return ready
        return {**ready, "inputs": self.framed(self._noised(text, rng))}
