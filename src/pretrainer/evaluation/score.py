"""An objective's metrics on held-out data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.stored import Records
from pretrainer.models.model import Model
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import to_device


@torch.no_grad()
def score(
    model: Model,
    objective: Objective,
    records: Sequence[Records],
    batch_size: int,
    most_tokens: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Score every example once or, given `most_tokens`, a fixed and evenly spaced part of them.

    Each example has the same noise every time. `progress` counts from 0 to 1.
    """
    sources = [objective.held_out_source(part) for part in records]
    available = sum(part.tokens for part in records)
    stride = -(-available // most_tokens) if most_tokens else 1
    picks = [(source, index) for source in sources for index in range(0, len(source), stride)]
    sums: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    with model.evaluating():
        for start in range(0, len(picks), batch_size):
            examples = [
                objective.example(source, index, np.random.default_rng(index))
                for source, index in picks[start : start + batch_size]
            ]
            batch = objective.collate(examples)
            counts.update(objective.counts(batch))
            for name, value in objective.loss(model, to_device(batch, model.device)).items():
                sums[name] = sums.get(name, 0.0) + value.item()
            if progress:
                progress.update(start / len(picks))
    return objective.metrics(sums, counts, records) | {"tokens": counts["tokens"]}
