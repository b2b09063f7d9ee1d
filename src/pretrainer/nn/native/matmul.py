"""The C kernel for fp32 matmuls."""

import torch
from torch import Tensor

from pretrainer.nn.native.library import call


def multiply(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return `left @ right` for matrices or batches of them. Add it in place to any `total`."""
    a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (left, right))
    a, b = (x if x.ndim == 3 else x[None] for x in (a, b))
    count, rows, depth = a.shape
    columns = b.shape[-1]
    if b.shape != (count, depth, columns) or not a.dtype == b.dtype == torch.float32:
        raise ValueError(
            f"cannot multiply {left.dtype} {left.shape} by {right.dtype} {right.shape}"
        )
    if not a.numel() or not b.numel():
        return left @ right if total is None else total
    out = left.new_empty(*left.shape[:-1], columns) if total is None else total
    call("matmul", a.dtype, a, b, out.view(-1).view(count, rows, columns), total is not None)
    return out
