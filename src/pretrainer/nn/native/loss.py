"""The C kernel for the cross-entropy of a chunk of logits."""

import torch
from torch import Tensor

from pretrainer.nn.config import IGNORE
from pretrainer.nn.native.library import call


def cross_entropy_with_grad(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the number of correct rows and the gradient, which overwrites `logits`."""
    if ((labels >= logits.shape[1]) | ((labels < 0) & (labels != IGNORE))).any():
        raise IndexError(f"a label is not one of the {logits.shape[1]} classes")
    logits = logits.contiguous()
    bias = None if bias is None else bias.float()
    labels = labels.long().contiguous()
    results = torch.empty(len(logits), 2, dtype=torch.float32)
    options = float(cap or 0), float(smoothing)
    call("cross_entropy", logits.dtype, logits, bias, labels, *options, results)
    loss, hits = results.sum(0)
    return loss, hits, logits
