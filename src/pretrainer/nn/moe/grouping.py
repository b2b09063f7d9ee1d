"""Sorts tokens by their experts, and brings the experts' outputs back to the tokens.

Both directions, and their gradients, only gather rows. A scattered sum would not be deterministic.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GPU_ALIGNMENT = 16
CPU_SIZES_PER_GROUP = 8  # a group is rounded up by at most this fraction of the average one


class Grouping(NamedTuple):
    """An order of rows in which each expert's copies of its tokens are consecutive."""

    tokens: Tensor  # (rows,) the token in each row. A row of padding has token 0
    rows: Tensor  # (tokens, top_k) the row of each of a token's choices
    ends: Tensor  # (experts,) where each expert's rows stop, in int32


def _padding_rule(choices: Tensor, num_experts: int) -> tuple[int, int]:
    """Return the number that a group's size must be a multiple of, and its smallest size."""
    if choices.is_cuda and choices.numel():  # no group is empty, so every gradient gets written
        return GPU_ALIGNMENT, 1
    # oneDNN generates code for each new shape, which takes ten times as long as the matmul.
    share = choices.numel() // (num_experts * CPU_SIZES_PER_GROUP)
    return 2 ** max(0, share.bit_length() - 1), 0


def group_by_expert(choices: Tensor, num_experts: int, padded: bool = True) -> Grouping:
    """Group the (tokens, top_k) `choices`. The number of rows depends only on their shape.

    With `padded`, each group is padded to a size that suits the device's matmuls.
    """
    multiple, smallest = _padding_rule(choices, num_experts) if padded else (1, 0)
    experts, order = choices.flatten().sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=choices.device))
    sizes = (starts.diff().clamp(min=smallest) + multiple - 1) // multiple * multiple
    ends = sizes.cumsum(0)
    padding_before = ends - sizes - starts[:-1]
    rows = torch.arange(len(order), device=choices.device) + padding_before[experts]
    num_rows = (len(order) + num_experts * (multiple - 1 + smallest)) // multiple * multiple
    return Grouping(
        tokens=rows.new_zeros(num_rows).scatter(0, rows, order // choices.shape[1]),
        rows=torch.empty_like(rows).scatter(0, order, rows).view_as(choices),
        ends=ends.int(),
    )


def _sum_rows(values: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each token's sum of its `rows` of `values`, without gathering them first."""
    if torch.compiler.is_compiling():
        chosen = values[rows] if weights is None else values[rows] * weights[:, :, None]
        return chosen.sum(1).to(values.dtype)
    weights = None if weights is None else weights.to(values.dtype)
    return F.embedding_bag(rows, values, mode="sum", per_sample_weights=weights)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weights: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(outputs, weights, tokens, rows)
        return _sum_rows(outputs, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        outputs, weights, tokens, rows = ctx.saved_tensors
        row_grads = grad.index_select(0, tokens)
        weights_grad = (row_grads * outputs).sum(1)[rows].to(weights.dtype)
        # Rows of padding have the weight 0, so they add nothing to their expert's gradient.
        row_weights = weights.new_zeros(len(tokens)).scatter(0, rows.flatten(), weights.flatten())
        return row_grads * row_weights.to(grad.dtype)[:, None], weights_grad, None, None


def dispatch(hidden: Tensor, grouping: Grouping) -> Tensor:
    """Copy each token's state to its experts' rows."""
    return _Dispatch.apply(hidden, grouping.tokens, grouping.rows)


def combine(outputs: Tensor, weights: Tensor, grouping: Grouping) -> Tensor:
    """Return each token's sum of its experts' outputs, by the (tokens, top_k) `weights`."""
    return _Combine.apply(outputs, weights, grouping.tokens, grouping.rows)
