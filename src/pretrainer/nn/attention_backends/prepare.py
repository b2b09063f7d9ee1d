"""Converts a `Mask` and a `PositionBias` to the forms that a backend takes."""

import torch

from pretrainer.nn.attention_backends import flex, varlen
from pretrainer.nn.attention_backends.args import AttentionArgs, Backend
from pretrainer.nn.config import AttentionConfig
from pretrainer.nn.masks import Mask
from pretrainer.nn.positions import PositionBias


def is_ampere_or_newer(device: torch.device) -> bool:
    """Return whether `device` is a GPU that FlashAttention and FlexAttention are written for."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def prepare_args(
    backend: Backend,
    mask: Mask,
    bias: PositionBias | None,
    config: AttentionConfig,
    compiled: bool = False,
) -> AttentionArgs:
    """Return the arguments with which `backend` applies `mask` and `bias`."""
    if backend == "varlen":  # which takes unpadded tokens as they are
        return AttentionArgs(mask.is_causal, backend, varlen.build_layout(mask, config, compiled))
    args = AttentionArgs(
        mask.is_causal,
        backend,
        position_bias=bias,
        repeat_kv=mask.device.type == "cuda" and not is_ampere_or_newer(mask.device),
        unpadded_queries=mask.unpadded_queries,
        unpadded_keys=mask.unpadded_keys,
    )
    if backend == "flex":
        return args._replace(mask=flex.build_mask(mask))
    if backend == "chunked":
        return args._replace(mask=mask.key_ranges())
    if backend == "native":
        needs_ranges = mask.is_irregular or mask.lengths is not None
        return args._replace(mask=mask.key_ranges() if needs_ranges else None)
    if bias is not None:
        queries = range(mask.past, mask.past + mask.queries)
        args = args._replace(bias=bias.dense(range(config.num_heads), queries, range(mask.keys)))
    return args._replace(mask=mask.dense(), position_bias=None)
