"""Cross-entropy of a chunk of logits."""

import torch
from torch import Tensor

from pretrainer.nn.config import IGNORE
from pretrainer.nn.native.library import call


def score_and_slope(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the hits, and the gradient, which takes the place of `logits`."""
    if ((labels >= logits.shape[1]) | ((labels < 0) & (labels != IGNORE))).any():
        raise IndexError(f"a label is not one of the {logits.shape[1]} classes")
    logits, bias = logits.contiguous(), None if bias is None else bias.float()
    results = torch.empty(len(logits), 2, dtype=torch.float32)
    rule = float(cap or 0), float(smoothing)
    call("cross_entropy", logits.dtype, logits, bias, labels.long().contiguous(), *rule, results)
    loss, hits = results.sum(0)
    return loss, hits, logits
