"""What the trainer asks of an objective.

Batches are NumPy arrays until the trainer moves them, so `prepare` and `preview` need no torch.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.chunks import TokenChunks
from pretrainer.data.sampling.collate import SEQUENCES, Arrays, Example, collate, real_tokens
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import IGNORE, PREDICTIONS, Encoder, Head, Modality, Visibility
from pretrainer.tokenization.train import FRAME_ROLES

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.config import DataConfig, Layout
    from pretrainer.data.store.dataset import TokenizedDataset
    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.tokenization.tokenizer import Tokenizer

Ids = np.ndarray | Sequence[int]
FEW_LONG = 0.02  # the share of records that may be skipped for their length, without being asked
LONGEST_NEEDED = 2**15
LONGEST_AUTO = 512  # tokens, for every objective but causal language modelling
_DECLARED = (
    "heads",
    "decoder",
    "dual_encoder",
    "family",
    "encoder",
    "dropout",
    "disables_dropout",
    "modality",
)


class Source(Protocol):
    """Records by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Smoothing(Section):
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The probability that the other answers share. Under `dpo`, the chance that a label is
    wrong."""


def concat_ids(*parts: Ids) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


def fitting_length(lengths: Sequence[np.ndarray], usual_limit: int) -> int:
    """Return a power of two that fits all records, or nearly all if that passes `usual_limit`."""
    longest = max((int(part.max()) for part in lengths), default=2)
    most = max((int(np.quantile(x, 1 - FEW_LONG / 2, method="higher")) for x in lengths), default=2)
    needed = min(longest, max(usual_limit, min(most, LONGEST_NEEDED)))
    return 1 << (needed - 1).bit_length()


class Objective(ABC):
    """Turns records into examples, and batches into named sums. Only `example` is required.

    A loss or a metric is a sum from `loss` and a count from `counts`, under one name. The counts
    of a whole update are known before its first backward pass, so splitting it changes nothing.
    The names that start with `loss` are averaged, added up and minimised.
    """

    Options: ClassVar[type[Section]] = Section
    layout: ClassVar[Layout] = "documents"
    heads: ClassVar[tuple[Head, ...]] = ("lm",)
    decoder: ClassVar[bool] = False
    special_tokens: ClassVar[tuple[str, ...]] = ("eos",)  # roles, such as "mask" or "sentinel"
    adds_special_tokens: ClassVar[bool] = (
        True  # whether inputs stand between an opening and a closing token
    )
    dual_encoder: ClassVar[bool] = False  # whether it gives `pair_inputs` to a dual model
    disables_dropout: ClassVar[bool] = False  # whether a loaded model's dropout is turned off
    has_reference: ClassVar[bool] = False  # whether it compares with the model as the run began
    modality: ClassVar[Modality] = "text"  # of which an image's codes are a part
    needs_image_tokenizer: ClassVar[bool] = False  # whether it needs an image tokenizer
    keeps_aspect_ratio: ClassVar[bool] = (
        False  # whether an image is cut to a square, and not stretched
    )
    is_contrastive: ClassVar[bool] = False  # whether an example's loss depends on the others
    keeps_records_whole: ClassVar[bool] = False  # whether `data.long_records` applies
    is_task: ClassVar[bool] = False  # whether it is a Task
    rows = 1  # the most that an example takes in a batch
    kept_by_model: ClassVar[tuple[str, ...]] = ()  # options whose effect the export holds

    # What `auto` means:
    family: ClassVar[str] = "nanochat"
    encoder: ClassVar[Encoder] = "transformer"
    mask: ClassVar[Visibility | None] = None
    dropout: ClassVar[float] = 0.0
    epochs: ClassVar[int] = 4  # for how many repeated text is nearly as good as new
    pretrained_lr_factor: ClassVar[float] = 1.0  # times the usual one for a loaded model

    def __init__(
        self, options: Any, tokenizer: Tokenizer, seq_len: int, data: DataConfig, dual: bool = False
    ) -> None:
        self.options, self.tokenizer, self.seq_len = options, tokenizer, seq_len
        self.data, self.dual = data, dual
        self.references: dict[str, np.ndarray] = {}  # a row for each example, by its records
        self.frame = tokenizer.frame
        self.room = (
            seq_len - (len(self.frame.before) + len(self.frame.after)) * self.adds_special_tokens
        )
        if self.adds_special_tokens and self.room - len(self.frame.between) < 2:
            raise UserError(
                f"data.seq_len: {seq_len} leaves no room for text beside the special tokens. "
                f"Set it to {seq_len - self.room + len(self.frame.between) + 2} or more."
            )

    @classmethod
    def roles(cls) -> list[str]:
        """The special tokens of a tokenizer that is trained for this objective."""
        # With no opening token, `transformers` makes our decoder's input from `labels`, as for T5.
        frame = set(FRAME_ROLES * cls.adds_special_tokens) - ({"cls"} if cls.decoder else set())
        return sorted({*cls.special_tokens, *frame})

    @classmethod
    def fitted(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer as this objective uses it, and as it is exported."""
        return tokenizer.framed() if cls.adds_special_tokens else tokenizer

    @classmethod
    def resolve(
        cls, options: Any, records: Sequence[TokenizedDataset], known: Sequence[str]
    ) -> Any:
        """Complete the options from the training data, and from a loaded model's `known` labels.

        `prepare` calls it too, so refuse here the data that can serve at no length.
        """
        return options

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        """`usual` is what a causal language model of this size gets."""
        return min(usual // 2, LONGEST_AUTO)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes of a `cls` head."""
        return ()

    @property
    def fixed_length(self) -> bool:
        """Whether every training example has the same length."""
        return False

    @property
    def isolates(self) -> bool:
        """Whether examples have `documents`, which must not see each other."""
        return False

    @property
    def truncates(self) -> bool:
        """Whether a conversation or a pair that is too long is cut, and not skipped."""
        return self.data.long_records == "truncate" or self.data.version == 1

    def widths(self) -> dict[str, int]:
        """The most tokens that each of an example's sequences can have."""
        return dict.fromkeys(SEQUENCES, self.seq_len)

    @classmethod
    def declared(
        cls, name: str, vocab_size: int, positions: int, labels: tuple[str, ...]
    ) -> ModelRequirements:
        """Say what a model must have to be trained on this objective, registered as `name`."""
        mask = cls.mask or ("fully_visible" if {"mlm", "sp"} & set(cls.heads) else None)
        given = {key: getattr(cls, key) for key in _DECLARED}
        return ModelRequirements(name, vocab_size, positions, labels=labels, mask=mask, **given)

    def needs(self, name: str) -> ModelRequirements:
        """Add to that what the data and the options ask."""
        side, positions = self.tokenizer.target, max(self.seq_len, *self.widths().values())
        pads = "cls" in self.heads and self.frame.after[-1:] == [self.tokenizer.special.get("pad")]
        return replace(
            self.declared(name, self.tokenizer.size, positions, self.labels),
            target_vocab_size=None if side is self.tokenizer else side.size,
            isolated=self.isolates,
            export_blocker="a closing token that is also padding" if pads else None,
            token_ids=self.tokenizer.config_ids,
        )

    def source(self, records: TokenizedDataset) -> Source:
        """Return what `example` reads: by default, each document in pieces that fit."""
        return self.pieces(records, self.room)

    def pieces(self, records: TokenizedDataset, length: int) -> Source:
        return TokenChunks(records.texts, length)

    def validation_source(self, records: TokenizedDataset) -> Source:
        return self.source(records)

    def check(self, records: TokenizedDataset) -> None:  # noqa: B027
        """Refuse a training corpus that cannot teach this objective."""

    def review(self, records: TokenizedDataset) -> list[str]:
        """Return warnings about training or held-out records, before they are used."""
        return []

    def first_bias(self, records: Sequence[TokenizedDataset]) -> np.ndarray | None:
        """Return what the bias of a task's new scorer is to start at, given the training records.

        From zero, a short run would be spent on learning how the answers are spread.
        """
        return None

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        """Count the records that are `skipped`, `truncated` or `windowed` at this length."""
        return {}

    @abstractmethod
    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        """Make one example. `rng` is the only randomness that it may use."""

    def completed(self, ready: Example, rng: np.random.Generator) -> Example:
        """Add to a ready-made example the noise that it does not have yet."""
        return ready

    def framed(self, ids: Ids) -> np.ndarray:
        return concat_ids(self.frame.before, ids, self.frame.after)

    def framed_pair(self, first: Ids, second: Ids) -> dict[str, np.ndarray]:
        before, between, after = self.frame
        inputs = concat_ids(before, first, between, second, after)
        segments = np.arange(len(inputs)) >= len(before) + len(first) + len(between)
        return {"inputs": inputs, "segments": segments.astype(np.int64)}

    def source_to_target(self, source: Ids, target: Ids) -> dict[str, np.ndarray]:
        """Return an encoder-decoder's example. Both sides come without special tokens."""
        side = self.tokenizer.target
        row = concat_ids(side.decoder_opening, target, side.frame.after)
        return {"inputs": self.framed(source), "decoder_inputs": row[:-1], "labels": row[1:]}

    def prompt(self, example: Example) -> list[int] | None:
        """Return what the report asks the trained model to go on from, if it writes text."""
        return list(map(int, example["inputs"])) if self.decoder else None

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        """If `fixed`, every batch must have the same shape."""
        return collate(examples, self.widths() if fixed and not self.fixed_length else None)

    def _predictions(self) -> list[tuple[str, str, str]]:
        """Each prediction's name, the key of its labels, and the suffix of its metrics."""
        keys = {name: key for head in self.heads for name, key in PREDICTIONS[head].items()}
        return [(name, key, f"_{name}" * (len(keys) > 1)) for name, key in keys.items()]

    def counts(self, batch: Arrays) -> dict[str, int]:
        """Return the count behind each of `loss`'s sums, and under `tokens` the unpadded input."""
        counts = {"tokens": sum(real_tokens(batch, name) for name in SEQUENCES)}
        for _, key, suffix in self._predictions():
            counts[f"loss{suffix}"] = counts[f"acc{suffix}"] = int((batch[key] != IGNORE).sum())
        return counts

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        scores = model(batch, getattr(self.options, "label_smoothing", 0.0) * model.training)
        sums = {f"loss{end}": scores[name].loss for name, _, end in self._predictions()}
        return sums | {f"acc{end}": scores[name].correct for name, _, end in self._predictions()}

    def example_rows(self, model: ModelBase, batch: Batch) -> Tensor:
        """Return a row of numbers for each example, to be kept in `references` or `compared`."""
        raise NotImplementedError

    def compared(self, rows: np.ndarray) -> dict[str, float]:
        """Return the held-out metrics of an objective that `compares`, from every example's row."""
        raise NotImplementedError

    def step(
        self,
        model: ModelBase,
        micro_batches: Iterable[Batch],
        counts: Mapping[str, int],
        backward: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        """Accumulate the gradient of one update and return its sums. Override for more passes."""
        totals: dict[str, Tensor] = {}
        for batch in micro_batches:
            sums = self.loss(model, batch)
            backward(mean_loss(sums, counts))
            for name, value in sums.items():
                totals[name] = value.detach() + totals.get(name, 0.0)
        return totals

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        records: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        """Turn the sums over held-out data into what users read."""
        means = {"loss": mean_loss(sums, counts)}
        means |= {name: total / max(counts[name], 1) for name, total in sums.items()}
        if self.heads == ("lm",):
            means["perplexity"] = math.exp(min(means["loss"], 700))
        return means

    def uniform_loss(self, model: ModelBase) -> float:
        """The loss of a model that finds every answer equally likely."""
        return sum(len(PREDICTIONS[x]) * math.log(model.arch.num_outputs(x)) for x in self.heads)


def mean_loss(sums: Mapping[str, Any], counts: Mapping[str, int]) -> Any:
    return sum(value / max(counts[name], 1) for name, value in sums.items() if name[:4] == "loss")
