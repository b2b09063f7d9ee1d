"""What the tests of attention share: the kinds of mask, a reference, and a CPU's stand-ins.

The reference builds its mask and its biases from their definitions, and shares no code with the
backends.
"""

import math
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from pretrainer.data.sampling.collate import collate
from pretrainer.nn.attention import Attention
from pretrainer.nn.config import Kernels
from pretrainer.nn.kernels import set_kernels
from pretrainer.nn.sequence_batch import DocumentLimits, SequenceBatch, pad, unpad
from pretrainer.nn.transformer import Transformer

from support import arch_of

HEADS = 4


class Case(NamedTuple):
    """A kind of attention. A window is given as a fraction of the length."""

    mask: str = "causal"
    batch: str = ""  # what the batch has: documents, padding, unpadded, prefix or holes
    positions: tuple[str, ...] = ()
    window: float = 0
    local: float = 0
    cross: bool = False
    scaled: bool = True

    @property
    def is_irregular(self):
        """Whether SDPA needs a dense mask or bias."""
        in_batch = "documents" in self.batch or "prefix" in self.batch
        return bool(self.positions or self.window or self.local or in_batch)

    @property
    def fits_old_varlen(self):
        """Whether the `varlen_attn` of torch 2.10, which has no window and no scale, is enough."""
        return self.scaled and not self.window and not self.local


CASES = {
    "causal": Case(),
    "unpadded causal": Case(batch="padding unpadded"),
    "documents": Case(batch="documents padding"),
    "unpadded documents": Case(batch="documents padding unpadded"),
    "window": Case(window=0.13),
    "documents and window": Case(batch="documents", window=0.13),
    "padding": Case("fully_visible", "padding"),
    "unpadded": Case("fully_visible", "padding unpadded", scaled=False),
    "local": Case("fully_visible", "padding", local=0.07),
    "unpadded local": Case("fully_visible", "padding unpadded", local=0.07),
    "prefix": Case("causal_with_prefix", "prefix padding"),
    "prefix with holes": Case("causal_with_prefix", "prefix holes"),
    "cross": Case(batch="padding", cross=True),
    "unpadded cross": Case(batch="padding unpadded", cross=True),
    "alibi": Case(batch="documents", positions=("alibi",)),
    "relative": Case("fully_visible", "padding", ("relative",), scaled=False),
    "causal relative": Case(positions=("relative", "alibi")),
    "grid": Case("fully_visible", positions=("grid",)),
}
VARLEN_CASES = [name for name, case in CASES.items() if not case.positions and "prefix" not in name]


def grid_of(length):
    rows = max(x for x in range(1, math.isqrt(length - 1) + 1) if (length - 1) % x == 0)
    return rows, (length - 1) // rows


def build_stack(case, length, head_dim=16, layers=1, **kernels):
    """Build a stack that has the attention of `case`, and grouped queries."""
    arch = arch_of("llama", layers, HEADS * head_dim, 96, length, heads=HEADS, kv_heads=2)
    arch = arch.with_settings(
        mask=case.mask,
        positions=case.positions,
        window=int(case.window * length) or None,
        local_layers=tuple(range(layers)) if case.local else (),
        local_distance=int(case.local * length) or 1,
        attention_scale=case.scaled,
        decoder_layers=layers if case.cross else 0,
    )
    config = arch.stack_config(decoder=case.cross)
    stack = Transformer(
        replace(config, patch_grid=grid_of(length) if "grid" in case.positions else None)
    )
    generator = torch.Generator().manual_seed(0)
    for name, weight in stack.named_parameters():
        std = weight.shape[-1] ** -0.5 if name.startswith("blocks.") and weight.ndim > 1 else 1
        if name.endswith("query.weight") and not case.scaled:
            std *= head_dim**-0.5
        weight.detach().copy_(std * torch.randn(weight.shape, generator=generator))
    set_kernels(stack, Kernels(**kernels))
    return stack


