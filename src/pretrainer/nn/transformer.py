"""The Transformer block, and a stack of them."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrainer.nn.attention import Attention, Mask, document_mask
from pretrainer.nn.cache import LayerCache
from pretrainer.nn.config import Architecture, Kernels
from pretrainer.nn.linear import project
from pretrainer.nn.norm import make_norm
from pretrainer.nn.rotary import Rotation, rotation


def _relu2(inputs: Tensor) -> Tensor:
    return F.relu(inputs).square()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": _relu2,
    "gelu": F.gelu,
    "gelu_fast": partial(F.gelu, approximate="tanh"),
}


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[shape.activation]
        self.gate = nn.Linear(shape.width, shape.ffn_width, shape.ffn_bias) if shape.gated else None
        self.up = nn.Linear(shape.width, shape.ffn_width, shape.ffn_bias)
        self.output = nn.Linear(shape.ffn_width, shape.width, shape.ffn_bias)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        if self.gate is None:
            inner = self.activation(project(hidden, (self.up,), kernels.matmul)[0])
        else:
            gate, up = project(hidden, (self.gate, self.up), kernels.matmul)
            inner = self.activation(gate) * up
        return project(inner, (self.output,), kernels.matmul)[0]


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.attention_norm = make_norm(shape)
        self.attention = Attention(shape)
        self.ffn_norm = make_norm(shape)
        self.ffn = FeedForward(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def compute(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        mask: Mask,
        cache: LayerCache | None,
        kernels: Kernels,
    ) -> Tensor:
        mixed = self.attention(self.attention_norm(hidden), rotation, mask, cache, kernels)
        hidden = hidden + self.dropout(mixed)
        return hidden + self.dropout(self.ffn(self.ffn_norm(hidden), kernels))

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        mask: Mask,
        cache: LayerCache | None,
        kernels: Kernels,
    ) -> Tensor:
        compute = _compiled_block() if kernels.compile else Block.compute
        if kernels.recompute:
            compute = partial(checkpoint, compute, use_reentrant=False)
        return compute(self, hidden, rotation, mask, cache, kernels)


@cache
def _compiled_block() -> Callable[..., Tensor]:
    """One compiled graph serves every block, so compilation time does not grow with depth."""
    return torch.compile(Block.compute, dynamic=False)


class Transformer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = make_norm(shape)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        kernels: Kernels,
        documents: Tensor | None = None,
        mask: Mask = None,
        cache: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        if documents is not None:
            mask = document_mask(documents, kernels.attention)
        angles = rotation(self.shape, positions) if self.shape.positions == "rotary" else None
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, angles, mask, cache[index] if cache else None, kernels)
        return self.norm(hidden)
