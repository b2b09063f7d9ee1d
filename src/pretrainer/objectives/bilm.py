"""Two language models, one reading each way, with one output matrix (Peters et al., 2018)."""

from typing import Any

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Objective, concat_ids


class BidirectionalModeling(Objective):
    heads = ("bilm",)
    adds_special_tokens = False
    encoder = "bilstm"

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        start, stop, first, end = source.span(index)
        # A piece cut from a document's middle has its real neighbours as the outer targets.
        ids = source.store.read(max(start - 1, first), min(stop + 1, end))
        opening: Any = [self.tokenizer.start_id] * (start == first)
        closing: Any = [self.tokenizer.end_id] * (stop == end)
        row = concat_ids(opening, ids, closing)
        return {"inputs": row[1:-1], "labels": row[2:], "backward_labels": row[:-2]}
