"""Cross-entropy over a vocabulary in chunks, so that the full logits never exist at once.

A GPU's matmuls need thousands of rows: for each chunk they read the output matrix twice, and read
and write its gradient. So a GPU multiplies several chunks at once, and keeps their logits in the
autocast dtype.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.kernels import c_cross_entropy, use_c_kernel
from pretrainer.nn.linear import add_matmul, matmul_dtype, raw_matmul
from pretrainer.parallel.device import total_memory

# The fp32 logits in one chunk. A CPU wants them to fit its cache; a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 2**22, "accelerator": 2**26}
MIN_ROWS = 256  # with fewer, reading the weight again for each chunk dominates
MAX_MATMUL_ROWS = 8192
MATMUL_MEMORY_FRACTION = 1 / 24  # of a GPU, for one matmul's logits and their gradient


class Score(NamedTuple):
    """The summed loss and correct predictions, without IGNORE labels. A tie counts as wrong."""

    loss: Tensor
    correct: Tensor


class ClassSample(NamedTuple):
    """The classes of a sampled softmax. They include every label."""

    ids: Tensor  # in ascending order
    bias: Tensor  # added to their logits, to make up for the classes that are left out


class LossOptions(NamedTuple):
    logit_cap: float | None
    smoothing: float  # the total probability of the wrong classes
    fixed_rows: bool  # all batches have equally many rows, so the last chunk may be compiled too
    kernels: Kernels


def cap_logits(logits: Tensor, cap: float | None) -> Tensor:
    return cap * (logits / cap).tanh() if cap else logits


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
    result = logit_grad if logit_grad.dtype == logits.dtype else logits
    logit_grad = torch.mul(logit_grad, scored * (4.0 if cap else 1.0), out=result)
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


def _floor_power_of_two(number: float) -> int:
    return 1 << (max(1, int(number)).bit_length() - 1)


def chunk_rows(weight: Tensor) -> int:
    """Return the number of rows in a chunk of fp32 logits, for the output matrix `weight`."""
    limit = CHUNK_LOGITS["cpu" if weight.device.type == "cpu" else "accelerator"]
    return max(MIN_ROWS, _floor_power_of_two(limit // len(weight)))


def cpu_matmul_rows(vocab_size: int, hidden_size: int, itemsize: int) -> int:
    """Return the most rows whose logits a CPU computes in one matmul.

    A 16-bit matmul cannot add to the weight's fp32 gradient, which then takes further passes over
    it. So its logits may be as large as that gradient.
    """
    rows = CHUNK_LOGITS["cpu"] // vocab_size
    if itemsize == 2:
        rows = max(rows, 2 * hidden_size)
    return max(MIN_ROWS, _floor_power_of_two(rows))


def gpu_matmul_rows(vocab_size: int, itemsize: int, memory: float) -> int:
    """Return the most rows whose logits a GPU with `memory` bytes computes in one matmul."""
    fitting = MATMUL_MEMORY_FRACTION * memory / (2 * itemsize * vocab_size)
    return max(MIN_ROWS, _floor_power_of_two(min(fitting, MAX_MATMUL_ROWS)))


def matmul_rows(weight: Tensor, dtype: torch.dtype) -> int:
    """Return the number of rows whose logits are computed in one matmul, in training."""
    if weight.device.type == "cpu":
        return cpu_matmul_rows(weight.shape[0], weight.shape[1], dtype.itemsize)
    return gpu_matmul_rows(len(weight), dtype.itemsize, total_memory(weight.device))


def _aligned_matrix(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast the output matrix. On a GPU, add rows of zeros if its logits would be misaligned.

    cuBLAS's fast kernels need rows of a multiple of 16 bytes, which GPT-2's and BERT's logits lack.
    """
    classes = len(weight)
    if weight.device.type == "cpu" or classes * dtype.itemsize % 16 == 0:
        return weight.to(dtype)
    matrix = weight.new_empty(classes + -classes % 64, weight.shape[1], dtype=dtype)
    matrix[:classes].copy_(weight)
    matrix[classes:].zero_()
    return matrix