def make_sequences(case, length, device="cpu", seed=0):
    """Return two rows, whose boundaries do not fall on the edges of a kernel's tiles."""
    rng, examples = np.random.default_rng(seed), []
    for row, size in enumerate([length, length * 2 // 5 if "padding" in case.batch else length]):
        example = {"inputs": np.zeros(size, int)}
        if "documents" in case.batch:
            starts = rng.integers(1, size, 2 + seed)
            example["documents"] = np.cumsum(np.isin(np.arange(size), [*starts, starts[0] + 1]))
        if "prefix" in case.batch:
            example["segments"] = (np.arange(size) > size * (0.9, 0.3)[row]).astype(int)
        if "holes" in case.batch:
            example["segments"][size // 5 : size // 4] = 1
        examples.append(example)
    arrays = collate(examples)
    batch = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    limits = arrays.get("documents.limits")
    return SequenceBatch(
        batch["inputs"],
        batch.get("inputs.lengths"),
        batch["inputs.indices"] if "unpadded" in case.batch else None,
        batch.get("segments"),
        documents=batch.get("documents"),
        document_limits=None if limits is None else DocumentLimits(*limits.shape[:2]),
    )


def _real(sequences):
    real = sequences.token_mask
    return torch.ones_like(sequences.tokens, dtype=torch.bool) if real is None else real


def expected_mask(case, sequences, source=None):
    """Return the (batch, queries, keys) mask by its definition. Only real queries matter."""
    length = sequences.tokens.shape[1]
    if source is not None:
        return _real(source)[:, None].expand(-1, length, -1)
    ahead = sequences.token_indices - sequences.token_indices[:, None]
    visible = _real(sequences)[:, None].expand(-1, length, -1)
    if case.mask == "causal":
        visible = visible & (ahead <= 0)
    if case.mask == "causal_with_prefix":
        visible = visible & ((ahead <= 0) | (sequences.segments == 0)[:, None])
    if sequences.documents is not None:
        visible = visible & (sequences.documents[:, None] == sequences.documents[..., None])
    if case.window:
        visible = visible & (ahead > -int(case.window * length))
    if case.local:
        visible = visible & (ahead.abs() <= int(case.local * length))
    return visible | (ahead == 0)


def _expected_bias(case, stack, length, device):
    from transformers.models.t5.modeling_t5 import T5Attention

    position = torch.arange(length, device=device)
    ahead, bias = position - position[:, None], 0
    if "alibi" in case.positions:
        slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256], device=device)
        bias = bias - slopes[:, None, None] * ahead.abs()
    if "relative" in case.positions:
        buckets = T5Attention._relative_position_bucket(ahead, case.mask != "causal")
        bias = bias + stack.distances(buckets).permute(2, 0, 1) * stack.blocks[0].attention.scale
    if "grid" in case.positions:
        rows, columns = grid_of(length)
        patches = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).to(device)
        down, across = (patches[:, None] - patches).unbind(-1)
        count = (2 * rows - 1) * (2 * columns - 1)
        index = torch.full_like(ahead, count + 2)
        index[1:, 1:] = (down + rows - 1) * (2 * columns - 1) + across + columns - 1
        index[0, 1:], index[1:, 0] = count, count + 1
        bias = bias + stack.offsets[0](index).permute(2, 0, 1)
    return bias


def _dense_attention(queries, keys, values, visible, scale, bias=0):
    """Attend over (..., length, heads, head_dim) tensors. Return the outputs and the scores."""
    keys, values = (
        x.repeat_interleave(queries.shape[-2] // x.shape[-2], -2) for x in (keys, values)
    )
    scores = torch.einsum("...qhd,...khd->...hqk", queries, keys) * scale + bias
    scores = scores.masked_fill(~visible.unsqueeze(-3), -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), values), scores


