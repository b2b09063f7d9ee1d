"""Cross-entropy over a vocabulary in chunks, so that the full logits never exist at once."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.kernels import c_cross_entropy, use_c_kernel
from pretrainer.nn.linear import add_matmul, raw_matmul

# The logits in one chunk. A CPU wants them to fit its cache; a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 2**22, "accelerator": 2**26}
MIN_ROWS = 256  # with fewer, reading the weight again for each chunk dominates


class Score(NamedTuple):
    """The summed loss and correct predictions, without IGNORE labels. A tie counts as wrong."""

    loss: Tensor
    correct: Tensor


class LossOptions(NamedTuple):
    logit_cap: float | None
    smoothing: float  # the total probability of the wrong classes
    fixed_rows: bool  # all batches have equally many rows, so the last chunk may be compiled too
    kernels: Kernels


def cross_entropy_score(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Score:
    """Score (rows, classes) logits with PyTorch's cross-entropy."""
    # PyTorch spreads its label smoothing over all classes, including the true one.
    classes = logits.shape[1]
    share = smoothing * classes / (classes - 1) if smoothing and classes > 1 else 0.0
    loss = F.cross_entropy(
        logits, labels, ignore_index=IGNORE, reduction="sum", label_smoothing=share
    )
    targets = labels.clamp(min=0)[:, None]
    values = logits.detach()
    wins = values.gather(1, targets)[:, 0] > values.scatter(1, targets, -torch.inf).amax(1)
    return Score(loss, (wins & (labels != IGNORE)).sum().float())


def _eager_chunk_loss(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a chunk's loss, correct count and logit gradient. This overwrites `logits`."""
    scores = logits.float() if bias is None else logits.float().add_(bias)
    if cap:
        # cap * tanh(x / cap) is 2 * cap * sigmoid(2 * x / cap) less a constant that softmax
        # ignores, and a sigmoid costs a third of a tanh.
        squashed = scores.mul_(2 / cap).sigmoid_()
        scores = squashed * (2 * cap)
    scored = (labels != IGNORE)[:, None]
    targets = labels.clamp(min=0)[:, None]
    wrong_prob = smoothing / (scores.shape[1] - 1) if smoothing else 0.0
    log_probs = scores.log_softmax(-1)
    likelihood = log_probs.gather(1, targets) * (1 - smoothing - wrong_prob)
    if smoothing:
        likelihood += wrong_prob * log_probs.sum(-1, keepdim=True)
    logit_grad = log_probs.exp_()
    true_prob = logit_grad.gather(1, targets)
    logit_grad.scatter_(1, targets, true_prob - (1 - smoothing - wrong_prob))
    correct = (scored & (true_prob > logit_grad.amax(-1, keepdim=True))).sum()
    if smoothing:
        logit_grad.sub_(wrong_prob)
    if cap:
        logit_grad = torch.ops.aten.sigmoid_backward.grad_input(
            logit_grad, squashed, grad_input=logit_grad
        )
    logit_grad = logit_grad.mul_(scored * (4.0 if cap else 1.0)).type_as(logits)
    return -torch.where(scored, likelihood, 0).sum(), correct, logit_grad


def _fusable_chunk_loss(
    logits: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Do what `_eager_chunk_loss` does, in a form that compiles to one kernel with few `exp`s."""
    scores = logits.float() if bias is None else logits.float() + bias
    if cap:
        squashed = (scores * (2 / cap)).sigmoid()
        scores = squashed * (2 * cap)
    scored = (labels != IGNORE)[:, None]
    targets = labels.clamp(min=0)[:, None]
    columns = torch.arange(scores.shape[1], device=scores.device, dtype=torch.int32)
    true = columns == labels[:, None].int()
    true_score = scores.gather(1, targets)
    rival = torch.where(true, -torch.inf, scores).amax(-1, True)
    shift: Tensor | float = cap if cap and cap <= 40 else torch.maximum(true_score, rival)
    weights = (scores - shift).exp()
    total = weights.sum(-1, keepdim=True)
    wrong_prob = smoothing / (scores.shape[1] - 1) if smoothing else 0.0
    expected = true_score * (1 - smoothing - wrong_prob)
    logit_grad = weights * (scored / total) - torch.where(true, 1 - smoothing - wrong_prob, 0.0)
    if smoothing:
        expected = expected + wrong_prob * scores.sum(-1, keepdim=True)
        logit_grad = logit_grad - wrong_prob * scored
    if cap:
        logit_grad = logit_grad * (4 * squashed * (1 - squashed))
    loss = torch.where(scored, total.log() + shift - expected, 0).sum()
    return loss, (scored & (true_score > rival)).sum(), logit_grad.type_as(logits)


@cache
def _compiled_chunk_loss() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    return torch.compile(_fusable_chunk_loss, dynamic=False)


def chunk_rows(weight: Tensor) -> int:
    """Return the number of rows in a chunk of logits, for the output matrix `weight`."""
    limit = CHUNK_LOGITS["cpu" if weight.device.type == "cpu" else "accelerator"]
    return max(MIN_ROWS, 1 << (max(1, limit // len(weight)).bit_length() - 1))


def _chunk_loss_fn(kernels: Kernels, logits: Tensor, fixed_shape: bool) -> Callable[..., Any]:
    if use_c_kernel(kernels, logits):
        return c_cross_entropy
    return _compiled_chunk_loss() if kernels.compile and fixed_shape else _eager_chunk_loss


class ChunkedCrossEntropy(torch.autograd.Function):
    """The output matmul and the loss. Its forward pass also computes each chunk's gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor]:
        cap, smoothing, fixed_rows, kernels = options
        if len(weight) == 1:
            smoothing = 0.0  # there is no wrong class to spread it over
        device = hidden.device.type
        size = chunk_rows(weight)
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else hidden.dtype
        total, correct = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
        hidden_grads = []
        weight_grad = bias_grad = None
        with torch.autocast(device, enabled=False):
            matrix = weight.detach().to(dtype)
            bias = None if bias is None else bias.detach()
            chunks = zip(hidden.detach().to(dtype).split(size), labels.split(size), strict=True)
            for rows, targets in chunks:
                logits = raw_matmul(rows, matrix.T, kernels.matmul)
                chunk_loss = _chunk_loss_fn(kernels, logits, fixed_rows or len(rows) == size)
                loss, hits, logit_grad = chunk_loss(logits, bias, targets, cap, smoothing)
                total += loss
                correct += hits
                hidden_grads.append(raw_matmul(logit_grad, matrix, kernels.matmul))
                if ctx.needs_input_grad[1]:
                    weight_grad = add_matmul(weight_grad, logit_grad.T, rows, kernels.matmul)
                if ctx.needs_input_grad[2]:
                    part = logit_grad.sum(0, dtype=torch.float32)
                    bias_grad = part if bias_grad is None else bias_grad.add_(part)
                # The next chunk then reuses this memory, which is still in the CPU's cache.
                del logits, logit_grad
        ctx.save_for_backward(torch.cat(hidden_grads), weight_grad, bias_grad)
        ctx.mark_non_differentiable(correct)
        return total, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if x is None else x.float().mul_(grad) for x in ctx.saved_tensors]
        return *grads, None, None
