"""Finds out whether a GPU can run the variable-length and the flex backend, by trying them once."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.core.errors import first_line
from pretrainer.nn.attention_backends import flex, varlen
from pretrainer.nn.attention_backends.args import Backend
from pretrainer.nn.attention_backends.dense import eager_attention
from pretrainer.nn.attention_backends.prepare import is_ampere_or_newer, prepare_args
from pretrainer.nn.config import AttentionConfig
from pretrainer.nn.masks import Mask
from pretrainer.nn.positions import PositionBias, alibi_slopes
from pretrainer.nn.sequence_batch import DocumentLimits

HEADS = 4
LENGTH = 384
GRID_SIDE = 20  # which gives at least LENGTH patches
TOLERANCE = 0.05  # rounding to bf16 gives a relative error below 0.01, and a wrong mask over 0.3
NAMES = {"varlen": "Variable-length attention", "flex": "FlexAttention"}


def accepts(backend: Backend, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether a backend's kernel is written for this dtype and head size."""
    if backend == "varlen":
        return dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= 256
    return 16 <= head_dim <= 256


def _trial_masks(device: torch.device) -> list[Mask]:
    """Return masks with documents, padding and windows, and one for cross-attention."""
    plain = Mask(2, LENGTH, LENGTH, device)
    documents = torch.arange(2 * LENGTH, device=device).view(2, -1) // 300
    packed = replace(
        plain, causal=True, documents=documents, document_limits=DocumentLimits(6, 300)
    )
    padded = replace(plain, lengths=torch.tensor([LENGTH, 150], device=device))
    cross = replace(padded, queries=100, cross=True)
    return [packed, packed.with_window(50), padded, padded.with_window(50), cross]


def _compare(
    backend: Backend,
    mask: Mask,
    dtype: torch.dtype,
    config: AttentionConfig,
    biases: frozenset[str],
) -> None:
    """Raise unless the backend's outputs and gradients are close to those of matmuls in fp32."""
    generator, device, scale = torch.Generator().manual_seed(0), mask.device, config.score_scale

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def random_heads(length: int, heads: int) -> Tensor:
        return random(2, length, heads, config.head_dim).to(dtype).transpose(1, 2).requires_grad_()

    queries = random_heads(mask.queries, HEADS)
    keys, values = (random_heads(mask.keys, config.num_kv_heads) for _ in range(2))
    inputs, bias = [queries, keys, values], None
    if biases:
        bias = PositionBias(alibi_slopes(HEADS, device) if "alibi" in biases else None)
        if "relative" in biases:
            inputs.append(random(HEADS, 2 * LENGTH - 1).requires_grad_())
            bias = bias.with_distance_table(inputs[-1])
        if "grid" in biases:
            inputs.append(random((2 * GRID_SIDE - 1) ** 2 + 3, HEADS).requires_grad_())
            bias = bias._replace(by_offset=inputs[-1], grid=(GRID_SIDE, GRID_SIDE))
    upstream = random(*queries.shape)
    if mask.lengths is not None and not mask.cross:  # the outputs at padding may differ
        real = torch.arange(LENGTH, device=device) < mask.lengths[:, None]
        upstream = upstream * real[:, None, :, None]

    def with_gradients(outputs: Tensor) -> list[Tensor]:
        weighted = outputs * upstream
        return [weighted.detach(), *torch.autograd.grad(weighted.sum(), inputs)]

    args = prepare_args(backend, mask, bias, config)
    if backend == "varlen":
        outputs = varlen.varlen_attention((queries, keys, values), args.mask)
    else:
        attend = torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)
        outputs = attend((queries, keys, values), args, scale, range(HEADS))
    exact_qkv = queries.float() * scale, keys.float(), values.float()
    exact, _ = eager_attention(
        exact_qkv, prepare_args("eager", mask, bias, config), 0, "torch", True
    )
    for actual, expected in zip(with_gradients(outputs), with_gradients(exact), strict=True):
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        if not error < TOLERANCE:
            raise ArithmeticError(f"its relative error is {error:.2g}")


@cache
def passes_trial(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    biases: frozenset[str],
) -> bool:
    """Try a backend on small inputs, forward and backward. This waits for the GPU."""
    sizes: dict[str, Any] = {"heads": HEADS, "kv_heads": HEADS // 2, "head_width": head_dim}
    config = AttentionConfig(**sizes)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            masks = _trial_masks(device)
            if backend == "varlen":
                masks = [mask for mask in masks if varlen.supports(mask, config)]
            else:  # one kernel serves all masks
                masks = masks[:1]
            with torch.autocast(device.type, enabled=False):
                for mask in masks:
                    _compare(backend, mask, dtype, config, biases)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing kernel or compiler may fail in any way
        notice(
            f"{NAMES[backend]} does not work here ({first_line(error)}). Using slower attention."
        )
        return False
    return True


def works(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    biases: frozenset[str],
) -> bool:
    """Return whether `varlen` or `flex` can be used on `device`, with these kinds of bias."""
    if not is_ampere_or_newer(device) or not accepts(backend, dtype, head_dim):
        return False
    if backend == "flex" and flex.failed_calls:
        return False
    return passes_trial(backend, device, dtype, head_dim, biases)
