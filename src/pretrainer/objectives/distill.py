"""Distillation: learn a teacher's distribution over the next token (Hinton et al., 2015)."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from pretrainer.core.config import Location
from pretrainer.data.sampling.collate import Arrays
from pretrainer.objectives.lm import LanguageModeling, WindowOptions

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.teacher import Teacher


class Distillation(LanguageModeling):
    """Trains on the examples of `lm`, against a teacher. Validation is that of `lm`."""

    class Options(WindowOptions):
        teacher: Location | None = None
        """The causal language model to learn from: a run, a model folder or a Hub name, with the
        student's vocabulary. On a resume, it may have moved but not changed."""
        temperature: float = Field(default=1.0, ge=0.05, le=100)
        """The number that divides both models' logits before they are compared."""
        label_weight: float = Field(default=0.1, ge=0, lt=1)
        """The weight of the cross-entropy on the true tokens. The teacher gets the rest."""

    requirements = replace(LanguageModeling.requirements, has_teacher=True)
    options_stored_in_model = ("teacher",)
    teacher: Teacher  # which the trainer loads

    def without_collectives(self) -> AbstractContextManager[None]:
        return self.teacher.without_collectives()

    def counts(self, batch: Arrays) -> dict[str, int]:
        counts = super().counts(batch)
        return counts | dict.fromkeys(("cross_entropy", "kl"), counts["loss"])

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        from pretrainer.nn.distillation_loss import SoftTargets

        if not model.training:
            return super().loss(model, batch)
        options = self.options
        targets = SoftTargets(self.teacher.logits(batch), options.temperature, options.label_weight)
        loss, correct, cross_entropy, kl = model(batch, targets=targets)["lm"]
        return {"loss": loss, "acc": correct, "cross_entropy": cross_entropy, "kl": kl}