def results(case, stack, sequences, reference=False):
    """Return the stack's outputs at the real tokens, and all gradients of a function of them.

    With `reference`, every attention layer computes its definition with dense tensors.
    """
    generator, device = torch.Generator().manual_seed(1), sequences.tokens.device
    length = sequences.tokens.shape[1]
    hidden, upstream, memory = (
        torch.randn(2, size, stack.config.hidden_size, generator=generator).to(device)
        for size in (length, length, length + 21)
    )
    leaves = {"hidden": hidden.requires_grad_(), **dict(stack.named_parameters())}
    source = make_sequences(case, length + 21, device)
    cross_args = None
    if case.cross:
        leaves["memory"] = memory.requires_grad_()
        cross_args = stack.cross_attention_args(sequences, source, unpad(memory, source.unpadded))

    def by_definition(layer, inputs, args, cache=None):
        inputs, crosses = pad(inputs, sequences.unpadded), args.memory is not None
        keyed = memory if crosses else inputs
        parts = layer.query(inputs), layer.key(keyed), layer.value(keyed)
        outputs, _ = _dense_attention(
            *(part.unflatten(-1, (-1, layer.head_dim)) for part in parts),
            expected_mask(case, sequences, source if crosses else None),
            layer.scale,
            0 if crosses else _expected_bias(case, stack, length, device),
        )
        return unpad(layer.output(outputs.flatten(2)), sequences.unpadded), None

    with mock.patch.object(Attention, "forward", by_definition if reference else Attention.forward):
        outputs = stack(unpad(hidden, sequences.unpadded), sequences, cross_args=cross_args)
        outputs = pad(outputs, sequences.unpadded)[_real(sequences)].float()
        if not torch.is_grad_enabled():
            return {"outputs": outputs}
        with torch.autocast(device.type, enabled=False):
            loss = (outputs * upstream[_real(sequences)]).sum()
            gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {"outputs": outputs.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_close(actual, expected, tolerance):
    errors = {
        name: float((x - expected[name]).norm() / expected[name].norm())
        for name, x in actual.items()
    }
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def _flash_forward(
    queries,
    keys,
    values,
    query_offsets,
    key_offsets,
    max_queries,
    max_keys,
    dropout_p,
    causal,
    return_debug_mask,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    **_,
):
    """Compute what FlashAttention's variable-length kernel does, and assert what it relies on."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and not dropout_p
    assert queries.dtype == keys.dtype == values.dtype and query_offsets.shape == key_offsets.shape
    for offsets, total, bound in (
        (query_offsets, len(queries), max_queries),
        (key_offsets, len(keys), max_keys),
    ):
        assert offsets[0] == 0 and offsets[-1] == total, "some tokens would stay uninitialised"
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= bound
    query, key = torch.arange(len(queries)), torch.arange(len(keys))
    query_piece = torch.searchsorted(query_offsets, query, right=True)
    key_piece = torch.searchsorted(key_offsets, key, right=True)
    # The kernel aligns a sequence's last query with its last key.
    ahead = (key - key_offsets[key_piece]) - (query - query_offsets[query_piece])[:, None]
    visible = query_piece[:, None] == key_piece
    for limit, distance in (window_size_left, -ahead), (0 if causal else window_size_right, ahead):
        if limit is not None and limit >= 0:
            visible = visible & (distance <= limit)
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    outputs, scores = _dense_attention(
        queries.float(), keys.float(), values.float(), visible, scale
    )
    unused = torch.empty(0)
    return outputs.type_as(queries).contiguous(), scores.logsumexp(-1), unused, unused, unused


def _flash_backward(grad, queries, keys, values, out, lse, *layout, **options):
    *layout, _, _ = layout
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():  # allow autograd
        qkv = [x.detach().requires_grad_() for x in (queries, keys, values)]
        outputs = _flash_forward(*qkv, *layout, False, **options)[0]
        return tuple(x.contiguous() for x in torch.autograd.grad(outputs, qkv, grad))


@contextmanager
def gpu_kernels_on_cpu():
    """Give the CPU the operators behind `varlen_attn`, and let FlexAttention's eager version train.

    PyTorch's own Python code still runs, with its checks and its backward formulas.
    """
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
    ):
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield
