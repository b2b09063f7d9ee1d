"""Context parallelism by all-to-all over heads, as in DeepSpeed Ulysses (Jacobs et al., 2023).

A rank holds all heads for a slice of the sequence, except inside attention, where it holds some
heads for the whole sequence. So every attention kernel, mask and position encoding works unchanged.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.nn.tensor_parallel import require_splittable


def _exchange(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    # Compiled by PyTorch 2.11, a Function that returns the result of an in-place operator gets a
    # gradient of zero. A view of that result is safe.
    return received.view(parts.shape)


class _AllToAll(torch.autograd.Function):
    """Sends `parts[r]` to rank r, and returns what each rank sent here. It is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _exchange(parts, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _exchange(grad, ctx.group), None


def _scatter_heads(
    group: dist.ProcessGroup, head_dim: int, layer: nn.Module, inputs: Any, projected: Tensor
) -> Tensor:
    """Turn (batch, length / ranks, features) into (batch, length, features / ranks)."""
    ranks = group.size()
    heads = projected.unflatten(-1, (-1, head_dim))
    # With too few key heads, several ranks get a copy of the one that their queries share.
    copies = ranks // math.gcd(ranks, heads.shape[2])
    if copies > 1:
        heads = heads.repeat_interleave(copies, 2)
    by_rank = heads.flatten(2).unflatten(2, (ranks, -1)).movedim(2, 0)
    return _AllToAll.apply(by_rank, group).movedim(0, 1).flatten(1, 2)


def _gather_heads(group: dist.ProcessGroup, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Turn (batch, length, features / ranks) into (batch, length / ranks, features)."""
    by_rank = inputs[0].unflatten(1, (group.size(), -1)).movedim(1, 0)
    return _AllToAll.apply(by_rank, group).movedim(0, 2).flatten(2)


def exchange_before_output(attention: Any, group: dist.ProcessGroup) -> None:
    """Add the all-to-all that ends attention. Call this before applying tensor parallelism.

    Its hook must run before that of tensor parallelism, and PyTorch 2.11 cannot compile a module
    with a hook that was registered with `prepend=True`.
    """
    require_splittable(attention, "context")
    for name in attention.row_parallel:
        attention.get_submodule(name).register_forward_pre_hook(partial(_gather_heads, group))


def exchange_after_projections(attention: Any, group: dist.ProcessGroup) -> None:
    """Add the all-to-alls that begin attention. Call this after applying tensor parallelism."""
    scatter = partial(_scatter_heads, group, attention.head_dim)
    for name in attention.column_parallel:
        attention.get_submodule(name).register_forward_hook(scatter)
