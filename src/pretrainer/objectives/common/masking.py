"""Choosing tokens to hide: singly, by whole words, by n-grams of words or by spans."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from pretrainer.core.config import Count, Section
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.word_boundaries import WordFinder


class Selection(Section):
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    """The share of the tokens that is [selected](objectives.md#masking)."""
    whole_word_masking: bool = False
    """Select whole words, found over the tokens as they are. Chinese needs the `chinese` extra.
    It overrides `span_masking`."""
    ngram_masking: bool = False
    """Select runs of *k* words, with a chance in proportion to 1 / *k*, as in ALBERT."""
    ngram_max_length: Count = 3
    """The most words in such a run."""
    span_masking: bool = False
    """Select runs of tokens of geometric length, each replaced as one, as in SpanBERT."""
    span_geo_prob: float = Field(default=0.2, gt=0, lt=1)
    """The chance that such a run ends at each token."""
    span_max_length: Count = 10
    """The most tokens in such a run."""

    @property
    def unit(self) -> str:
        chosen = {"ngram": self.ngram_masking, "word": self.whole_word_masking}
        return next((x for x in chosen if chosen[x]), "span" if self.span_masking else "token")

    @model_validator(mode="after")
    def _one_length_rule(self) -> Self:
        if self.ngram_masking and self.span_masking:
            raise ValueError("ngram_masking and span_masking each draw lengths. Keep one.")
        for key in ("ngram_max_length", "span_geo_prob", "span_max_length"):
            mode = f"{key.partition('_')[0]}_masking"
            usual = type(self).model_fields[key].default
            if getattr(self, key) != usual and not getattr(self, mode):
                raise ValueError(
                    f"{key} has no effect without {mode}=true. Add that, or remove it."
                )
        return self


class Masking(Selection):
    mask_share: float = Field(default=0.8, ge=0, le=1)
    """The share of the selected tokens that becomes the mask."""
    random_share: float = Field(default=0.1, ge=0, le=1)
    """The share of them that becomes a random token."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ValueError("mask_share and random_share add up to more than 1. Lower one.")
        return self


def _runs(count: int, chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cut range(count) into runs, of length k with the chance chances[k - 1]. Return the starts."""
    ends = np.cumsum(rng.choice(len(chances), count, p=chances / chances.sum()) + 1)
    return np.concatenate([[0], ends[ends < count]])


class Masker:
    """Special tokens are never selected, and never put in at random."""

    def __init__(self, tokenizer: Tokenizer, options: Selection) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.special = np.zeros(tokenizer.size, bool)
        self.special[list(tokenizer.reserved)] = True
        self._ordinary = np.flatnonzero(~self.special[1:]) + 1
        if tokenizer.unknown_id is not None:
            self.special[tokenizer.unknown_id] = False  # it stands for text

    @cached_property
    def _word_starts(self) -> WordFinder:
        return WordFinder(self.tokenizer)

    def _unit_starts(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        options = self.options
        if options.unit == "token":
            return np.arange(len(tokens))
        if options.unit == "span":
            lengths = np.arange(min(options.span_max_length, len(tokens)))
            return _runs(len(tokens), (1 - options.span_geo_prob) ** lengths, rng)
        words = np.flatnonzero(self._word_starts(tokens))
        if options.unit == "word":
            return words
        lengths = np.arange(min(options.ngram_max_length, len(words))) + 1
        return words[_runs(len(words), 1 / lengths, rng)]

    def select(self, tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return which tokens are chosen, and the number of each token's unit."""
        special = self.special[tokens]
        opens = special | np.roll(special, 1)
        opens[self._unit_starts(tokens, rng)] = True
        units = np.cumsum(opens) - 1
        sizes = np.bincount(units, ~special).astype(np.int64)
        order = rng.permutation(np.flatnonzero(sizes))
        left, taken = (
            max(1, round(self.options.mask_rate * len(tokens))),
            np.zeros(len(sizes), bool),
        )
        for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if size <= left:
                taken[unit], left = True, left - size
                if not left:
                    break
        if not taken.any():  # a short text of long words must teach something too
            taken[order[:1]] = True
        return taken[units], units

    def mask(self, tokens: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return BERT's `inputs` and `labels`. A span shares one draw; other tokens have theirs."""
        options = self.options
        assert isinstance(options, Masking)
        chosen, units = self.select(tokens, rng)
        draws = rng.random(len(tokens))
        draws = draws[units] if options.unit == "span" else draws
        inputs = tokens.copy()
        replaced = chosen & (draws >= 1 - options.random_share)
        inputs[replaced] = self._ordinary[rng.integers(len(self._ordinary), size=replaced.sum())]
        inputs[chosen & (draws < options.mask_share)] = self.tokenizer.special["mask"]
        return {"inputs": inputs, "labels": np.where(chosen, tokens, IGNORE)}
