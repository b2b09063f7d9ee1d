"""The model under evaluation, with the two operations that benchmarks need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import collate
from pretrainer.evaluation.benchmarks.config import Benchmark
from pretrainer.inference.chat import chat_tokenizer
from pretrainer.inference.config import GenerationOptions, with_defaults
from pretrainer.inference.generate import generate_from_ids
from pretrainer.inference.prompts import batches_by_length
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import load_weights
from pretrainer.models.build import rebuild_with_shared_weights
from pretrainer.models.rope_scaling import check_eval_length
from pretrainer.nn.config import IGNORE
from pretrainer.parallel.device import pick_device, to_device
from pretrainer.tokenization.chat import Chat

MAX_BATCH_TOKENS = 8192  # counting only the prompts


def _example_scored_from(start: int, row: list[int]) -> dict[str, Any]:
    """Return an example in which only the tokens from `start` on have labels."""
    return {"inputs": row[:-1], "labels": np.where(np.arange(len(row)) < start, IGNORE, row)[1:]}


class EvaluatedModel:
    """A causal language model that generates replies and computes log-likelihoods."""

    def __init__(self, source: PretrainedSource, options: Benchmark, device: str) -> None:
        arch = source.arch
        if arch.decoder_layers or arch.mask != "causal" or "lm" not in arch.head.kinds:
            raise UserError(f"{source.name} is not a causal language model, as this task needs.")
        self.name = source.name
        self.batch_size = options.batch_size
        self.tokenizer = source.require_tokenizer()
        template = options.template
        self.chat = None
        self._stops = GenerationDefaults(eos_token_id=source.generation_defaults.eos_token_id)
        if template != "none" and (template != "auto" or self.tokenizer.chat_template):
            self.tokenizer = chat_tokenizer(self.tokenizer, source.name, template, "task.template")
            self.chat = Chat(self.tokenizer)
        self.model = load_weights(source, pick_device(device, "device"))

    def prompt(self, text: str, cue: str, reply_start: str = "") -> list[int]:
        """Encode `text` as a user turn or, without a chat template, as plain text plus `cue`.

        `reply_start` is appended as the beginning of the reply.
        """
        if self.chat:
            return self.chat.prompt([{"role": "user", "content": text}], reply_start)
        return self.tokenizer.encode_prompt(text + cue + (f" {reply_start}" if reply_start else ""))

    def _extend_to(self, length: int) -> None:
        """Let the model take `length` tokens. That warns, or fails if positions are learned."""
        arch = self.model.arch
        check_eval_length(
            arch, length, self.name, "Use shorter items, or lower task.max_new_tokens."
        )
        if length > arch.max_positions:
            self.model = rebuild_with_shared_weights(
                self.model, arch.with_settings(max_positions=length)
            )

    def replies(self, prompts: Sequence[list[int]], new_tokens: int) -> list[str]:
        """Generate replies greedily. Only the stop tokens of the generation config are used."""
        self._extend_to(max(map(len, prompts)) + new_tokens)
        options = GenerationOptions(max_new_tokens=new_tokens, batch_size=self.batch_size)
        options = with_defaults(options, self._stops)
        replies: dict[int, str] = {}
        with Progress("Answering", len(prompts)) as progress:
            for batch in batches_by_length(prompts, MAX_BATCH_TOKENS, self.batch_size):
                rows = [prompts[index] for index in batch]
                texts = generate_from_ids(self.model, self.tokenizer, rows, options, False)
                replies |= dict(zip(batch, map(str.strip, texts), strict=True))
                progress.update(len(replies))
        return [replies[index] for index in range(len(prompts))]

    @torch.no_grad()
    def log_likelihoods(self, rows: Sequence[list[int]], starts: Sequence[int]) -> list[float]:
        """Return the total log-probability of each row's tokens, from its entry in `starts` on."""
        self._extend_to(max(map(len, rows)) - 1)
        totals: dict[int, float] = {}
        with Progress("Scoring", len(rows)) as progress:
            for batch in batches_by_length(rows, MAX_BATCH_TOKENS, self.batch_size):
                examples = [_example_scored_from(starts[index], rows[index]) for index in batch]
                sums = self.model(
                    to_device(collate(examples), self.model.device), returns="log_probs"
                )
                totals |= dict(zip(batch, sums["lm"].tolist(), strict=True))
                progress.update(len(totals))
        return [totals[index] for index in range(len(rows))]
