"""What the trainer asks of an objective.

Batches are NumPy arrays until the trainer moves them, so `prepare` and `preview` need no torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pretrainer.core.config import Section

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from pretrainer.data.config import DataConfig
    from pretrainer.data.shards import TokenStore
    from pretrainer.models.model import Model
    from pretrainer.tokenization.tokenizer import Tokenizer

    Arrays = dict[str, np.ndarray]
    Batch = Mapping[str, Tensor]


class Source(Protocol):
    """Records by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Objective(ABC):
    """Turns records into batches, and batches into named sums.

    A loss or a metric is a sum from `loss` and a count from `counts`, under one name. The counts
    of a whole update are known before its first backward pass, so splitting it changes nothing.
    The names that start with `loss` are averaged, added up and minimised.
    """

    Options: ClassVar[type[Section]] = Section
    special_tokens: ClassVar[tuple[str, ...]] = ()  # roles, such as "eos" or "mask"
    family: ClassVar[str]  # what `model.family=auto` means

    def __init__(
        self, options: Section, tokenizer: Tokenizer, seq_len: int, data: DataConfig
    ) -> None:
        self.options, self.tokenizer, self.seq_len, self.data = options, tokenizer, seq_len, data

    @abstractmethod
    def source(self, store: TokenStore, name: str) -> Source:
        """Return the records to train on, or refuse a corpus `name` that has too few."""

    @abstractmethod
    def held_out_source(self, store: TokenStore) -> Source:
        """Return the records to score."""

    @abstractmethod
    def example(self, source: Source, index: int, rng: np.random.Generator) -> Arrays:
        """Make one example. `rng` is the only randomness that it may use."""

    @abstractmethod
    def collate(self, examples: Sequence[Arrays]) -> Arrays: ...

    @abstractmethod
    def counts(self, batch: Arrays) -> dict[str, int]:
        """Return the count behind each of `loss`'s sums, and under `tokens` the unpadded input."""

    @abstractmethod
    def loss(self, model: Model, batch: Batch) -> dict[str, Tensor]: ...

    @abstractmethod
    def preview(self, example: Arrays) -> dict[str, list[int]]:
        """Return `inputs` and, aligned with them, `labels`: IGNORE where nothing is scored."""

    def step(
        self,
        model: Model,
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
        self, sums: Mapping[str, float], counts: Mapping[str, int], stores: Sequence[TokenStore]
    ) -> dict[str, float]:
        """Turn the sums over held-out data into what users read."""
        means = {name: total / max(counts[name], 1) for name, total in sums.items()}
        return means | {"loss": mean_loss(sums, counts)}

    def samples(
        self, continue_texts: Callable[[list[str]], list[str]], store: TokenStore
    ) -> list[dict[str, str]]:
        """Return what the report shows of the trained model, as `prompt` and `continuation`."""
        return []


def mean_loss(sums: Mapping[str, Any], counts: Mapping[str, int]) -> Any:
    return sum(value / max(counts[name], 1) for name, value in sums.items() if name[:4] == "loss")
