"""The output head over the vocabulary, and its cross-entropy in chunks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import IGNORE, Architecture, Kernels
from pretrainer.nn.linear import linear, product

# Logits alive at once. A CPU wants them near its cache; a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 2**22, "accelerator": 2**26}
FEWEST_ROWS = 256  # with fewer, reading the weight again for each chunk dominates


def _loss_and_slope(logits: Tensor, labels: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """Return a chunk's summed loss and its gradient, in few passes. Overwrites `logits`."""
    scores = logits.float()
    if cap:
        # cap * tanh(x / cap) is 2 * cap * sigmoid(2 * x / cap) less a constant that softmax
        # ignores, and a sigmoid costs a third of a tanh.
        squashed = scores.mul_(2 / cap).sigmoid_()
        scores = squashed * (2 * cap)
    scored = (labels != IGNORE)[:, None]
    targets = labels.clamp(min=0)[:, None]
    log_probs = scores.log_softmax(-1)
    loss = -torch.where(scored, log_probs.gather(1, targets), 0).sum()
    slope = log_probs.exp_().scatter_add_(1, targets, log_probs.new_full(targets.shape, -1))
    if cap:
        slope = torch.ops.aten.sigmoid_backward.grad_input(slope, squashed, grad_input=slope)
    return loss, slope.mul_(scored * (4.0 if cap else 1.0)).type_as(logits)


def _fusable_loss_and_slope(
    logits: Tensor, labels: Tensor, cap: float | None
) -> tuple[Tensor, Tensor]:
    """The same, written so that the compiler fuses it into one kernel with few exponentials."""
    scores = logits.float()
    if cap:
        squashed = (scores * (2 / cap)).sigmoid()
        scores = squashed * (2 * cap)
    shift: Tensor | float = cap if cap and cap <= 40 else scores.amax(-1, keepdim=True)
    weights = (scores - shift).exp()
    total = weights.sum(-1, keepdim=True)
    scored = (labels != IGNORE)[:, None]
    targets = labels.clamp(min=0)[:, None]
    loss = torch.where(scored, total.log() + shift - scores.gather(1, targets), 0).sum()
    columns = torch.arange(scores.shape[1], device=scores.device, dtype=torch.int32)
    slope = weights * (scored / total) - torch.where(columns == labels[:, None].int(), 1.0, 0.0)
    if cap:
        slope = slope * (4 * squashed * (1 - squashed))
    return loss, slope.type_as(logits)


@cache
def _compiled_loss_and_slope() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_fusable_loss_and_slope, dynamic=False)


def _chunks(hidden: Tensor, labels: Tensor, vocab_size: int) -> list[tuple[Tensor, Tensor]]:
    limit = CHUNK_LOGITS["cpu" if hidden.device.type == "cpu" else "accelerator"]
    rows = max(FEWEST_ROWS, 1 << (max(1, limit // vocab_size).bit_length() - 1))
    return list(zip(hidden.split(rows), labels.split(rows), strict=True))


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Forms both gradients while each chunk's logits are at hand, so they never exist whole."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        cap: float | None,
        kernels: Kernels,
    ) -> Tensor:
        device = hidden.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else hidden.dtype
        score = _compiled_loss_and_slope() if kernels.compile else _loss_and_slope
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads = []
        weight_grad = None
        with torch.autocast(device, enabled=False):
            matrix = weight.detach().to(dtype)
            for rows, targets in _chunks(hidden.detach().to(dtype), labels, len(weight)):
                loss, slope = score(product(rows, matrix.T, kernels.matmul), targets, cap)
                total += loss
                hidden_grads.append(product(slope, matrix, kernels.matmul))
                if ctx.needs_input_grad[1]:
                    part = product(slope.T, rows, kernels.matmul)
                    weight_grad = part.float() if weight_grad is None else weight_grad.add_(part)
        ctx.save_for_backward(torch.cat(hidden_grads), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        weight_grad = None if weight_grad is None else weight_grad * grad
        return hidden_grad.float() * grad, weight_grad, None, None, None


class VocabularyHead(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.cap = shape.logit_cap
        self.weight = nn.Parameter(torch.empty(shape.vocab_size, shape.width))

    def forward(self, hidden: Tensor, labels: Tensor | None, kernels: Kernels) -> Tensor:
        """Return fp32 logits or, given labels, the loss summed over those that are not IGNORE."""
        if labels is None:
            logits = linear(hidden, self.weight, None, kernels.matmul).float()
            return self.cap * (logits / self.cap).tanh() if self.cap else logits
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        if kernels.loss == "whole":
            chunks = [(hidden, labels)]
        elif torch.is_grad_enabled():
            return _ChunkedCrossEntropy.apply(hidden, self.weight, labels, self.cap, kernels)
        else:
            chunks = _chunks(hidden, labels, len(self.weight))
        losses = [
            F.cross_entropy(
                self.forward(rows, None, kernels), targets, ignore_index=IGNORE, reduction="sum"
            )
            for rows, targets in chunks
        ]
        return torch.stack(losses).sum()
