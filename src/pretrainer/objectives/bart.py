"""BART: reconstruct a text from shuffled sentences with masked spans (Lewis et al., 2020)."""

from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import MaskingOptions
from pretrainer.objectives.common.sentence_pairs import SentenceObjective
from pretrainer.objectives.config import SmoothingOptions


class Denoising(MaskedLMObjective, SentenceObjective):
    class Options(MaskingOptions, SmoothingOptions):
        mask_rate: float = Field(default=0.3, gt=0, lt=1)
        """The fraction of tokens that is masked."""
        poisson_lambda: PositiveFloat | None = 3.0
        """The mean length of a span that one mask token replaces. With `null`, or with word, n-gram
        or span masking, tokens are masked as in `mlm`."""
        permute_sentences: bool = True
        """Whether to shuffle the sentences."""

        @property
        def infills(self) -> bool:
            return self.poisson_lambda is not None and self.unit == "token"

        @model_validator(mode="after")
        def _refuse_unused_keys(self) -> Self:
            default = MaskingOptions()
            shares = self.mask_share, self.random_share
            if self.infills and shares != (default.mask_share, default.random_share):
                raise ValueError(
                    "every span becomes a mask, so mask_share and random_share have no effect. "
                    "Remove them, or set poisson_lambda=null."
                )
            return self

    decoder = True
    family = "bart"

    def check_training_data(self, dataset: TokenizedDataset) -> None:
        """Accept documents of one sentence without a warning."""

    def _infill(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Replace each span by one mask token. An empty span inserts a mask token."""
        budget = max(1, round(self.options.mask_rate * len(tokens)))
        kept = len(tokens) - budget
        ends = np.cumsum(rng.poisson(self.options.poisson_lambda, len(tokens)))
        # Mask tokens must not be adjacent, and must fit in the example.
        ends = ends[ends < budget][: min(kept, self.room - kept - 1)]
        lengths = np.diff(concat_ids([0], ends, [budget]))
        lengths = rng.permutation(lengths)
        slots = np.sort(rng.choice(kept + 1, len(lengths), replace=False))
        removed = np.repeat(slots, lengths) + np.arange(budget)
        return np.insert(np.delete(tokens, removed), slots, self.tokenizer.special_ids["mask"])

    def _mask_tokens(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Mask as `mlm` does, and merge each run of mask tokens into one."""
        inputs = self.masker.mask(tokens, rng)["inputs"]
        masks = inputs == self.tokenizer.special_ids["mask"]
        return np.delete(inputs, np.flatnonzero(masks[1:] & masks[:-1]))

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        sentences = source[index]
        order = np.arange(len(sentences))
        if self.options.permute_sentences:
            order = rng.permutation(len(sentences))
        shuffled = concat_ids(*(sentences[number] for number in order))
        return self.source_to_target(self._add_noise(shuffled, rng), concat_ids(*sentences))

    def _add_noise(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (self._infill if self.options.infills else self._mask_tokens)(tokens, rng)

    def complete_pretokenized(self, example: Example, rng: np.random.Generator) -> Example:
        text = example["inputs"][
            len(self.special_template.before) : -len(self.special_template.after)
        ]
        if not len(text) or self.tokenizer.special_ids["mask"] in text:
            return example
        return {**example, "inputs": self.framed(self._add_noise(text, rng))}
