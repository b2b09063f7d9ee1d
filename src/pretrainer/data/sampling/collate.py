"""Pads examples into a batch, and records which positions hold real tokens and labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pretrainer.nn.config import IGNORE

Arrays = dict[str, np.ndarray]
Example = Mapping[str, Any]
SEQUENCES = ("inputs", "decoder_inputs", "pair_inputs")
TOKEN_LABELS = ("labels", "backward_labels", "pair_labels")
UNPAD_BELOW = 0.92  # if a smaller share of the positions is in use, the model skips the rest


def _aligned_with(name: str, example: Example) -> str:
    """Return the name of the input sequence whose length the field `name` shares."""
    if name in SEQUENCES:
        return name
    return "decoder_inputs" if name in TOKEN_LABELS and "decoder_inputs" in example else "inputs"


def _document_limits(documents: np.ndarray) -> np.ndarray:
    """Return an empty array of shape (number of documents, greatest length, 0).

    The host can read a shape without waiting for the GPU that the batch has moved to.
    """
    is_start = np.ones(documents.shape, bool)
    is_start[:, 1:] = documents[:, 1:] != documents[:, :-1]
    lengths = np.diff(np.flatnonzero(is_start), append=documents.size)
    return np.empty((len(lengths), lengths.max(initial=0), 0), np.int64)


def collate(examples: Sequence[Example], widths: Mapping[str, int] | None = None) -> Arrays:
    """Stack examples, padding on the right to the longest one or to `widths`.

    Compiled models need the fixed shapes that `widths` gives. `NAME.lengths` and `NAME.indices` are
    computed here on the CPU, so that the model needs no GPU synchronization to find them.
    """
    batch: Arrays = {}
    for name, first in examples[0].items():
        values = [example[name] for example in examples]
        is_integer = name in (*SEQUENCES, *TOKEN_LABELS) or np.asarray(first).dtype.kind != "f"
        dtype = np.int64 if is_integer else np.float32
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
        if skippable and real.mean() < UNPAD_BELOW:
            batch[f"{name}.indices"] = np.flatnonzero(real)
        if name == "documents":
            batch["documents.limits"] = _document_limits(batch[name])
    return batch


def count_tokens(batch: Arrays, name: str) -> int:
    """Count the tokens of the sequence `name` in a batch, without padding."""
    if name not in batch:
        return 0
    return int(batch[f"{name}.lengths"].sum() if f"{name}.lengths" in batch else batch[name].size)
