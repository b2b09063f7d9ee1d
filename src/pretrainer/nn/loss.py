"""Cross-entropy over a vocabulary in chunks, so that the logits never exist whole."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.linear import add_matmul, raw_matmul
from pretrainer.nn.native import library
from pretrainer.nn.native.loss import score_and_slope

# Logits alive at once. A CPU wants them near its cache; a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 2**22, "accelerator": 2**26}
MIN_ROWS = 256  # with fewer, reading the weight again for each chunk dominates


class Score(NamedTuple):
    """Sums over the labels that are not IGNORE. A tie for first place is not correct."""

    loss: Tensor
    correct: Tensor


class Scoring(NamedTuple):
    cap: float | None = None
    smoothing: float = 0.0  # the probability that the other classes share
    steady: bool = True  # whether each batch has as many rows, so a short chunk may be compiled


def plain_score(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Score:
    # PyTorch spreads its share over all classes, the true one included.
    share = smoothing and smoothing * logits.shape[1] / (logits.shape[1] - 1)
    loss = F.cross_entropy(
        logits, labels, ignore_index=IGNORE, reduction="sum", label_smoothing=share
    )
    targets, values = labels.clamp(min=0)[:, None], logits.detach()
    wins = values.gather(1, targets)[:, 0] > values.scatter(1, targets, -torch.inf).amax(1)
    return Score(loss, (wins & (labels != IGNORE)).sum().float())


def _score_and_slope(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a chunk's loss, hits and gradient, in few passes. Overwrites `logits`."""
    scores = logits.float() if bias is None else logits.float().add_(bias)
    if cap:
        # cap * tanh(x / cap) is 2 * cap * sigmoid(2 * x / cap) less a constant that softmax
        # ignores, and a sigmoid costs a third of a tanh.
        squashed = scores.mul_(2 / cap).sigmoid_()
        scores = squashed * (2 * cap)
    scored, targets = (labels != IGNORE)[:, None], labels.clamp(min=0)[:, None]
    other = smoothing and smoothing / (scores.shape[1] - 1)
    log_probs = scores.log_softmax(-1)
    gains = log_probs.gather(1, targets) * (1 - smoothing - other)
    if smoothing:
        gains += other * log_probs.sum(-1, keepdim=True)
    slope = log_probs.exp_()
    own = slope.gather(1, targets)
    slope.scatter_(1, targets, own - (1 - smoothing - other))
    correct = (scored & (own > slope.amax(-1, keepdim=True))).sum()
    if smoothing:
        slope.sub_(other)
    if cap:
        slope = torch.ops.aten.sigmoid_backward.grad_input(slope, squashed, grad_input=slope)
    slope = slope.mul_(scored * (4.0 if cap else 1.0)).type_as(logits)
    return -torch.where(scored, gains, 0).sum(), correct, slope


def _fusable_score_and_slope(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same, written so that the compiler fuses it into one kernel with few exponentials."""
    scores = logits.float() if bias is None else logits.float() + bias
    if cap:
        squashed = (scores * (2 / cap)).sigmoid()
        scores = squashed * (2 * cap)
    scored, targets = (labels != IGNORE)[:, None], labels.clamp(min=0)[:, None]
    columns = torch.arange(scores.shape[1], device=scores.device, dtype=torch.int32)
    true = columns == labels[:, None].int()
    own, rival = scores.gather(1, targets), torch.where(true, -torch.inf, scores).amax(-1, True)
    shift: Tensor | float = cap if cap and cap <= 40 else torch.maximum(own, rival)
    weights = (scores - shift).exp()
    total = weights.sum(-1, keepdim=True)
    other = smoothing and smoothing / (scores.shape[1] - 1)
    expected = own * (1 - smoothing - other)
    slope = weights * (scored / total) - torch.where(true, 1 - smoothing - other, 0.0)
    if smoothing:
        expected = expected + other * scores.sum(-1, keepdim=True)
        slope = slope - other * scored
    if cap:
        slope = slope * (4 * squashed * (1 - squashed))
    loss = torch.where(scored, total.log() + shift - expected, 0).sum()
    return loss, (scored & (own > rival)).sum(), slope.type_as(logits)


@cache
def _compiled_score_and_slope() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    return torch.compile(_fusable_score_and_slope, dynamic=False)


def chunk_rows(weight: Tensor) -> int:
    limit = CHUNK_LOGITS["cpu" if weight.device.type == "cpu" else "accelerator"]
    return max(MIN_ROWS, 1 << (max(1, limit // len(weight)).bit_length() - 1))


def _scorer(kernels: Kernels, logits: Tensor, steady: bool) -> Callable[..., tuple[Tensor, ...]]:
    if kernels.native and library.takes(logits):
        return score_and_slope
    return _compiled_score_and_slope() if kernels.compile and steady else _score_and_slope


class ChunkedCrossEntropy(torch.autograd.Function):
    """Forms every gradient while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scoring: Scoring,
        kernels: Kernels,
    ) -> tuple[Tensor, Tensor]:
        device, size = hidden.device.type, chunk_rows(weight)
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else hidden.dtype
        total, correct = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
        hidden_grads, weight_grad, bias_grad = [], None, None
        with torch.autocast(device, enabled=False):
            matrix, offsets = weight.detach().to(dtype), None if bias is None else bias.detach()
            chunks = zip(hidden.detach().to(dtype).split(size), labels.split(size), strict=True)
            for rows, targets in chunks:
                logits = raw_matmul(rows, matrix.T, kernels.matmul)
                score = _scorer(kernels, logits, scoring.steady or len(rows) == size)
                loss, hits, slope = score(logits, offsets, targets, scoring.cap, scoring.smoothing)
                total += loss
                correct += hits
                hidden_grads.append(raw_matmul(slope, matrix, kernels.matmul))
                if ctx.needs_input_grad[1]:
                    weight_grad = add_matmul(weight_grad, slope.T, rows, kernels.matmul)
                if ctx.needs_input_grad[2]:
                    part = slope.sum(0, dtype=torch.float32)
                    bias_grad = part if bias_grad is None else bias_grad.add_(part)
                del logits, slope  # so that the next chunk gets this memory, which is in the cache
        ctx.save_for_backward(torch.cat(hidden_grads), weight_grad, bias_grad)
        ctx.mark_non_differentiable(correct)
        return total, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if x is None else x.float().mul_(grad) for x in ctx.saved_tensors]
        return *grads, None, None, None