def _chunk_loss_fn(kernels: Kernels, logits: Tensor, fixed_shape: bool) -> Callable[..., Any]:
    if use_c_kernel(kernels, logits):
        return c_cross_entropy
    return _compiled_chunk_loss() if kernels.compile and fixed_shape else _eager_chunk_loss


def _loss_and_logit_grad(
    logits: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, correct count and gradient of one matmul's logits, which it overwrites.

    Any columns beyond `weight`'s classes are zeros, and so is their gradient.
    """
    cap, smoothing, fixed_rows, kernels = options
    classes = len(weight)
    if classes == 1:
        smoothing = 0.0  # there is no wrong class to spread it over
    # The compiled loss makes no fp32 copy, so it needs no chunks.
    size = max(1, len(logits)) if kernels.compile and fixed_rows else chunk_rows(weight)
    if len(logits) <= size and logits.shape[1] == classes:
        chunk_loss = _chunk_loss_fn(kernels, logits, len(logits) == size)
        return chunk_loss(logits, bias, labels, cap, smoothing)
    losses, hits = [], []
    for chunk, targets in zip(logits[:, :classes].split(size), labels.split(size), strict=True):
        chunk_loss = _chunk_loss_fn(kernels, chunk, len(chunk) == size)
        loss, correct, grad = chunk_loss(chunk, bias, targets, cap, smoothing)
        if grad is not chunk:
            chunk.copy_(grad)
        losses.append(loss)
        hits.append(correct)
        del grad
    return torch.stack(losses).sum(), torch.stack(hits).sum(), logits


def forward_in_chunks(
    ctx: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    backend: str,
    score: Callable[[Tensor, slice], tuple[Tensor, Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and metrics, and save the gradients for `ChunkedCrossEntropy`.

    `score` takes the logits of a slice of the rows, without the bias, and returns their loss, their
    metrics and their gradient.
    """
    classes, dtype = len(weight), matmul_dtype(hidden)
    size = matmul_rows(weight, dtype)
    total, metrics = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
    hidden_grads = []
    weight_grad = bias_grad = None
    with torch.autocast(hidden.device.type, enabled=False):
        matrix = _aligned_matrix(weight.detach(), dtype)
        for number, rows in enumerate(hidden.detach().to(dtype).split(size)):
            logits = raw_matmul(rows, matrix.T, backend)
            loss, sums, logit_grad = score(logits, slice(number * size, (number + 1) * size))
            total += loss
            metrics = metrics + sums
            if ctx.needs_input_grad[0]:
                hidden_grads.append(raw_matmul(logit_grad, matrix, backend))
            if ctx.needs_input_grad[1]:
                weight_grad = add_matmul(weight_grad, logit_grad.T, rows, backend)
            if ctx.needs_input_grad[2]:
                part = logit_grad.sum(0, dtype=torch.float32)[:classes]
                bias_grad = part if bias_grad is None else bias_grad.add_(part)
            # The next chunk then reuses this memory, which is still in the CPU's cache.
            del logits, logit_grad
    if weight_grad is not None and len(weight_grad) > classes:
        weight_grad = weight_grad[:classes]
    hidden_grad = torch.cat(hidden_grads) if hidden_grads else None
    ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
    ctx.dtypes = hidden.dtype, weight.dtype, torch.float32
    ctx.mark_non_differentiable(metrics)
    return total, metrics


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
        bias = None if bias is None else bias.detach()

        def score(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            return _loss_and_logit_grad(logits, weight, bias, labels[rows], options)

        return forward_in_chunks(ctx, hidden, weight, bias, options.kernels.matmul, score)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(saved: Tensor, dtype: torch.dtype) -> Tensor:
            """Scale in fp32 and, for FSDP's 16-bit weights, cast in the same pass."""
            saved = saved.float()
            result = saved if dtype == saved.dtype else torch.empty_like(saved, dtype=dtype)
            return torch.mul(saved, grad, out=result)

        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return *(None if x is None else scaled(x, dtype) for x, dtype in pairs), None, None
