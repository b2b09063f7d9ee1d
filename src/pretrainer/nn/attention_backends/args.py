"""The arguments that a stack of blocks prepares once, and passes to each attention layer."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from pretrainer.nn.positions import PositionBias
from pretrainer.nn.rotary import Rotation
from pretrainer.nn.sequence_batch import Unpadded

QKV = tuple[Tensor, Tensor, Tensor]  # each is (batch, heads, length, head_dim)
Backend = Literal["sdpa", "eager", "chunked", "native", "varlen", "flex"]


class AttentionArgs(NamedTuple):
    """What an attention layer needs beside the hidden states: masks, positions and padding."""

    causal: bool  # if true, a mask may only hide further keys
    backend: Backend = "sdpa"
    # The backend's form of a `Mask`. None hides nothing or, with `causal`, only the future.
    mask: Any = None
    bias: Tensor | None = None  # (batch or 1, heads, queries, keys), added to the scaled scores
    position_bias: PositionBias | None = None  # added too, by a backend that needs no dense one
    repeat_kv: bool = False  # this GPU's fused SDPA needs a key head for each query head
    rotation: Rotation | None = None
    # If given, the layer pads its queries or keys for the backend.
    unpadded_queries: Unpadded | None = None
    unpadded_keys: Unpadded | None = None
    memory: Tensor | None = None  # the encoder's states, for cross-attention
    first_only: bool = False  # each row's first token is the only query
    output_indices: Tensor | None = None  # if given, only these tokens are kept after attention

    def select_outputs(self, states: Tensor) -> Tensor:
        """Drop the tokens whose outputs are not needed."""
        if self.output_indices is not None:
            return states.flatten(0, 1).index_select(0, self.output_indices)[None]
        return states[:, :1] if self.first_only else states
