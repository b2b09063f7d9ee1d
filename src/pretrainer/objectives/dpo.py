"""Direct preference optimization (Rafailov et al., 2023).

The reference is the model as the run began. It scores every pair once, before the first step, so
no second model is held.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import PositiveFloat

from pretrainer.data.sampling.collate import Arrays, Example, real_tokens
from pretrainer.objectives.base import Objective, Smoothing
from pretrainer.objectives.common.chat import OnReplies, Templated

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.store.dataset import TokenizedDataset
    from pretrainer.models.base import Batch, ModelBase

_SUMS = ("loss", "acc", "reward_chosen", "reward_rejected")


class Preferences(OnReplies):
    class Options(Smoothing, Templated):
        beta: PositiveFloat = 0.1
        """Scales the log ratios against the reference model. Higher keeps closer to it."""

    layout = "preferences"
    epochs = 1
    disables_dropout = True
    pretrained_lr_factor = 0.05
    has_reference = True

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (inputs, labels), (rejected, rejected_labels) = source[index]
        known = self.references.get(source.fingerprint)
        return {
            "inputs": inputs,
            "labels": labels,
            "pair_inputs": rejected,
            "pair_labels": rejected_labels,
            "reference": np.zeros(2, np.float32) if known is None else known[index],
        }

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        """Each chosen row is followed by its rejected one."""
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
        return {"tokens": real_tokens(batch, "inputs"), **dict.fromkeys(_SUMS, pairs)}

    def example_rows(self, model: ModelBase, batch: Batch) -> Tensor:
        return model(batch, returns="log_probs")["lm"].view(-1, 2)

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        from torch.nn.functional import softplus

        gains = self.example_rows(model, batch) - batch["reference"].view(-1, 2)
        chosen, rejected = (self.options.beta * gains).unbind(1)
        doubt = self.options.label_smoothing * model.training  # that a label is wrong
        losses = (1 - doubt) * softplus(rejected - chosen) + doubt * softplus(chosen - rejected)
        values = losses, (chosen > rejected).float(), chosen.detach(), rejected.detach()
        return {name: value.sum() for name, value in zip(_SUMS, values, strict=True)}

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        records: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        return {name: total / max(counts[name], 1) for name, total in sums.items()}

    def uniform_loss(self, model: ModelBase) -> float:
        return math.log(2)
