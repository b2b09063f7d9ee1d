"""The loss against a teacher's distribution, in chunks, so that neither model's logits exist whole.

With the temperature T and the weight w of the labels, a token's loss is
w * cross_entropy + (1 - w) * T^2 * KL(softmax(teacher / T) || softmax(student / T)).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.kernels import c_distillation, use_c_kernel
from pretrainer.nn.linear import matmul_dtype, raw_matmul
from pretrainer.nn.loss import ChunkedCrossEntropy, cap_logits, chunk_rows, forward_in_chunks


@dataclass(frozen=True)
class LazyLogits:
    """The logits `cap_logits(hidden @ weight.T + bias, cap)`, before they are computed."""

    hidden: Tensor  # (rows, features)
    weight: Tensor
    bias: Tensor | None
    cap: float | None


@dataclass(frozen=True)
class SoftTargets:
    """A teacher's logits for each scored row, and how a student learns from them.

    The student may have more classes than the teacher. Their target probability is zero.
    """

    logits: LazyLogits
    temperature: float
    label_weight: float


class DistillationScore(NamedTuple):
    """Sums over the rows whose label is not IGNORE. Only `loss` has a gradient."""

    loss: Tensor
    correct: Tensor
    cross_entropy: Tensor
    kl: Tensor  # at the temperature, and not multiplied by its square


def _scores(logits: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    return cap_logits(logits.float() if bias is None else logits.float() + bias, cap)


def _chunk_loss(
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
    """Return a chunk's (correct, cross-entropy, KL) sums, and the gradient of its logits."""
    scores = _scores(logits, bias, cap)
    scored = (labels != IGNORE)[:, None]
    targets = labels.clamp(min=0)[:, None]
    true_score = scores.gather(1, targets)
    correct = true_score > scores.scatter(1, targets, -torch.inf).amax(1, keepdim=True)
    log_probs = scores.log_softmax(1)
    cross_entropy = -log_probs.gather(1, targets)

    classes = teacher_logits.shape[1]
    soft = log_probs if temperature == 1 else (scores / temperature).log_softmax(1)
    teacher = (_scores(teacher_logits, teacher_bias, teacher_cap) / temperature).log_softmax(1)
    teacher_probs = teacher.exp()
    kl = teacher.sub_(soft[:, :classes]).mul_(teacher_probs).sum(1, keepdim=True)
    del teacher

    soft_weight = (1 - label_weight) * temperature
    grad = log_probs.exp_()
    if temperature != 1:  # at 1, the two weights of the same probabilities add up to 1
        grad.mul_(label_weight).add_(soft.exp_(), alpha=soft_weight)
    grad.sub_(F.pad(teacher_probs, (0, grad.shape[1] - classes)), alpha=soft_weight)
    grad.scatter_(1, targets, grad.gather(1, targets) - label_weight)
    if cap:
        grad.mul_(1 - (scores / cap).square())
    sums = torch.where(scored, torch.cat([correct.float(), cross_entropy, kl], 1), 0).sum(0)
    return sums, grad.mul_(scored).type_as(logits)


@cache
def _compiled_chunk_loss() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_chunk_loss, dynamic=False)


def _chunk_loss_fn(kernels: Kernels, logits: Tensor, fixed_shape: bool) -> Callable[..., Any]:
    if use_c_kernel(kernels, logits):
        return c_distillation
    return _compiled_chunk_loss() if kernels.compile and fixed_shape else _chunk_loss


class _Options(NamedTuple):
    targets: SoftTargets
    cap: float | None  # of the student's logits
    fixed_rows: bool  # as in `LossOptions`
    kernels: Kernels


class _ChunkedDistillation(ChunkedCrossEntropy):
    """Both output matmuls and the loss. Its second result has the other sums of the score."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: Any,
    ) -> tuple[Tensor, Tensor]:
        targets, cap, fixed_rows, kernels = options
        teacher = targets.logits
        temperature, label_weight = targets.temperature, targets.label_weight
        bias = None if bias is None else bias.detach()
        dtype, size = matmul_dtype(hidden), chunk_rows(weight)
        teacher_hidden, teacher_matrix = teacher.hidden.to(dtype), teacher.weight.to(dtype)

        def score(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            sums = logits.new_zeros(3, dtype=torch.float32)
            parts = logits[:, : len(weight)], teacher_hidden[rows], labels[rows]
            for chunk, states, true in zip(*(x.split(size) for x in parts), strict=True):
                teacher_logits = raw_matmul(states, teacher_matrix.T, kernels.matmul)
                chunk_loss = _chunk_loss_fn(kernels, chunk, fixed_rows or len(chunk) == size)
                chunk_sums, grad = chunk_loss(
                    *(chunk, bias, cap),
                    *(teacher_logits, teacher.bias, teacher.cap),
                    *(true, temperature, label_weight),
                )
                if grad is not chunk:
                    chunk.copy_(grad)
                sums += chunk_sums
                del teacher_logits, grad
            _, cross_entropy, kl = sums
            loss = label_weight * cross_entropy + (1 - label_weight) * temperature**2 * kl
            return loss, sums, logits

        return forward_in_chunks(ctx, hidden, weight, bias, kernels.matmul, score)


def distillation_score(
    student: LazyLogits, labels: Tensor, targets: SoftTargets, kernels: Kernels, fixed_rows: bool
) -> DistillationScore:
    """Score a student's rows. `fixed_rows` says that every batch has the same number of them."""
    options = _Options(targets, student.cap, fixed_rows, kernels)
    loss, sums = _ChunkedDistillation.apply(
        student.hidden, student.weight, student.bias, labels, options
    )
    return DistillationScore(loss, *(x.clone() for x in sums))  # FSDP warns of views
