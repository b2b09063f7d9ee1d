"""The base class of all objectives.

Batches are NumPy arrays until the trainer moves them, so `prepare` and `preview` need no torch.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.chunks import TokenChunks
from pretrainer.data.sampling.collate import SEQUENCES, Arrays, Example, collate, count_tokens
from pretrainer.data.schemas import DataSchema, schema_of
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import IGNORE, PREDICTIONS, Head, Visibility
from pretrainer.objectives.traits import Defaults, Requirements
from pretrainer.tokenization.tokenizer import SpecialTokenTemplate, Tokenizer
from pretrainer.tokenization.train import TEMPLATE_ROLES

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.config import DataConfig, Layout
    from pretrainer.data.store.dataset import TokenizedDataset
    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.tokenization.processor import Processor

Ids = np.ndarray | Sequence[int]
MAX_AUTO_SEQ_LEN = 512  # for every objective but causal language modelling


class Source(Protocol):
    """A map-style dataset, from which an objective builds its examples."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Objective(ABC):
    """Turns records into examples, and batches into losses. Only `example` must be overridden.

    Each loss or metric is a sum from `loss` divided by the count of the same name from `counts`.
    The counts of a whole optimizer step are known before its first backward pass, so gradient
    accumulation does not change the result. The means whose names start with `loss` are added up
    and minimised.
    """

    # Public, and described in docs/guides/custom-objective.md:
    Options: ClassVar[type[Section]] = Section
    layout: ClassVar[Layout] = "documents"
    heads: ClassVar[tuple[Head, ...]] = ("lm",)
    decoder: ClassVar[bool] = False
    special_tokens: ClassVar[tuple[str, ...]] = ("eos",)  # roles, such as "mask" or "sentinel"
    family: ClassVar[str] = "qwen3"
    mask: ClassVar[Visibility | None] = None
    dropout: ClassVar[float] = 0.0
    epochs: ClassVar[int] = 4  # up to this many, repeated text is nearly as good as new text

    # Internal:
    schema: ClassVar[DataSchema] = schema_of(layout)
    requirements: ClassVar[Requirements] = Requirements()
    defaults: ClassVar[Defaults] = Defaults()
    is_task: ClassVar[bool] = False  # true for `Task`, which lower layers cannot import
    options_stored_in_model: ClassVar[tuple[str, ...]] = ()  # the export holds their effect
    rows_per_example = 1  # the most batch rows that one example takes

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.schema = schema_of(cls.layout)

    def __init__(
        self, options: Any, processor: Processor, seq_len: int, data: DataConfig, dual: bool = False
    ) -> None:
        self.options = options
        self.processor = processor
        self.seq_len = seq_len
        self.data = data
        self.dual = dual  # whether the model encodes the two texts of a pair separately
        # The reference model's `per_example_outputs`, by dataset fingerprint.
        self.reference_outputs: dict[str, np.ndarray] = {}
        self.special_template = SpecialTokenTemplate([], [], [])
        if processor.tokenizer:
            self.special_template = processor.tokenizer.special_template
        self.room = seq_len  # the tokens that are left for text
        if self.requirements.adds_special_tokens:
            before, between, after = self.special_template
            self.room -= len(before) + len(after)
            if self.room - len(between) < 2:
                raise UserError(
                    f"data.seq_len: {seq_len} leaves no room for text beside the special tokens. "
                    f"Set it to {seq_len - self.room + len(between) + 2} or more."
                )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer of the input text. An objective on images alone has none."""
        return self.processor.input_tokenizer

    # Setting up the tokenizer, the options and the model

    @classmethod
    def tokenizer_roles(cls) -> list[str]:
        """Return the roles of the special tokens that a newly trained tokenizer should have."""
        roles = set(TEMPLATE_ROLES) if cls.requirements.adds_special_tokens else set()
        if cls.decoder:
            # Without `cls`, `transformers` can derive the decoder's input from `labels`, as for T5.
            roles.discard("cls")
        return sorted({*cls.special_tokens, *roles})

    @classmethod
    def adapt_tokenizer(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer as this objective uses it, which is also how it is exported."""
        return tokenizer.with_end_token() if cls.requirements.adds_special_tokens else tokenizer

    @classmethod
    def options_for_new_model(cls, options: Any) -> Any:
        """Fill in the `auto` options that differ for a model that is not pretrained."""
        return options

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[TokenizedDataset], model_labels: Sequence[str]
    ) -> Any:
        """Fill in the `auto` options from the training data and a pretrained model's labels.

        `prepare` calls this too, so refuse here any data that is unusable at every length.
        """
        return options

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        """Choose `data.seq_len`, given the length that a causal LM of this size would get."""
        return min(lm_seq_len // 2, MAX_AUTO_SEQ_LEN)

    @classmethod
    def static_model_requirements(
        cls, name: str, vocab_size: int, positions: int, labels: tuple[str, ...]
    ) -> ModelRequirements:
        """Return what the model must have, as far as is known without options or data.

        `name` is the objective's registered name, for error messages.
        """
        return ModelRequirements(
            name,
            vocab_size,
            positions,
            labels=labels,
            heads=cls.heads,
            decoder=cls.decoder,
            family=cls.family,
            mask=cls.mask or ("fully_visible" if {"mlm", "sp"} & set(cls.heads) else None),
            dropout=cls.dropout,
            encoder=cls.defaults.encoder,
            modality=cls.requirements.modality,
            dual_encoder=cls.requirements.dual_encoder,
            disables_dropout=cls.requirements.disables_dropout,
        )

    def model_requirements(self, name: str) -> ModelRequirements:
        """Return what the model must have, given this run's options, tokenizer and data."""
        processor = self.processor
        token_ids = processor.config_ids
        positions = max(self.seq_len, *self.max_lengths().values())
        closing_ids = self.special_template.after[-1:]
        ends_in_pad = "cls" in self.heads and closing_ids == [token_ids["pad_token_id"]]
        return replace(
            self.static_model_requirements(name, processor.vocab_size, positions, self.labels),
            target_vocab_size=processor.output_vocab_size if processor.target_tokenizer else None,
            isolated=self.isolates_documents,
            export_blocker="a closing token that is also padding" if ends_in_pad else None,
            token_ids=token_ids,
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names of a `cls` head."""
        return ()

    def initial_head_bias(self, datasets: Sequence[TokenizedDataset]) -> np.ndarray | None:
        """Return the initial bias of a task's new output layer, from the training data.

        With a bias of zero, a short run would be spent on learning the label distribution.
        """
        return None

    # Checking the data

    def check_training_data(self, dataset: TokenizedDataset) -> None:  # noqa: B027
        """Refuse, or warn about, a training corpus that does not suit this objective."""

    def data_warnings(self, dataset: TokenizedDataset) -> list[str]:
        """Return warnings about a training or validation dataset, before it is used."""
        return []

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        """Count the records that are `skipped`, `truncated` or `windowed` at this length."""
        return {}

    # Building examples and batches

    @property
    def fixed_length(self) -> bool:
        """Whether every training example has the same length."""
        return False

    @property
    def isolates_documents(self) -> bool:
        """Whether an example packs several `documents`, which must not attend to each other."""
        return False

    @property
    def truncates_long_records(self) -> bool:
        """Whether a conversation or a pair that is too long is truncated instead of skipped."""
        return self.data.long_records == "truncate" or self.data.version == 1

    def max_lengths(self) -> dict[str, int]:
        """Return the maximum length of each token sequence in an example."""
        return dict.fromkeys(SEQUENCES, self.seq_len)

    def source(self, records: TokenizedDataset) -> Source:
        """Return the dataset that `example` reads: by default, documents in chunks that fit."""
        return self.pieces(records, self.room)

    def validation_source(self, dataset: TokenizedDataset) -> Source:
        """Return the dataset that `example` reads during validation."""
        return self.source(dataset)

    @abstractmethod
    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        """Build one example. Draw all randomness from `rng`, so that resuming is exact."""

    @cached_property
    def in_training(self) -> Self:
        """The objective that builds the training examples, if their noise is not validation's."""
        return self

    def training_note(self) -> str | None:
        """Return a line that tells the user how `in_training` differs, if it does."""
        return None

    def complete_pretokenized(self, example: Example, rng: np.random.Generator) -> Example:
        """Apply this objective's noise to a pretokenized example that has none yet."""
        return example

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        """Pad and stack examples. With `fixed`, every batch gets the same shape."""
        return collate(examples, self.max_lengths() if fixed and not self.fixed_length else None)

    def sample_prompt(self, example: Example) -> list[int] | None:
        """Return the prompt for a sample in the report, or None if the model generates no text."""
        return list(map(int, example["inputs"])) if self.decoder else None

    # Public helpers for `source` and `example`

    def pieces(self, records: TokenizedDataset, length: int) -> Source:
        """Return a source that splits each document into chunks of at most `length` tokens."""
        return TokenChunks(records, length)

    def framed(self, ids: Ids) -> np.ndarray:
        """Add the special tokens around a text, as in `[CLS] ids [SEP]`."""
        return concat_ids(self.special_template.before, ids, self.special_template.after)

    def framed_pair(self, first: Ids, second: Ids) -> dict[str, np.ndarray]:
        """Join two texts with special tokens, and return their `inputs` and `segments`."""
        before, between, after = self.special_template
        inputs = concat_ids(before, first, between, second, after)
        segments = np.arange(len(inputs)) >= len(before) + len(first) + len(between)
        return {"inputs": inputs, "segments": segments.astype(np.int64)}

    def source_to_target(self, source: Ids, target: Ids) -> dict[str, np.ndarray]:
        """Build an encoder-decoder example from two texts that have no special tokens yet."""
        tokenizer = self.processor.output_tokenizer
        row = concat_ids(tokenizer.decoder_start_ids, target, tokenizer.special_template.after)
        return {"inputs": self.framed(source), "decoder_inputs": row[:-1], "labels": row[1:]}

    # Losses and metrics

    def _scored_outputs(self) -> list[tuple[str, str, str]]:
        """Return (name, batch key of its labels, suffix of its metrics) for each model output."""
        keys = {name: key for head in self.heads for name, key in PREDICTIONS[head].items()}
        return [(name, key, f"_{name}" if len(keys) > 1 else "") for name, key in keys.items()]

    def counts(self, batch: Arrays) -> dict[str, int]:
        """Return the denominator of each sum from `loss`, and the number of unpadded `tokens`."""
        counts = {"tokens": sum(count_tokens(batch, name) for name in SEQUENCES)}
        for _, key, suffix in self._scored_outputs():
            counts[f"loss{suffix}"] = counts[f"acc{suffix}"] = int((batch[key] != IGNORE).sum())
        return counts

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        """Run the model, and return each loss and metric summed over the batch."""
        smoothing = getattr(self.options, "label_smoothing", 0.0) if model.training else 0.0
        scores = model(batch, smoothing)
        by_suffix = {suffix: scores[name] for name, _, suffix in self._scored_outputs()}
        sums = {f"loss{suffix}": score.loss for suffix, score in by_suffix.items()}
        return sums | {f"acc{suffix}": score.correct for suffix, score in by_suffix.items()}

    def step(
        self,
        model: ModelBase,
        micro_batches: Iterable[Batch],
        counts: Mapping[str, int],
        backward: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        """Accumulate the gradients of one optimizer step, and return the totals of `loss`.

        Override this if a micro-batch needs more than one forward and one backward pass.
        """
        totals: dict[str, Tensor] = {}
        for batch in micro_batches:
            sums = self.loss(model, batch)
            backward(mean_loss(sums, counts))
            for name, value in sums.items():
                totals[name] = value.detach() + totals.get(name, 0.0)
        return totals

    def without_collectives(self) -> AbstractContextManager[None]:
        """Return a context in which `loss` needs no other rank, although it may then be wrong."""
        return nullcontext()

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        datasets: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        """Turn the sums and counts over the validation data into the reported metrics."""
        means = {"loss": mean_loss(sums, counts)}
        means |= {name: total / max(counts[name], 1) for name, total in sums.items()}
        if self.heads == ("lm",):
            means["perplexity"] = math.exp(min(means["loss"], 700))
        return means

    def per_example_outputs(self, model: ModelBase, batch: Batch) -> Tensor:
        """Return one vector per example, for `reference_outputs` or `contrastive_metrics`."""
        raise NotImplementedError

    def contrastive_metrics(self, outputs: np.ndarray) -> dict[str, float]:
        """Compute a contrastive objective's validation metrics from all `per_example_outputs`."""
        raise NotImplementedError

    def uniform_loss(self, model: ModelBase) -> float:
        """Return the loss of uniform guessing. A run that ends well above it has diverged."""
        return sum(
            len(PREDICTIONS[head]) * math.log(model.arch.num_outputs(head)) for head in self.heads
        )


def concat_ids(*parts: Ids) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


def without_keys(example: Example, *keys: str) -> Example:
    return {key: value for key, value in example.items() if key not in keys}


def mean_loss(sums: Mapping[str, Any], counts: Mapping[str, int]) -> Any:
    """Return the loss to minimise: the total of the means whose names start with `loss`."""
    return sum(
        value / max(counts[name], 1) for name, value in sums.items() if name.startswith("loss")
    )
