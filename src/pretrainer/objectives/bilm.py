"""ELMo: a forward and a backward language model that share an output head (Peters et al., 2018)."""

from typing import Any

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Objective, concat_ids
from pretrainer.objectives.traits import Defaults, Requirements


class BidirectionalModeling(Objective):
    heads = ("bilm",)
    family = "plain"
    requirements = Requirements(adds_special_tokens=False)
    defaults = Defaults(encoder="bilstm")

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        start, stop, document_start, document_end = source.span(index)
        # A chunk from the middle of a document has its real neighbours as the outer targets.
        ids = source.store.read(max(start - 1, document_start), min(stop + 1, document_end))
        opening: Any = [self.tokenizer.start_id] if start == document_start else []
        closing: Any = [self.tokenizer.end_id] if stop == document_end else []
        row = concat_ids(opening, ids, closing)
        return {"inputs": row[1:-1], "labels": row[2:], "backward_labels": row[:-2]}
