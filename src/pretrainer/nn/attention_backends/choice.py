"""Chooses the backend for an attention layer. No choice depends on the values in a tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pretrainer.nn.attention_backends import check, varlen
from pretrainer.nn.attention_backends.args import Backend
from pretrainer.nn.config import BlockConfig, Kernels
from pretrainer.nn.masks import Mask

MAX_DENSE_LENGTH = 2048  # longer sequences get no dense mask or bias
MIN_FLEX_LENGTH = 256  # shorter sequences have no tiles to skip


@dataclass(frozen=True)
class AttentionCall:
    """Everything that decides the backend of one layer, for one batch."""

    block: BlockConfig
    mask: Mask
    biases: frozenset[str]  # the kinds of position bias
    kernels: Kernels
    dtype: torch.dtype
    training: bool
    deterministic: bool
    cached: bool = False  # whether there is a KV cache

    @property
    def is_long(self) -> bool:
        return self.mask.queries > MAX_DENSE_LENGTH

    @property
    def is_irregular(self) -> bool:
        """Whether SDPA would need a mask or a bias with an entry for each query and key."""
        return self.mask.is_irregular or bool(self.biases)

    def works(self, backend: Backend) -> bool:
        head_dim = self.block.attention.head_dim
        return check.works(backend, self.mask.device, self.dtype, head_dim, self.biases)


def _flex_pays(call: AttentionCall) -> bool:
    # A learned bias's gradient is summed with atomic additions, which are slow and have no order.
    if call.training and call.biases - {"alibi"} and (call.deterministic or not call.is_long):
        return False
    if call.kernels.compile:
        return call.mask.queries >= MIN_FLEX_LENGTH
    # The kernel would be compiled for this alone, and in fp32 it does not use the tensor cores.
    return call.is_long and call.dtype != torch.float32


def choose_backend(call: AttentionCall, works: Callable[[Backend], bool]) -> Backend:
    """Return the backend that `Kernels.attention` names if it applies, and otherwise the best one.

    `works` says whether the device can run `varlen` or `flex`.
    """
    mask, attention, requested = call.mask, call.block.attention, call.kernels.attention
    if requested == "eager" or (attention.residual and not call.block.cross_attention):
        return "eager"
    if mask.explicit is not None or mask.past:
        return "sdpa"
    sdpa: Backend = "chunked" if call.is_long and call.is_irregular else "sdpa"
    if requested == "sdpa" or call.cached:
        return sdpa
    if requested == "native":  # the kernel in C takes the bias of a grid only as a dense tensor
        return sdpa if call.is_long and "grid" in call.biases else "native"
    if mask.queries == 1 or (call.training and call.block.dropout["attention"]):
        return sdpa
    if requested == "flex":
        return "flex"
    # `works` is asked even for a plain mask, so that its trial is over before the first step.
    if not call.biases and (requested == "varlen" or works("varlen")):
        has_padding = mask.lengths is not None or mask.unpadded_queries is not None
        wanted = requested == "varlen" or mask.is_irregular or has_padding
        if wanted and varlen.supports(mask, attention):
            return "varlen"
    return "flex" if call.is_irregular and _flex_pays(call) and works("flex") else sdpa
