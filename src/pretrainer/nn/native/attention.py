"""The C kernel for attention. Both passes are custom operators, which torch.compile can call."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import call, contiguous_rows

_INPUT_SCHEMA = (
    "Tensor queries, Tensor keys, Tensor values, Tensor? first, Tensor? stop, Tensor? prefix, "
    "Tensor? bias, Tensor? table, Tensor? seed, bool causal, float scale, float dropout_p"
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
    (batch, heads, length, _), num_keys = queries.shape, keys.shape[2]
    shapes = (batch, heads, num_keys, length), (batch, heads, 2 * num_keys - 1)
    for shape, needed in zip(shapes, others[-2:], strict=True):  # of the bias and of the table
        grads.append(queries.new_zeros(shape if needed else 0, dtype=torch.float32))
    return grads


def _run(problem: tuple[Any, ...], *tensors: Tensor | None) -> None:
    *qkv, first, stop, prefix, bias, table, seed, causal, scale, dropout_p = problem
    batch, heads, length, _ = qkv[0].shape
    keys = qkv[1].shape[2]
    if first is not None:
        first, stop = first.long().expand(batch, length), stop.long().expand(batch, length)
    if prefix is not None:
        prefix = prefix.expand(batch, keys)
    if bias is not None:
        bias = contiguous_rows(bias.float().mT).expand(batch, heads, keys, length)
    if table is not None:
        table = contiguous_rows(table.float()).expand(heads, 2 * keys - 1)
    inputs = *map(contiguous_rows, qkv), first, stop, prefix, bias, table
    options = 0 if seed is None else int(seed), causal, scale, dropout_p
    unused = [None] * (8 - len(tensors))  # the forward pass has no gradients
    call("attention", qkv[0].dtype, *inputs, *options, *tensors, *unused)


def _forward(*problem: Any) -> list[Tensor]:
    outputs = _empty_outputs(*problem)
    _run(problem, *outputs)
    return outputs


def _backward(*arguments: Any) -> list[Tensor]:
    *problem, out, lse, grad, bias_needed, table_needed = arguments
    grads = _empty_grads(*arguments)
    bias_grads = grads[3] if bias_needed else None, grads[4] if table_needed else None
    _run(tuple(problem), out, lse, contiguous_rows(grad), *grads[:3], *bias_grads)
    return grads


def _register(name: str, extra_schema: str, kernel: Any, fake: Any) -> None:
    torch.library.define(f"pretrainer::{name}", f"({_INPUT_SCHEMA}{extra_schema}) -> Tensor[]")
    torch.library.impl(f"pretrainer::{name}", "cpu", kernel)
    torch.library.register_fake(f"pretrainer::{name}", fake)


_register("attend", "", _forward, _empty_outputs)
_register(
    "attend_back",
    ", Tensor out, Tensor lse, Tensor grad, bool bias_needed, bool table_needed",
    _backward,
    _empty_grads,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *problem: Any) -> Tensor:
        out, lse = torch.ops.pretrainer.attend(*problem)
        ctx.save_for_backward(*problem[:9], out, lse)
        ctx.options = problem[9:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, lse = ctx.saved_tensors
        needed = ctx.needs_input_grad[6:8]
        grads = torch.ops.pretrainer.attend_back(*tensors, *ctx.options, out, lse, grad, *needed)
        kv_grads = grads[1:3]
        kv_heads = tensors[1].shape[1]
        if kv_heads < grad.shape[1]:
            kv_grads = [x.unflatten(1, (kv_heads, -1)).sum(2) for x in kv_grads]
        bias = grads[3].mT.sum_to_size(tensors[6].shape) if needed[0] else None
        table = grads[4].sum(0) if needed[1] else None
        return grads[0], *kv_grads, None, None, None, bias, table, None, None, None, None


def attend(
    qkv: tuple[Tensor, ...],
    causal: bool,
    scale: float,
    dropout_p: float,
    ranges: tuple[Tensor, Tensor, Tensor | None] | None = None,
    bias: Tensor | None = None,
    table: Tensor | None = None,
) -> Tensor:
    """Attend like `scaled_dot_product_attention`, with a mask that is given by ranges of keys.

    `ranges` has the `first`, `stop` and `prefix` of a `KeyRanges`. Two biases may be added: a dense
    `bias`, and a (heads, 2 * keys - 1) `table` by a query's position minus a key's.
    """
    queries, keys, values = qkv
    if table is not None and queries.shape[2] > keys.shape[2]:
        raise ValueError("a table of distances needs at least as many keys as queries")
    seed = torch.randint(2**62, ()) if dropout_p else None
    qkv = queries, keys.type_as(queries), values.type_as(queries)
    first, stop, prefix = ranges or (None, None, None)
    options = causal, float(scale), float(dropout_p)
    return _Attention.apply(*qkv, first, stop, prefix, bias, table, seed, *options)
