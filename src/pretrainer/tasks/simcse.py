"""SimCSE: contrastive training of sentence embeddings (Gao et al., 2021)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.indexes import record_sum
from pretrainer.nn.config import Pooling
from pretrainer.objectives.traits import Requirements
from pretrainer.tasks.base import MultiRowTask, is_too_long, record_ids, unit_vectors
from pretrainer.tasks.metrics import correlations
from pretrainer.tasks.prediction_files import Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements

MAX_CANDIDATES = 64  # validation ranks each pair among at most this many


class SimCse(MultiRowTask):
    """A text's positive is its paraphrase or, if it has none, itself with other dropout."""

    class Options(Section):
        temperature: float = Field(default=0.05, ge=0.01)
        """The temperature that divides the cosine similarities."""
        pooling: Pooling = "mean"
        """How the hidden states are pooled into a text's embedding."""

    layout = "similar"
    heads = ()
    requirements = Requirements(is_contrastive=True)
    defaults = replace(MultiRowTask.defaults, task_epochs=1, task_batch_size=64)
    rows_per_example = 2

    def model_requirements(self, name: str) -> ModelRequirements:
        return replace(super().model_requirements(name), needs_dropout=True)

    def reported_metrics(self, datasets: Sequence[Any]) -> tuple[str, ...]:
        if all("score" in dataset.first_places for dataset in datasets):
            return ("spearman", "pearson", "loss", "acc")
        return ("loss", "acc")

    def source(self, records: Any) -> Any:
        source = super().source(records)
        if (location := records.first_places.get("one text")) and not records.answered:
            raise UserError(
                f"{location}: a similarity needs two texts. Add the column text_b, or get each "
                "text's vector from `pretrainer embed`."
            )
        return source

    def check_training_data(self, dataset: Any) -> None:
        if {"score", "two texts"} <= dataset.first_places.keys():
            warn(
                f"training takes every pair of {dataset.name} for a paraphrase, whatever "
                "its label. Keep only such pairs, or use the task regression."
            )

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        separator, dual = 0, True  # each text is encoded on its own
        return {"truncated": record_sum(dataset, is_too_long, self.room, separator, dual)}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        texts = source[index].texts
        return self.concat_rows([self.encode_row(texts[0]), self.encode_row(texts[-1])])

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Return the normalised embeddings, as (batch, 2, hidden size), and the logit scale."""
        vectors = unit_vectors(model, batch, self.options.pooling)
        return vectors.unflatten(0, (-1, 2)), vectors.new_full((1,), 1 / self.options.temperature)

    def step(
        self,
        model: ModelBase,
        micro_batches: Iterable[Batch],
        counts: Mapping[str, int],
        backward: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        from pretrainer.nn.contrastive_loss import contrastive_step

        encode = partial(self.logits, model)
        batches = list(micro_batches)
        return contrastive_step(encode, batches, counts["loss"], backward, both_ways=False)

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return {}  # `compute_metrics` computes the loss, so that batch size does not affect it

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        return logits[0].tolist()

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        predictions = [
            record_ids(facts) | {"label": float(np.dot(*pair)), "truth": facts.get("score")}
            for facts, (pair,) in source.by_record(outputs)
        ]
        if not source.dataset.answered:
            return predictions
        for start in range(0, len(predictions), MAX_CANDIDATES):
            first, second = np.array(outputs[start : start + MAX_CANDIDATES]).swapaxes(0, 1)
            logits = first @ second.T / self.options.temperature
            losses = np.logaddexp.reduce(logits, axis=1) - logits.diagonal()
            for n, prediction in enumerate(predictions[start : start + MAX_CANDIDATES]):
                prediction |= {"loss": float(losses[n]), "acc": bool(logits[n].argmax() == n)}
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        scores = {
            key: float(np.mean([prediction[key] for prediction in predictions]))
            for key in ("loss", "acc")
        }
        scored = [prediction for prediction in predictions if prediction["truth"] is not None]
        pairs = [(prediction["label"], prediction["truth"]) for prediction in scored]
        return scores | (correlations(*zip(*pairs, strict=True)) if pairs else {})
