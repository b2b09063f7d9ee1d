"""Multiplies consecutive groups of rows, each by its own expert's matrix.

In bf16 on CUDA that is PyTorch's grouped matmul. Anywhere else it is a loop over the experts, which
can use the CPU's fastest backend. Both are behind custom operators, so torch.compile sees static
shapes although the groups' sizes depend on the data.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import EXPERT_ALIGNMENT
from pretrainer.nn.linear import raw_matmul


def _has_grouped_kernel(rows: Tensor, features: int) -> bool:
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or not len(rows):
        return False
    aligned = rows.shape[1] % EXPERT_ALIGNMENT == features % EXPERT_ALIGNMENT == 0
    return aligned and torch.cuda.get_device_capability(rows.device) >= (8, 0)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each expert with its rows."""
    return enumerate(slice(start, stop) for start, stop in pairwise([0, *ends.tolist()]))


def _matmul_into(out: Tensor, left: Tensor, right: Tensor, backend: str) -> None:
    if backend == "torch" and out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(raw_matmul(left, right, backend))


def _grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, backend: str) -> Tensor:
    """Multiply (rows, inputs) by (experts, inputs, outputs), in the dtype of `rows`."""
    if _has_grouped_kernel(rows, matrices.shape[2]):
        return F.grouped_mm(rows.contiguous(), matrices.to(rows.dtype), offs=ends)
    outputs = rows.new_empty(len(rows), matrices.shape[2])
    for expert, group in _groups(ends):
        if group.start < group.stop:
            _matmul_into(outputs[group], rows[group], matrices[expert].to(rows.dtype), backend)
    outputs[group.stop :] = 0
    return outputs


def _grouped_weight_grad(
    grad: Tensor, rows: Tensor, ends: Tensor, dtype: torch.dtype, backend: str
) -> Tensor:
    """Return the (experts, outputs, inputs) gradient. An expert without rows gets zeros."""
    if _has_grouped_kernel(rows, grad.shape[1]):
        return F.grouped_mm(grad.contiguous().T, rows.contiguous(), offs=ends).to(dtype)
    weight_grad = rows.new_empty(len(ends), grad.shape[1], rows.shape[1], dtype=dtype)
    for expert, group in _groups(ends):
        _matmul_into(weight_grad[expert], grad[group].T, rows[group], backend)
    return weight_grad


torch.library.define(
    "pretrainer::grouped_matmul",
    "(Tensor rows, Tensor matrices, Tensor ends, str backend) -> Tensor",
)
torch.library.impl("pretrainer::grouped_matmul", "default", _grouped_matmul)
torch.library.register_fake(
    "pretrainer::grouped_matmul",
    lambda rows, matrices, *_: rows.new_empty(rows.shape[0], matrices.shape[2]),
)
torch.library.define(
    "pretrainer::grouped_weight_grad",
    "(Tensor grad, Tensor rows, Tensor ends, ScalarType dtype, str backend) -> Tensor",
)
torch.library.impl("pretrainer::grouped_weight_grad", "default", _grouped_weight_grad)
torch.library.register_fake(
    "pretrainer::grouped_weight_grad",
    lambda grad, rows, ends, dtype, _: rows.new_empty(
        ends.shape[0], grad.shape[1], rows.shape[1], dtype=dtype
    ),
)


class _GroupedLinear(torch.autograd.Function):
    """Casts the weights in each pass, since a kept copy of every expert would be large."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        ctx.backend = backend
        return torch.ops.pretrainer.grouped_matmul(rows, weights.mT, ends, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, weights, ends = ctx.saved_tensors
        ops, backend = torch.ops.pretrainer, ctx.backend
        rows_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            rows_grad = ops.grouped_matmul(grad, weights, ends, backend)
        if ctx.needs_input_grad[1]:
            weight_grad = ops.grouped_weight_grad(grad, rows, ends, weights.dtype, backend)
        return rows_grad, weight_grad, None, None


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, backend: str) -> Tensor:
    """Apply the (experts, outputs, inputs) `weights` to groups of rows that stop at `ends`.

    The results for any rows after the last group are meaningless.
    """
    return _GroupedLinear.apply(rows, weights, ends, backend)
