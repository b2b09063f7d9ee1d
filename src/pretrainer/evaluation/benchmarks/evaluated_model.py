"""The model under evaluation, with the two operations that benchmarks need."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import collate
from pretrainer.evaluation.benchmarks.config import Benchmark
from pretrainer.evaluation.distributed import gather_in_order
from pretrainer.inference.chat import chat_tokenizer
from pretrainer.inference.config import GenerationOptions, with_defaults
from pretrainer.inference.generate import generate_from_ids
from pretrainer.inference.prompts import batches_by_length
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import load_weights
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase
from pretrainer.models.build import build_on_meta, rebuild_with_shared_weights
from pretrainer.models.rope_scaling import check_eval_length
from pretrainer.nn.config import IGNORE
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import pick_device, to_device
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import Tokenizer

T = TypeVar("T")

MAX_BATCH_TOKENS = 8192  # counting only the prompts


def _example_scored_from(start: int, row: list[int]) -> dict[str, Any]:
    """Return an example in which only the tokens from `start` on have labels."""
    return {"inputs": row[:-1], "labels": np.where(np.arange(len(row)) < start, IGNORE, row)[1:]}


def _require_causal(name: str, arch: Architecture) -> None:
    if not arch.is_causal_lm:
        raise UserError(f"{name} is not a causal language model, as this task needs.")


class ModelInfo(NamedTuple):
    """What a benchmark needs of a model, apart from its weights."""

    name: str
    arch: Architecture
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]  # of its generation config


class EvaluatedModel:
    """A causal language model that generates replies and computes log-likelihoods."""

    def __init__(
        self,
        info: ModelInfo,
        options: Benchmark,
        load_model: Callable[[], ModelBase],
        comm: Comm = SINGLE_PROCESS,
        lengths_checked: bool = False,
    ) -> None:
        """Each rank of `comm` loads the whole model, and runs a share of the batches.

        `lengths_checked` says that a `DryRun` has already warned of any overlong item.
        """
        _require_causal(info.name, info.arch)
        self.name = info.name
        self.batch_size = options.batch_size
        self.tokenizer = info.tokenizer
        self.chat = None
        self._stops = GenerationDefaults(eos_token_id=info.stop_ids)
        self._comm = comm
        self._lengths_checked = lengths_checked
        template = options.template
        if template != "none" and (template != "auto" or self.tokenizer.chat_template):
            self.tokenizer = chat_tokenizer(self.tokenizer, info.name, template, "task.template")
            self.chat = Chat(self.tokenizer)
        self.model = load_model()

    @classmethod
    def load(cls, source: PretrainedSource, options: Benchmark, device: str) -> "EvaluatedModel":
        """Load a stored model."""
        _require_causal(source.name, source.arch)
        stop_ids = source.generation_defaults.eos_token_id
        info = ModelInfo(source.name, source.arch, source.require_tokenizer(), stop_ids)
        return cls(info, options, lambda: load_weights(source, pick_device(device, "device")))

    def prompt(self, text: str, cue: str, reply_start: str = "") -> list[int]:
        """Encode `text` as a user turn or, without a chat template, as plain text plus `cue`.

        `reply_start` is appended as the beginning of the reply.
        """
        if self.chat:
            return self.chat.prompt([{"role": "user", "content": text}], reply_start)
        return self.tokenizer.encode_prompt(text + cue + (f" {reply_start}" if reply_start else ""))

    def _check_length(self, length: int) -> None:
        """Warn if `length` is beyond the model's context, or fail if its positions are learned."""
        fix = "Use shorter items, or lower task.max_new_tokens."
        check_eval_length(self.model.arch, length, self.name, fix)

    def _map_batches(
        self,
        title: str,
        rows: Sequence[list[int]],
        length: int,
        compute: Callable[[list[int]], Sequence[T]],
    ) -> list[T]:
        """Return a result for each row. `compute` takes a batch of indices into `rows`.

        The model is first extended to take `length` tokens. The batches are the same on any number
        of ranks, and so are the results.
        """
        if not self._lengths_checked:
            self._check_length(length)
        arch, comm = self.model.arch, self._comm
        if length > arch.max_positions:
            longer = arch.with_settings(max_positions=length)
            self.model = rebuild_with_shared_weights(self.model, longer)
        batches = list(batches_by_length(rows, MAX_BATCH_TOKENS, self.batch_size))
        local: list[tuple[int, T]] = []
        with Progress(title, len(rows)) as progress:
            for batch in batches[comm.rank :: comm.size]:
                local += zip(batch, compute(batch), strict=True)
                progress.update(len(local) * comm.size)
        return gather_in_order(local, comm)

    def replies(self, prompts: Sequence[list[int]], new_tokens: int) -> list[str]:
        """Generate replies greedily. Only the stop tokens of the generation config are used."""
        options = GenerationOptions(max_new_tokens=new_tokens, batch_size=self.batch_size)
        options = with_defaults(options, self._stops)

        def reply(batch: list[int]) -> list[str]:
            rows = [prompts[index] for index in batch]
            texts = generate_from_ids(self.model, self.tokenizer, rows, options, False)
            return [text.strip() for text in texts]

        return self._map_batches("Answering", prompts, max(map(len, prompts)) + new_tokens, reply)

    @torch.no_grad()
    def log_likelihoods(self, rows: Sequence[list[int]], starts: Sequence[int]) -> list[float]:
        """Return the total log-probability of each row's tokens, from its entry in `starts` on."""

        def score(batch: list[int]) -> list[float]:
            examples = [_example_scored_from(starts[index], rows[index]) for index in batch]
            on_device = to_device(collate(examples), self.model.device)
            return self.model(on_device, returns="log_probs")["lm"].tolist()

        return self._map_batches("Scoring", rows, max(map(len, rows)) - 1, score)


class DryRun(EvaluatedModel):
    """Stands in for a model that has no weights yet, to check a benchmark's template and items."""

    def __init__(self, info: ModelInfo, options: Benchmark) -> None:
        super().__init__(info, options, lambda: build_on_meta(info.arch))

    def replies(self, prompts: Sequence[list[int]], new_tokens: int) -> list[str]:
        self._check_length(max(map(len, prompts)) + new_tokens)
        return [""] * len(prompts)

    def log_likelihoods(self, rows: Sequence[list[int]], starts: Sequence[int]) -> list[float]:
        self._check_length(max(map(len, rows)) - 1)
        return [0.0] * len(rows)
