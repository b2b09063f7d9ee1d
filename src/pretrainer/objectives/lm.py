"""Causal language modelling: predict each token from the ones before it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.data.sampling.windows import DocumentWindows, PackedWindows, Window
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective, Smoothing, Source
from pretrainer.objectives.common.packing import require_one_window

PROMPT_TOKENS = 12


class LanguageModeling(Objective):
    class Options(Smoothing):
        full_sentences: bool = True
        """Pack documents end to end. With `false`, each example lies in one document."""

    adds_special_tokens = False
    mask = "causal"

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        return usual

    @property
    def fixed_length(self) -> bool:
        return self.options.full_sentences

    @property
    def isolates(self) -> bool:
        return self.data.isolate_documents is True and self.options.full_sentences

    @property
    def _markers(self) -> tuple[int, int]:
        start, end = self.tokenizer.start_id, self.tokenizer.end_id
        assert start is not None and end is not None  # checked through `special_tokens`
        return start, end

    def source(self, records: TokenizedDataset) -> Source:
        windows = PackedWindows if self.options.full_sentences else DocumentWindows
        return windows(records.texts, self.seq_len, *self._markers)

    def validation_source(self, records: TokenizedDataset) -> Source:
        return DocumentWindows(records.texts, self.seq_len, self._markers[0])

    def check(self, records: TokenizedDataset) -> None:
        if self.options.full_sentences:
            require_one_window(records, self.seq_len)

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        window: Window = source[index]
        example = {"inputs": window.tokens[:-1], "labels": window.tokens[1:].copy()}
        if self.isolates:
            places = np.arange(len(window.tokens) - 1)
            opens = window.opens[:-1]
            example["documents"] = np.cumsum(opens)
            example["positions"] = places - np.maximum.accumulate(places * opens)
            # Where one token both closes a document and opens the next, it stays a target.
            if len(set(self._markers)) == 2:
                example["labels"][window.opens[1:]] = IGNORE
        return example

    def prompt(self, example: Example) -> list[int]:
        ids = example["inputs"][: 1 + min(PROMPT_TOKENS, self.seq_len // 4)].tolist()
        while len(ids) > 1 and self.tokenizer.decode(ids).endswith("\ufffd"):
            ids.pop()  # a character cut in two
        return ids

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        records: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        means = super().metrics(sums, counts, records)
        tokens, size = sum(part.tokens for part in records), sum(part.bytes for part in records)
        return means | {"bits_per_byte": means["loss"] / math.log(2) * tokens / size}
