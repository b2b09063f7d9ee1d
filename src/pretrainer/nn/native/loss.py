"""The C kernels for the cross-entropy and the distillation loss of a chunk of logits."""

import torch
from torch import Tensor

from pretrainer.nn.config import IGNORE
from pretrainer.nn.native.library import call


def _checked_labels(labels: Tensor, classes: int) -> Tensor:
    if ((labels >= classes) | ((labels < 0) & (labels != IGNORE))).any():
        raise IndexError(f"a label is not one of the {classes} classes")
    return labels.long().contiguous()


def cross_entropy_with_grad(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the number of correct rows and the gradient, which overwrites `logits`."""
    labels = _checked_labels(labels, logits.shape[1])
    logits = logits.contiguous()
    bias = None if bias is None else bias.float()
    results = torch.empty(len(logits), 2, dtype=torch.float32)
    options = float(cap or 0), float(smoothing)
    call("cross_entropy", logits.dtype, logits, bias, labels, *options, results)
    loss, hits = results.sum(0)
    return loss, hits, logits


def distillation_with_grad(
    logits: Tensor,
    bias: Tensor | None,
    cap: float | None,
    teacher_logits: Tensor,
    teacher_bias: Tensor | None,
    teacher_cap: float | None,
    labels: Tensor,
    temperature: float,
    label_weight: float,
) -> tuple[Tensor, Tensor]:
    """Return the (correct, cross-entropy, KL) sums and the gradient, which overwrites `logits`."""
    labels = _checked_labels(labels, logits.shape[1])
    if len(teacher_logits) != len(logits) or teacher_logits.shape[1] > logits.shape[1]:
        raise ValueError("the teacher needs the student's rows, and at most its classes")
    logits, teacher_logits = logits.contiguous(), teacher_logits.to(logits.dtype).contiguous()
    bias, teacher_bias = (None if x is None else x.float() for x in (bias, teacher_bias))
    student = logits, bias, float(cap or 0)
    teacher = teacher_logits, teacher_bias, float(teacher_cap or 0)
    results = torch.empty(len(logits), 3, dtype=torch.float32)
    options = float(temperature), float(label_weight)
    call("distillation", logits.dtype, *student, *teacher, labels, *options, results)
    return results.sum(0), logits
