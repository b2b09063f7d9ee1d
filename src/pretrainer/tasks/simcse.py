"""Vectors by which a text finds its paraphrase, or itself under dropout (Gao et al., 2021)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import Pooling
from pretrainer.tasks.base import Answer, SeveralRows, about
from pretrainer.tasks.metrics import correlations

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements

POOL = 64  # held-out pairs among which each seeks its own


class SimCse(SeveralRows):
    class Options(Section):
        temperature: float = Field(default=0.05, ge=0.01)
        """Divides the cosines."""
        pooling: Pooling = "mean"
        """Which states make a text's vector."""

    layout = "similar"
    heads = ()
    is_contrastive = True
    rows = 2
    tuning_epochs, tuning_batch = 1, 64

    def needs(self, name: str) -> ModelRequirements:
        return replace(super().needs(name), noisy=True)

    def measured(self, parts: Sequence[Any]) -> tuple[str, ...]:
        scored = all("score" in part.firsts for part in parts)
        return (*("spearman", "pearson") * scored, "loss", "acc")

    def source(self, records: Any) -> Any:
        source = super().source(records)
        if (lone := records.firsts.get("one text")) and not records.answered:
            raise UserError(
                f"{lone}: a similarity needs two texts. Add the column text_b, or get each text's "
                "vector from `pretrainer embed`."
            )
        return source

    def check(self, records: Any) -> None:
        if {"score", "two texts"} <= records.firsts.keys():
            notice(
                f"Warning: training takes every pair of {records.name} for a paraphrase, whatever "
                "its label. Keep only such pairs, or use the task regression."
            )

    def truncation_counts(self, records: Any) -> dict[str, int]:
        longest = np.maximum(records.lengths(0), records.lengths(1))
        return {"truncated": int((longest > self.room).sum())}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        pieces = source[index].pieces
        return self.end_to_end([self.row(pieces[0]), self.row(pieces[-1])])

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Return the vectors, (batch, 2, width), and the scale."""
        from torch.nn.functional import normalize

        from pretrainer.models.model import sequence_batch
        from pretrainer.nn.heads import pool

        states = model(batch, returns="states")["states"]
        vectors = normalize(pool(states, sequence_batch(batch), self.options.pooling).float())
        return vectors.unflatten(0, (-1, 2)), vectors.new_full((1,), 1 / self.options.temperature)

    def step(
        self,
        model: ModelBase,
        micro_batches: Iterable[Batch],
        counts: Mapping[str, int],
        backward: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        from pretrainer.nn.contrastive_loss import contrastive_step

        encode, batches = partial(self.logits, model), list(micro_batches)
        return contrastive_step(encode, batches, counts["loss"], backward, both_ways=False)

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return {}  # `measure` has the loss, which must not depend on the batches

    def outputs(self, logits: Any, batch: Batch) -> list[Any]:
        return logits[0].tolist()

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        found = [
            about(facts) | {"label": float(np.dot(*own[0])), "truth": facts.get("score")}
            for facts, own in source.by_record(outputs)
        ]
        for start in range(0, len(found) * source.records.answered, POOL):
            first, second = np.array(outputs[start : start + POOL]).swapaxes(0, 1)
            logits = first @ second.T / self.options.temperature
            losses = np.logaddexp.reduce(logits, axis=1) - logits.diagonal()
            for n, answer in enumerate(found[start : start + POOL]):
                answer |= {"loss": float(losses[n]), "acc": bool(logits[n].argmax() == n)}
        return found

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        scores = {
            key: float(np.mean([answer[key] for answer in answers])) for key in ("loss", "acc")
        }
        pairs = [(x["label"], x["truth"]) for x in answers if x["truth"] is not None]
        return scores | (correlations(*zip(*pairs, strict=True)) if pairs else {})
