"""Attention. As operators of our own, its two passes are opaque to the compiler."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import by_rows, call

_PROBLEM = (
    "Tensor queries, Tensor keys, Tensor values, Tensor? mask, Tensor? bias, Tensor? seed, "
    "bool causal, float scale, float rate"
)


def _blank(queries: Tensor, length: int) -> Tensor:
    """Heads lie side by side in memory, as the layers around attention have them."""
    batch, heads, _, width = queries.shape
    return queries.new_empty(batch, length, heads, width).transpose(1, 2)


def _blank_outputs(queries: Tensor, *_: Any) -> list[Tensor]:
    levels = queries.new_empty(queries.shape[:3], dtype=torch.float32)
    return [_blank(queries, queries.shape[2]), levels]


def _blank_grads(queries: Tensor, keys: Tensor, *others: Any) -> list[Tensor]:
    grads = [_blank(queries, x.shape[2]) for x in (queries, keys, keys)]
    size = *queries.shape[:2], keys.shape[2], queries.shape[2]
    return [*grads, queries.new_zeros(size, dtype=torch.float32)] if others[-1] else grads


def _run(problem: tuple[Any, ...], *tensors: Tensor | None) -> None:
    *parts, mask, bias, seed, causal, scale, rate = problem
    (batch, heads, length, _), keys = parts[0].shape, parts[1].shape[2]
    if mask is not None:
        mask = by_rows(mask.expand(batch, 1, length, keys))
    if bias is not None:
        bias = by_rows(bias.float().mT).expand(batch, heads, keys, length)
    given = *map(by_rows, parts), mask, bias, 0 if seed is None else int(seed), causal, scale, rate
    call("attention", parts[0].dtype, *given, *tensors, *[None] * (7 - len(tensors)))


def _forward(*problem: Any) -> list[Tensor]:
    outputs = _blank_outputs(*problem)
    _run(problem, *outputs)
    return outputs


def _backward(*arguments: Any) -> list[Tensor]:
    (*problem, out, levels, grad, _), grads = arguments, _blank_grads(*arguments)
    _run(tuple(problem), out, levels, by_rows(grad), *grads)
    return grads


for _name, _more, _kernel, _fake in (
    ("attend", "", _forward, _blank_outputs),
    (
        "attend_back",
        ", Tensor out, Tensor levels, Tensor grad, bool biased",
        _backward,
        _blank_grads,
    ),
):
    torch.library.define(f"pretrainer::{_name}", f"({_PROBLEM}{_more}) -> Tensor[]")
    torch.library.impl(f"pretrainer::{_name}", "cpu", _kernel)
    torch.library.register_fake(f"pretrainer::{_name}", _fake)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *problem: Any) -> Tensor:
        out, levels = torch.ops.pretrainer.attend(*problem)
        ctx.save_for_backward(*problem[:6], out, levels)
        ctx.rule = problem[6:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, out, levels), biased = ctx.saved_tensors, ctx.needs_input_grad[4]
        grads = torch.ops.pretrainer.attend_back(*tensors, *ctx.rule, out, levels, grad, biased)
        shared, heads = grads[1:3], tensors[1].shape[1]
        if heads < grad.shape[1]:
            shared = [x.unflatten(1, (heads, -1)).sum(2) for x in shared]
        bias = grads[3].mT.sum_to_size(tensors[4].shape) if biased else None
        return grads[0], *shared, None, bias, None, None, None, None


def attend(
    parts: tuple[Tensor, ...],
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    rate: float,
) -> Tensor:
    """As `scaled_dot_product_attention`, but `causal`, the mask and the bias all apply together."""
    queries, keys, values = parts
    seed = torch.randint(2**62, ()) if rate else None
    parts = queries, keys.type_as(queries), values.type_as(queries)
    return _Attention.apply(*parts, mask, bias, seed, causal, float(scale), float(rate))
