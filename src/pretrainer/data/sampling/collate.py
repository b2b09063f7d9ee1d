"""Stacking examples into a batch, and noting where its real and its scored positions are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pretrainer.nn.config import IGNORE

Arrays = dict[str, np.ndarray]
Example = Mapping[str, Any]
SEQUENCES = ("inputs", "decoder_inputs", "pair_inputs")
TOKEN_LABELS = ("labels", "backward_labels", "pair_labels")
WORTH_SKIPPING = 0.92  # below this share of useful positions, the others are not computed


def _aligned_with(name: str, example: Example) -> str:
    if name in SEQUENCES:
        return name
    return "decoder_inputs" if name in TOKEN_LABELS and "decoder_inputs" in example else "inputs"


def collate(examples: Sequence[Example], widths: Mapping[str, int] | None = None) -> Arrays:
    """Pad on the right: to the longest, or to `widths`, since compiled code needs one shape.

    The places are found here, on the host, so that a GPU is never waited for.
    """
    batch: Arrays = {}
    for name, first in examples[0].items():
        values = [example[name] for example in examples]
        ids = name in (*SEQUENCES, *TOKEN_LABELS) or np.asarray(first).dtype.kind != "f"
        dtype = np.int64 if ids else np.float32
        if np.ndim(first) == 0:
            batch[name] = np.array(values, dtype)
            continue
        lengths = np.array([len(value) for value in values])
        width = widths[_aligned_with(name, examples[0])] if widths else lengths.max()
        real = np.arange(width) < lengths[:, None]
        batch[name] = np.full(real.shape, IGNORE if name in TOKEN_LABELS else 0, dtype)
        batch[name][real] = np.concatenate(values)
        if name in SEQUENCES and (widths or not real.all()):
            batch[f"{name}.lengths"] = lengths
        if name in TOKEN_LABELS:
            real = batch[name] != IGNORE
        skippable = name in TOKEN_LABELS or (name in SEQUENCES and not widths)
        if skippable and real.mean() < WORTH_SKIPPING:
            batch[f"{name}.indices"] = np.flatnonzero(real)
    return batch


def real_tokens(batch: Arrays, name: str) -> int:
    if name not in batch:
        return 0
    return int(batch[f"{name}.lengths"].sum() if f"{name}.lengths" in batch else batch[name].size)
