"""T5: the decoder generates the spans that sentinel tokens replace (Raffel et al., 2020)."""

from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import SelectionOptions
from pretrainer.objectives.common.packing import PackingObjective, PackingOptions
from pretrainer.objectives.config import SmoothingOptions


def _random_partition(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` positive integers that add up to `total`, drawn uniformly."""
    cuts = np.sort(rng.choice(total - 1, count - 1, replace=False)) + 1
    return np.diff(concat_ids([0], cuts, [total]))


class SpanCorruption(MaskedLMObjective, PackingObjective):
    class Options(SelectionOptions, PackingOptions, SmoothingOptions):
        mean_span_length: float | None = Field(default=3.0, ge=1)
        """The mean length of a corrupted span. With `null`, or with word, n-gram or span masking,
        tokens are selected as in `mlm`."""

    decoder = True
    special_tokens = ("eos", "sentinel")
    family = "t5"

    @property
    def _uses_t5_spans(self) -> bool:
        return self.options.unit == "token" and self.options.mean_span_length is not None

    def _noise_counts(self, length: int) -> tuple[int, int]:
        """Return the numbers of tokens and of spans to remove. One sentinel is kept for the end."""
        tokens = max(1, min(round(self.options.mask_rate * length), length - 1))
        spans = max(1, round(tokens / self.options.mean_span_length))
        return tokens, min(spans, length - tokens + 1, len(self.tokenizer.sentinels) - 1)

    def max_lengths(self) -> dict[str, int]:
        kept = self.room
        removed = self.room + min(self.room, len(self.tokenizer.sentinels))
        if self._uses_t5_spans:
            noise = [(length, *self._noise_counts(length)) for length in range(1, self.room + 1)]
            removed = max(tokens + spans for _, tokens, spans in noise)
            # With packing, a separator can split a span. That lengthens only the source.
            if not self.options.full_sentences:
                kept = max(length - tokens + spans for length, tokens, spans in noise)
        longest = self.source_to_target([0] * kept, [0] * (removed + 1))
        return {name: len(longest[name]) for name in ("inputs", "decoder_inputs")}

    def _select(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self._uses_t5_spans:
            return self.masker.select(tokens, rng)[0]
        removed, spans = self._noise_counts(len(tokens))
        gaps = _random_partition(len(tokens) - removed + 2, spans + 1, rng)
        gaps[[0, -1]] -= 1  # a span may touch either end
        lengths = np.insert(gaps, np.arange(1, spans + 1), _random_partition(removed, spans, rng))
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths) & ~self.masker.special[tokens]

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        tokens = source[index]
        return self._corrupt(tokens, self._select(tokens, rng), rng)

    def complete_pretokenized(self, example: Example, rng: np.random.Generator) -> Example:
        """Corrupt an example without `decoder_inputs`. Any `labels` mark the spans to remove."""
        if "decoder_inputs" in example:
            return example
        labels = example.get("labels", np.full_like(example["inputs"], IGNORE))
        tokens: Any = np.where(labels == IGNORE, example["inputs"], labels)
        start = 1 if tokens[0] in self.special_template.before else 0
        stop = -1 if tokens[-1] in self.special_template.after else None
        tokens = tokens[start:stop][: self.room]
        selected = labels[start:stop][: self.room] != IGNORE
        if len(tokens) and not selected.any():
            selected = self._select(tokens, rng)
        return self._corrupt(tokens, selected, rng)

    def _corrupt(
        self, tokens: np.ndarray, selected: np.ndarray, rng: np.random.Generator
    ) -> Example:
        """Replace each selected span by a sentinel. If sentinels run out, drop random spans."""
        sentinels = np.array(self.tokenizer.sentinels)
        is_start = selected & ~concat_ids([0], selected[:-1]).astype(bool)
        if is_start.sum() >= len(sentinels):
            spans = rng.choice(is_start.sum(), len(sentinels) - 1, replace=False) + 1
            selected &= np.isin(np.cumsum(is_start), spans)
            is_start &= selected
        count = is_start.sum()
        inputs = tokens.copy()
        inputs[is_start] = sentinels[:count]
        target = np.insert(tokens[selected], np.flatnonzero(is_start[selected]), sentinels[:count])
        return self.source_to_target(
            inputs[is_start | ~selected], np.append(target, sentinels[count])
        )
