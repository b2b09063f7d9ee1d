"""Span corruption: sentinels replace spans, and the decoder writes them (Raffel et al., 2020)."""

from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Smoothing, Source, concat_ids
from pretrainer.objectives.common.masked_lm import Masked
from pretrainer.objectives.common.masking import Selection
from pretrainer.objectives.common.packing import Packable, Packing


def _parts(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` positive numbers that add up to `total`; every way is as likely."""
    cuts = np.sort(rng.choice(total - 1, count - 1, replace=False)) + 1
    return np.diff(concat_ids([0], cuts, [total]))


class SpanCorruption(Masked, Packable):
    class Options(Selection, Packing, Smoothing):
        mean_span_length: float | None = Field(default=3.0, ge=1)
        """Of the spans that are removed. With `null`, or a unit of masking, it selects as `mlm`
        does."""

    decoder = True
    special_tokens = ("eos", "sentinel")
    family = "t5"

    @property
    def _papers_spans(self) -> bool:
        return self.options.unit == "token" and self.options.mean_span_length is not None

    def _noise(self, length: int) -> tuple[int, int]:
        """Return how many tokens go, and in how many spans. One sentinel must close the target."""
        tokens = max(1, min(round(self.options.mask_rate * length), length - 1))
        spans = max(1, round(tokens / self.options.mean_span_length))
        return tokens, min(spans, length - tokens + 1, len(self.tokenizer.sentinels) - 1)

    def widths(self) -> dict[str, int]:
        kept, removed = self.room, self.room + min(self.room, len(self.tokenizer.sentinels))
        if self._papers_spans:
            noise = [(length, *self._noise(length)) for length in range(1, self.room + 1)]
            removed = max(tokens + spans for _, tokens, spans in noise)
            # A separator that parts a span lengthens the source, but never the target.
            if not self.options.full_sentences:
                kept = max(length - tokens + spans for length, tokens, spans in noise)
        longest = self.source_to_target([0] * kept, [0] * (removed + 1))
        return {name: len(longest[name]) for name in ("inputs", "decoder_inputs")}

    def _chosen(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self._papers_spans:
            return self.masker.select(tokens, rng)[0]
        removed, spans = self._noise(len(tokens))
        gaps = _parts(len(tokens) - removed + 2, spans + 1, rng)
        gaps[[0, -1]] -= 1  # a span may touch either end
        lengths = np.insert(gaps, np.arange(1, spans + 1), _parts(removed, spans, rng))
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths) & ~self.masker.special[tokens]

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        tokens = source[index]
        return self._corrupted(tokens, self._chosen(tokens, rng), rng)

    def completed(self, ready: Example, rng: np.random.Generator) -> Example:
        """Without a decoder's side, it is a text, whose `labels` may hold the tokens that go."""
        if "decoder_inputs" in ready:
            return ready
        labels = ready.get("labels", np.full_like(ready["inputs"], IGNORE))
        tokens: Any = np.where(labels == IGNORE, ready["inputs"], labels)
        inside = slice(
            int(tokens[0] in self.frame.before), -(int(tokens[-1] in self.frame.after)) or None
        )
        tokens, chosen = tokens[inside][: self.room], labels[inside][: self.room] != IGNORE
        drawn = len(tokens) and not chosen.any()
        return self._corrupted(tokens, self._chosen(tokens, rng) if drawn else chosen, rng)

    def _corrupted(
        self, tokens: np.ndarray, chosen: np.ndarray, rng: np.random.Generator
    ) -> Example:
        sentinels = np.array(self.tokenizer.sentinels)
        opens = chosen & ~concat_ids([0], chosen[:-1]).astype(bool)
        if opens.sum() >= len(sentinels):
            spans = rng.choice(opens.sum(), len(sentinels) - 1, replace=False) + 1
            chosen &= np.isin(np.cumsum(opens), spans)
            opens &= chosen
        count, inputs = opens.sum(), tokens.copy()
        inputs[opens] = sentinels[:count]
        target = np.insert(tokens[chosen], np.flatnonzero(opens[chosen]), sentinels[:count])
        return self.source_to_target(inputs[opens | ~chosen], np.append(target, sentinels[count]))
