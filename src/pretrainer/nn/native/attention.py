"""The C kernel for attention. Both passes are custom operators, which torch.compile can call."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import call, contiguous_rows

_INPUT_SCHEMA = (
    "Tensor queries, Tensor keys, Tensor values, Tensor? mask, Tensor? bias, Tensor? seed, "
    "bool causal, float scale, float dropout_p"
)


def _empty_heads(queries: Tensor, length: int) -> Tensor:
    """Allocate (batch, heads, length, head_dim) with the memory order of the linear layers."""
    batch, heads, _, head_dim = queries.shape
    return queries.new_empty(batch, length, heads, head_dim).transpose(1, 2)


def _empty_outputs(queries: Tensor, *_: Any) -> list[Tensor]:
    lse = queries.new_empty(queries.shape[:3], dtype=torch.float32)  # each query's log-sum-exp
    return [_empty_heads(queries, queries.shape[2]), lse]


def _empty_grads(queries: Tensor, keys: Tensor, *others: Any) -> list[Tensor]:
    grads = [_empty_heads(queries, x.shape[2]) for x in (queries, keys, keys)]
    if others[-1]:  # the bias needs a gradient
        shape = *queries.shape[:2], keys.shape[2], queries.shape[2]
        grads.append(queries.new_zeros(shape, dtype=torch.float32))
    return grads


def _run(problem: tuple[Any, ...], *tensors: Tensor | None) -> None:
    *qkv, mask, bias, seed, causal, scale, dropout_p = problem
    batch, heads, length, _ = qkv[0].shape
    keys = qkv[1].shape[2]
    if mask is not None:
        mask = contiguous_rows(mask.expand(batch, 1, length, keys))
    if bias is not None:
        bias = contiguous_rows(bias.float().mT).expand(batch, heads, keys, length)
    inputs = (
        *map(contiguous_rows, qkv),
        mask,
        bias,
        0 if seed is None else int(seed),
        causal,
        scale,
        dropout_p,
    )
    unused = [None] * (7 - len(tensors))  # the forward pass has no gradients
    call("attention", qkv[0].dtype, *inputs, *tensors, *unused)


def _forward(*problem: Any) -> list[Tensor]:
    outputs = _empty_outputs(*problem)
    _run(problem, *outputs)
    return outputs


def _backward(*arguments: Any) -> list[Tensor]:
    *problem, out, lse, grad, _ = arguments
    grads = _empty_grads(*arguments)
    _run(tuple(problem), out, lse, contiguous_rows(grad), *grads)
    return grads


def _register(name: str, extra_schema: str, kernel: Any, fake: Any) -> None:
    torch.library.define(f"pretrainer::{name}", f"({_INPUT_SCHEMA}{extra_schema}) -> Tensor[]")
    torch.library.impl(f"pretrainer::{name}", "cpu", kernel)
    torch.library.register_fake(f"pretrainer::{name}", fake)


_register("attend", "", _forward, _empty_outputs)
_register(
    "attend_back", ", Tensor out, Tensor lse, Tensor grad, bool biased", _backward, _empty_grads
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *problem: Any) -> Tensor:
        out, lse = torch.ops.pretrainer.attend(*problem)
        ctx.save_for_backward(*problem[:6], out, lse)
        ctx.options = problem[6:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, lse = ctx.saved_tensors
        biased = ctx.needs_input_grad[4]
        grads = torch.ops.pretrainer.attend_back(*tensors, *ctx.options, out, lse, grad, biased)
        kv_grads = grads[1:3]
        kv_heads = tensors[1].shape[1]
        if kv_heads < grad.shape[1]:
            kv_grads = [x.unflatten(1, (kv_heads, -1)).sum(2) for x in kv_grads]
        bias = grads[3].mT.sum_to_size(tensors[4].shape) if biased else None
        return grads[0], *kv_grads, None, bias, None, None, None, None


def attend(
    qkv: tuple[Tensor, ...],
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
) -> Tensor:
    """Attend like `scaled_dot_product_attention`, but combine `causal`, `mask` and `bias`."""
    queries, keys, values = qkv
    seed = torch.randint(2**62, ()) if dropout_p else None
    qkv = queries, keys.type_as(queries), values.type_as(queries)
    return _Attention.apply(*qkv, mask, bias, seed, causal, float(scale), float(dropout_p))
