"""Causal language modelling: predict each token from the ones before it."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from pretrainer.core.config import Section
from pretrainer.data.sampling.collate import Example
from pretrainer.data.sampling.windows import DocumentWindows, PackedWindows, Window
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.common.packing import require_one_window
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.objectives.traits import Requirements

PROMPT_TOKENS = 12
INPUT_NOISE = 0.035  # the share of the inputs that are replaced, per unit of regularization


class WindowOptions(Section):
    full_sentences: bool = True
    """Whether to pack documents end to end. With `false`, each example comes from one document."""


class LanguageModeling(Objective):
    """Next-token prediction on windows of documents."""

    class Options(WindowOptions, SmoothingOptions):
        pass

    requirements = Requirements(adds_special_tokens=False)
    mask = "causal"
    regularization = 0.0  # the run's `train.regularization`

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        return lm_seq_len

    @property
    def fixed_length(self) -> bool:
        return self.options.full_sentences

    @property
    def isolates_documents(self) -> bool:
        return self.data.isolate_documents is True and self.options.full_sentences

    @property
    def _bos_and_eos(self) -> tuple[int, int]:
        start, end = self.tokenizer.start_id, self.tokenizer.end_id
        assert start is not None and end is not None  # checked through `special_tokens`
        return start, end

    def packed_windows(self, records: TokenizedDataset, length: int) -> PackedWindows:
        return PackedWindows(records.texts, length, *self._bos_and_eos)

    def source(self, records: TokenizedDataset) -> Source:
        if self.options.full_sentences:
            return self.packed_windows(records, self.seq_len)
        return DocumentWindows(records, self.seq_len, *self._bos_and_eos)

    def validation_source(self, dataset: TokenizedDataset) -> Source:
        return DocumentWindows(dataset, self.seq_len, self._bos_and_eos[0])

    def check_training_data(self, dataset: TokenizedDataset) -> None:
        if self.options.full_sentences:
            require_one_window(dataset, self.seq_len)

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        if self.regularization and isinstance(source, PackedWindows):
            return self._augmented_example(source, index, rng)
        windows: Window | list[Window] = source[index]
        if not isinstance(windows, list):
            return self._window_example(windows)
        # Under stages of length, an epoch ends with examples that are joined from several places.
        parts = [self._window_example(window) for window in windows]
        if self.isolates_documents:
            for before, part in pairwise(parts):
                part["documents"] += before["documents"][-1] + 1 - part["documents"][0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _augmented_example(
        self, source: PackedWindows, index: int, rng: np.random.Generator
    ) -> Example:
        """Cut the window at a new place, and replace a few inputs by others from the window."""
        window = source.shifted(index, int(rng.integers(source.length)))
        example = self._window_example(window)
        inputs = example["inputs"]
        is_text = ~np.isin(inputs, self._bos_and_eos)
        replaced = is_text & (rng.random(len(inputs)) < self.regularization * INPUT_NOISE)
        noisy = inputs.copy()
        noisy[replaced] = rng.choice(inputs[is_text], replaced.sum())
        return example | {"inputs": noisy}

    def _window_example(self, window: Window) -> dict[str, np.ndarray]:
        example = {"inputs": window.tokens[:-1], "labels": window.tokens[1:].copy()}
        if self.isolates_documents:
            indices = np.arange(len(window.tokens) - 1)
            is_start = window.starts_document[:-1]
            example["documents"] = np.cumsum(is_start)
            example["positions"] = indices - np.maximum.accumulate(indices * is_start)
            # A BOS token is not predicted, unless the same token is also the EOS token.
            if len(set(self._bos_and_eos)) == 2:
                example["labels"][window.starts_document[1:]] = IGNORE
        return example

    def sample_prompt(self, example: Example) -> list[int]:
        ids = example["inputs"][: 1 + min(PROMPT_TOKENS, self.seq_len // 4)].tolist()
        while len(ids) > 1 and self.tokenizer.decode(ids).endswith("\ufffd"):
            ids.pop()  # the prompt ends inside a multi-byte character
        return ids

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        datasets: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        means = super().metrics(sums, counts, datasets)
        tokens = sum(dataset.tokens for dataset in datasets)
        size = sum(dataset.bytes for dataset in datasets)
        return means | {"bits_per_byte": means["loss"] / math.log(2) * tokens / size}
