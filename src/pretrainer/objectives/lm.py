"""Causal language modelling: predict each token from the ones before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.windows import DocumentWindows, PackedWindows, Window
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective, Source

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.shards import TokenStore
    from pretrainer.models.model import Model
    from pretrainer.objectives.base import Arrays, Batch


class LanguageModeling(Objective):
    special_tokens = ("eos",)
    family = "nanochat"

    @property
    def _markers(self) -> tuple[int, int]:
        start, end = self.tokenizer.start_id, self.tokenizer.end_id
        assert start is not None and end is not None  # checked through `special_tokens`
        return start, end

    def source(self, store: TokenStore, name: str) -> Source:
        windows = PackedWindows(store, self.seq_len, *self._markers)
        if store.tokens <= self.seq_len:
            raise UserError(
                f"{name} is too small: it has {store.tokens:,} tokens to train on, and one example "
                f"needs {self.seq_len + 1:,}. Add text, or lower data.seq_len."
            )
        return windows

    def held_out_source(self, store: TokenStore) -> Source:
        return DocumentWindows(store, self.seq_len, self._markers[0])

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Arrays:
        window: Window = source[index]
        example = {"inputs": window.tokens[:-1], "labels": window.tokens[1:].copy()}
        if self.data.isolate_documents:
            places = np.arange(len(window.tokens) - 1)
            opens = window.opens[:-1]
            example["documents"] = np.cumsum(opens)
            example["positions"] = places - np.maximum.accumulate(places * opens)
            # Where one token both closes a document and opens the next, it stays a target.
            if len(set(self._markers)) == 2:
                example["labels"][window.opens[1:]] = IGNORE
        return example

    def collate(self, examples: Sequence[Arrays]) -> Arrays:
        lengths = np.array([len(example["inputs"]) for example in examples])
        real = np.arange(lengths.max()) < lengths[:, None]
        batch = {"lengths": lengths}
        for name in examples[0]:  # padding follows the text, so causal attention never sees it
            batch[name] = np.full(real.shape, IGNORE if name == "labels" else 0, np.int64)
            batch[name][real] = np.concatenate([example[name] for example in examples])
        return batch

    def counts(self, batch: Arrays) -> dict[str, int]:
        scored = int((batch["labels"] != IGNORE).sum())
        return {"loss": scored, "tokens": int(batch["lengths"].sum())}

    def loss(self, model: Model, batch: Batch) -> dict[str, Tensor]:
        layout = {name: batch.get(name) for name in ("labels", "positions", "documents")}
        return {"loss": model(batch["inputs"], **layout)}

    def metrics(
        self, sums: Mapping[str, float], counts: Mapping[str, int], stores: Sequence[TokenStore]
    ) -> dict[str, float]:
        loss = sums["loss"] / counts["loss"]
        tokens, size = sum(store.tokens for store in stores), sum(store.bytes for store in stores)
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": loss / math.log(2) * tokens / size,
        }

    def preview(self, example: Arrays) -> dict[str, list[int]]:
        return {name: values.tolist() for name, values in example.items()}

    def samples(
        self, continue_texts: Callable[[list[str]], list[str]], store: TokenStore
    ) -> list[dict[str, str]]:
        words = min(12, self.seq_len // 4)
        picks = sorted({len(store) * third // 3 for third in range(3)})
        openings = [self.tokenizer.decode(store[index][:words].tolist()) for index in picks]
        prompts = [opening.rstrip("\ufffd") for opening in openings]  # a character cut in two
        pairs = zip(prompts, continue_texts(prompts), strict=True)
        return [{"prompt": prompt, "continuation": text} for prompt, text in pairs]
