"""Direct preference optimization (Rafailov et al., 2023).

The reference is the model at step 0. It scores every pair once, before training, so no second model
is kept in memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import PositiveFloat

from pretrainer.data.sampling.collate import Arrays, Example, count_tokens
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.chat import ChatObjective, TemplateOptions
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.objectives.traits import Defaults

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.store.dataset import TokenizedDataset
    from pretrainer.models.base import Batch, ModelBase

_SUMS = ("loss", "acc", "reward_chosen", "reward_rejected")


class Preferences(ChatObjective):
    class Options(SmoothingOptions, TemplateOptions):
        beta: PositiveFloat = 0.1
        """The DPO beta, which scales the log-ratios. A higher value stays closer to the reference
        model."""

    layout = "preferences"
    epochs = 1
    requirements = replace(ChatObjective.requirements, disables_dropout=True, has_reference=True)
    defaults = Defaults(pretrained_lr_factor=0.05)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (inputs, labels), (rejected, rejected_labels) = source[index]
        reference = self.reference_outputs.get(source.fingerprint)
        return {
            "inputs": inputs,
            "labels": labels,
            "pair_inputs": rejected,
            "pair_labels": rejected_labels,
            "reference": np.zeros(2, np.float32) if reference is None else reference[index],
        }

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        """Build a batch in which each chosen row is followed by its rejected row."""
        rows = [
            {
                "inputs": example[f"{side}inputs"],
                "labels": example[f"{side}labels"],
                "reference": example["reference"][number],
            }
            for example in examples
            for number, side in enumerate(("", "pair_"))
        ]
        return Objective.collate(self, rows, fixed)

    def counts(self, batch: Arrays) -> dict[str, int]:
        pairs = len(batch["inputs"]) // 2
        return {"tokens": count_tokens(batch, "inputs"), **dict.fromkeys(_SUMS, pairs)}

    def per_example_outputs(self, model: ModelBase, batch: Batch) -> Tensor:
        """Return the log-probabilities of the chosen and the rejected reply, as (pairs, 2)."""
        return model(batch, returns="log_probs")["lm"].view(-1, 2)

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        from torch.nn.functional import softplus

        log_ratios = self.per_example_outputs(model, batch) - batch["reference"].view(-1, 2)
        chosen, rejected = (self.options.beta * log_ratios).unbind(1)
        smoothing = self.options.label_smoothing if model.training else 0.0
        losses = (1 - smoothing) * softplus(rejected - chosen) + smoothing * softplus(
            chosen - rejected
        )
        values = losses, (chosen > rejected).float(), chosen.detach(), rejected.detach()
        return {name: value.sum() for name, value in zip(_SUMS, values, strict=True)}

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        datasets: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        return {name: total / max(counts[name], 1) for name, total in sums.items()}

    def uniform_loss(self, model: ModelBase) -> float:
        return math.log(2)
