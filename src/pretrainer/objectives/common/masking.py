"""Selecting tokens to mask: singly, by whole words, by n-grams of words or by spans."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from pretrainer.core.config import Count, Section
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.word_boundaries import WordFinder


class SelectionOptions(Section):
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    """The fraction of tokens that is [selected for masking](objectives.md#masking)."""
    whole_word_masking: bool = False
    """Whether to mask whole words, which are found from the tokens. Chinese needs the `chinese`
    extra. It overrides `span_masking`."""
    ngram_masking: bool = False
    """Whether to mask n-grams of *k* words, with probability proportional to 1 / *k*, as in
    ALBERT."""
    ngram_max_length: Count = 3
    """The maximum number of words in a masked n-gram."""
    span_masking: bool = False
    """Whether to mask token spans of geometric length, each replaced as a unit, as in SpanBERT."""
    span_geo_prob: float = Field(default=0.2, gt=0, lt=1)
    """The probability that a masked span ends at each token."""
    span_max_length: Count = 10
    """The maximum number of tokens in a masked span."""

    @property
    def unit(self) -> str:
        if self.ngram_masking:
            return "ngram"
        if self.whole_word_masking:
            return "word"
        return "span" if self.span_masking else "token"

    @model_validator(mode="after")
    def _one_length_rule(self) -> Self:
        if self.ngram_masking and self.span_masking:
            raise ValueError("ngram_masking and span_masking each draw lengths. Keep one.")
        for key in ("ngram_max_length", "span_geo_prob", "span_max_length"):
            mode = f"{key.partition('_')[0]}_masking"
            default = type(self).model_fields[key].default
            if getattr(self, key) != default and not getattr(self, mode):
                raise ValueError(
                    f"{key} has no effect without {mode}=true. Add that, or remove it."
                )
        return self


class MaskingOptions(SelectionOptions):
    mask_share: float = Field(default=0.8, ge=0, le=1)
    """The fraction of the selected tokens that is replaced by the mask token."""
    random_share: float = Field(default=0.1, ge=0, le=1)
    """The fraction of the selected tokens that is replaced by a random token."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ValueError("mask_share and random_share add up to more than 1. Lower one.")
        return self


def _random_run_starts(count: int, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Split range(count) into random runs, and return their starts.

    A run has length k with probability proportional to weights[k - 1].
    """
    ends = np.cumsum(rng.choice(len(weights), count, p=weights / weights.sum()) + 1)
    return np.concatenate([[0], ends[ends < count]])


class Masker:
    """Selects and masks tokens. Special tokens are never selected or used as random tokens."""

    def __init__(self, tokenizer: Tokenizer, options: SelectionOptions) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.special = np.zeros(tokenizer.size, bool)
        self.special[list(tokenizer.all_special_ids)] = True
        self._ordinary = np.flatnonzero(~self.special[1:]) + 1
        if tokenizer.unknown_id is not None:
            self.special[tokenizer.unknown_id] = False  # the unknown token stands for real text

    @cached_property
    def _word_starts(self) -> WordFinder:
        return WordFinder(self.tokenizer)

    def _unit_starts(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        options = self.options
        if options.unit == "token":
            return np.arange(len(tokens))
        if options.unit == "span":
            lengths = np.arange(min(options.span_max_length, len(tokens)))
            return _random_run_starts(len(tokens), (1 - options.span_geo_prob) ** lengths, rng)
        words = np.flatnonzero(self._word_starts(tokens))
        if options.unit == "word":
            return words
        lengths = np.arange(min(options.ngram_max_length, len(words))) + 1
        return words[_random_run_starts(len(words), 1 / lengths, rng)]

    def select(self, tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a boolean mask of the selected tokens, and the index of each token's unit.

        A unit is a token, word, n-gram or span, and is selected as a whole.
        """
        special = self.special[tokens]
        is_start = special | np.roll(special, 1)
        is_start[self._unit_starts(tokens, rng)] = True
        units = np.cumsum(is_start) - 1
        sizes = np.bincount(units, ~special).astype(np.int64)
        order = rng.permutation(np.flatnonzero(sizes))
        budget = max(1, round(self.options.mask_rate * len(tokens)))
        taken = np.zeros(len(sizes), bool)
        for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if size <= budget:
                taken[unit] = True
                budget -= size
                if not budget:
                    break
        if not taken.any():  # every unit exceeds the budget, but the example needs a label
            taken[order[:1]] = True
        return taken[units], units

    def mask(self, tokens: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return BERT's `inputs` and `labels`.

        The choice to mask, replace or keep is drawn per span under span masking, and otherwise per
        token.
        """
        options = self.options
        assert isinstance(options, MaskingOptions)
        selected, units = self.select(tokens, rng)
        draws = rng.random(len(tokens))
        draws = draws[units] if options.unit == "span" else draws
        inputs = tokens.copy()
        replaced = selected & (draws >= 1 - options.random_share)
        inputs[replaced] = self._ordinary[rng.integers(len(self._ordinary), size=replaced.sum())]
        inputs[selected & (draws < options.mask_share)] = self.tokenizer.special_ids["mask"]
        return {"inputs": inputs, "labels": np.where(selected, tokens, IGNORE)}
