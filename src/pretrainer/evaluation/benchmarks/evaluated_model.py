"""The model under test: asking it, and weighing its answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import collate
from pretrainer.evaluation.benchmarks.config import Benchmark
from pretrainer.inference.chat import chat_tokenizer
from pretrainer.inference.config import Decoding, with_defaults
from pretrainer.inference.generate import continue_rows
from pretrainer.inference.prompts import like_lengths
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import load_weights
from pretrainer.models.build import reconfigured
from pretrainer.models.rope_scaling import review_length
from pretrainer.nn.config import IGNORE
from pretrainer.parallel.device import pick_device, to_device
from pretrainer.tokenization.chat import Chat

MAX_TOKENS = 8192  # of the prompts in one batch


def _scored_from(start: int, row: list[int]) -> dict[str, Any]:
    return {"inputs": row[:-1], "labels": np.where(np.arange(len(row)) < start, IGNORE, row)[1:]}


class Subject:
    def __init__(self, saved: PretrainedSource, options: Benchmark, device: str) -> None:
        if (
            saved.arch.decoder_layers
            or saved.arch.mask != "causal"
            or "lm" not in saved.arch.head.kinds
        ):
            raise UserError(f"{saved.name} is not a causal language model, as this task needs.")
        self.name, self.batch_size = saved.name, options.batch_size
        self.tokenizer, template = saved.require_tokenizer(), options.template
        self.chat = None
        self._stops = GenerationDefaults(eos_token_id=saved.generation_defaults.eos_token_id)
        if template != "none" and (template != "auto" or self.tokenizer.chat_template):
            self.tokenizer = chat_tokenizer(self.tokenizer, saved.name, template, "task.template")
            self.chat = Chat(self.tokenizer)
        self.model = load_weights(saved, pick_device(device, "device"))

    def prompt(self, text: str, cue: str, begun: str = "") -> list[int]:
        """Ask as a user's turn or, without a template, as a text that ends in `cue`."""
        if self.chat:
            return self.chat.prompt([{"role": "user", "content": text}], begun)
        return self.tokenizer.encode_prompt(text + cue + (begun and f" {begun}"))

    def _reach(self, length: int) -> None:
        arch = self.model.arch
        review_length(arch, length, self.name, "Use shorter items, or lower task.max_new_tokens.")
        if length > arch.max_positions:
            self.model = reconfigured(self.model, arch.with_settings(max_positions=length))

    def replies(self, prompts: Sequence[list[int]], new_tokens: int) -> list[str]:
        """Decode greedily. Of the model's generation config, only its stop tokens count."""
        self._reach(max(map(len, prompts)) + new_tokens)
        options = Decoding(max_new_tokens=new_tokens, batch_size=self.batch_size)
        options = with_defaults(options, self._stops)
        found: dict[int, str] = {}
        with Progress("Answering", len(prompts)) as progress:
            for batch in like_lengths(prompts, MAX_TOKENS, self.batch_size):
                rows = [prompts[index] for index in batch]
                texts = continue_rows(self.model, self.tokenizer, rows, options, False)
                found |= dict(zip(batch, map(str.strip, texts), strict=True))
                progress.update(len(found))
        return [found[index] for index in range(len(prompts))]

    @torch.no_grad()
    def log_likelihoods(self, rows: Sequence[list[int]], starts: Sequence[int]) -> list[float]:
        """Return the log-probability of each row's tokens from its start on."""
        self._reach(max(map(len, rows)) - 1)
        found: dict[int, float] = {}
        with Progress("Scoring", len(rows)) as progress:
            for batch in like_lengths(rows, MAX_TOKENS, self.batch_size):
                examples = [_scored_from(starts[n], rows[n]) for n in batch]
                sums = self.model(
                    to_device(collate(examples), self.model.device), returns="log_probs"
                )
                found |= dict(zip(batch, sums["lm"].tolist(), strict=True))
                progress.update(len(found))
        return [found[index] for index in range(len(rows))]
