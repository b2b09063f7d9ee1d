"""The full description of a network, and of the code paths that run it."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from pretrainer.core.config import Count, Section

IGNORE = -100  # the label of a position that is not scored
Matmul = Literal["torch", "onednn", "native"]  # what multiplies fp32 matrices on a CPU


class RopeScaling(Section):
    """Stretches rotary positions over a longer context."""

    type: Literal["linear", "llama3"]
    factor: float = Field(ge=1)
    original_max_position_embeddings: Count | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0

    @model_validator(mode="after")
    def _llama3_is_complete(self) -> Self:
        if self.type == "llama3" and self.original_max_position_embeddings is None:
            raise ValueError("type llama3 also needs original_max_position_embeddings.")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("set high_freq_factor above low_freq_factor.")
        return self


class Architecture(Section):
    """Everything that decides a model's parameters and its function. Families are presets of it."""

    family: str
    vocab_size: Count
    max_positions: Count
    layers: Count
    width: Count
    heads: Count
    kv_heads: Count
    head_width: Count
    ffn_width: Count
    tie_embeddings: bool = False
    dropout: float = Field(default=0.0, ge=0, lt=1)
    norm: Literal["rms", "plain_rms", "layer"] = "rms"  # plain_rms has no gain
    norm_eps: PositiveFloat = 1e-6
    embedding_norm: bool = False
    qk_norm: bool = False
    activation: Literal["silu", "relu2", "gelu", "gelu_fast", "relu"] = "silu"
    gated: bool = False
    attention_bias: bool = False
    ffn_bias: bool = False
    positions: Literal["rotary", "learned"] = "rotary"
    rope_base: PositiveFloat = 10_000.0
    rope_reversed: bool = False
    rope_scaling: RopeScaling | None = None
    logit_cap: PositiveFloat | None = None
    init: Literal["normal", "scaled", "zero_output"] = "normal"

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"set model.kv_heads to a divisor of model.heads={self.heads}, not {self.kv_heads}."
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(
                f"rotary positions need heads of even width, not {self.head_width}. "
                "Change model.width or model.heads."
            )
        if self.positions != "rotary" and self.rope_scaling:
            raise ValueError(f"{self.family} has no rotary positions. Remove model.rope_scaling.")
        return self

    @property
    def block_weights(self) -> int:
        """Entries of all the blocks' matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_width
        return self.layers * self.width * (attention + (3 if self.gated else 2) * self.ffn_width)

    @property
    def active_weights(self) -> int:
        """Entries that multiply every token: the blocks and the output head."""
        return self.block_weights + self.vocab_size * self.width

    @property
    def weights(self) -> int:
        """Entries of every matrix and table; only gains and biases are left out."""
        rows = 0 if self.tie_embeddings else self.vocab_size
        rows += self.max_positions if self.positions == "learned" else 0
        return self.active_weights + rows * self.width

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward operations, counting the causal half of attention."""
        return 6 * (self.active_weights + self.layers * self.heads * self.head_width * seq_len)


class Kernels(Section):
    """Code paths that change speed and rounding, never the function. The defaults are plain."""

    matmul: Matmul = "torch"
    attention: Literal["sdpa", "products", "flex"] = "sdpa"
    loss: Literal["whole", "chunked"] = "whole"
    compile: bool = False
    recompute: bool = False
