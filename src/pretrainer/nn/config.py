"""The configs that layers are built from, and the choice of kernels. This does not import torch.

The sections are the parts of an `Architecture`. The dataclasses at the end combine the sections and
sizes that one module needs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pretrainer.core.config import Count, Section, Whole
from pretrainer.media.config import Patches

IGNORE = -100  # the label of a position that is not scored
Matmul = Literal["torch", "onednn", "native"]  # the backend for fp32 matmuls on a CPU
AttentionKernel = Literal["auto", "sdpa", "eager", "varlen", "flex", "native"]
Head = Literal["lm", "mlm", "bilm", "sp", "cls", "clr", "tag", "span", "choice"]
TASK_HEADS: tuple[Head, ...] = ("cls", "tag", "span", "choice")
POOLING_HEADS = frozenset({"cls", "clr", "choice"})
Problem = Literal["single_label", "multi_label", "regression"]
Modality = Literal["text", "images", "text with images", "text beside images", "speech"]
Encoder = Literal["transformer", "rnn", "lstm", "gru", "birnn", "bilstm", "bigru", "gatedcnn"]
Activation = Literal["gelu", "gelu_fast", "quick_gelu", "relu", "relu2", "silu", "linear"]
Pooling = Literal["first", "last", "mean", "max"]
Sinusoids = Literal["halves", "interleaved", "fairseq"]
Init = Literal["normal", "scaled", "zero_output"]
MAX_REGULARIZATION = 2.0
EXPERT_ALIGNMENT = 8  # PyTorch's grouped matmul needs rows of a multiple of 16 bytes
# Where dropout acts. `attention` is on the probabilities, and `activation` inside the feed-forward.
DropoutSite = Literal[
    "embedding", "attention", "attention_output", "activation", "ffn_output", "classifier"
]


def _aliases(**aliases: str) -> BeforeValidator:
    return BeforeValidator(lambda name: aliases.get(name, name) if isinstance(name, str) else name)


def _as_tuple(names: Any) -> Any:
    if isinstance(names, str):
        return () if names == "none" else (names,)
    return names


Visibility = Annotated[
    Literal["causal", "fully_visible", "causal_with_prefix"], _aliases(prefix="causal_with_prefix")
]
# `plain_rms` is RMSNorm without a weight.
Norm = Annotated[Literal["layer", "rms", "plain_rms"], _aliases(normal="layer", t5="rms")]
Positions = Annotated[
    tuple[Literal["learned", "sinusoidal", "relative", "rotary", "alibi", "grid"], ...],
    BeforeValidator(_as_tuple),
]
# For each head, the name of each prediction and the batch key that holds its labels.
PREDICTIONS: dict[Head, dict[str, str]] = {
    "lm": {"lm": "labels"},
    "mlm": {"mlm": "labels"},
    "bilm": {"forward": "labels", "backward": "backward_labels"},
    "sp": {"sp": "class"},
    "cls": {"cls": "class"},
    "clr": {},
    "tag": {},
    "span": {},
    "choice": {},
}


# The keys that each kind of scaling has beside its factor.
ROPE_KEYS = {
    "linear": (),
    "ntk": (),
    "dynamic": (),
    "yarn": ("beta_fast", "beta_slow", "attention_factor", "truncate"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}


class RopeScaling(Section):
    """RoPE scaling, which extends the context. The keys have the same names in `transformers`."""

    type: Literal["linear", "ntk", "dynamic", "yarn", "llama3"]
    """The method of RoPE scaling."""
    factor: float = Field(ge=1)
    """The factor by which the context grows."""
    original_max_position_embeddings: Count | None = None
    """The context length before any scaling. The default is the model's own."""
    low_freq_factor: PositiveFloat = 1.0
    """`llama3` scales the frequencies with fewer rotations than this in the original context."""
    high_freq_factor: PositiveFloat = 4.0
    """`llama3` keeps the frequencies with more rotations than this in the original context."""
    beta_fast: PositiveFloat = 32.0
    """`yarn` keeps the frequencies with more rotations than this in the original context."""
    beta_slow: PositiveFloat = 1.0
    """`yarn` scales the frequencies with fewer rotations than this in the original context."""
    attention_factor: PositiveFloat | None = None
    """`yarn` multiplies queries and keys by this factor. The default follows from `factor`."""
    truncate: bool = True
    """Whether `yarn` rounds the ends of its interpolated range to whole dimensions."""

    @model_validator(mode="before")
    @classmethod
    def _accept_rope_type(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {"type" if key == "rope_type" else key: value for key, value in values.items()}
        return values

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for kind, keys in ROPE_KEYS.items():
            for key in keys:
                if kind != self.type and getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} goes with the type {kind}. Remove it.")
        if self.high_freq_factor <= self.low_freq_factor or self.beta_fast < self.beta_slow:
            raise ValueError(
                "set high_freq_factor above low_freq_factor, and beta_fast above beta_slow."
            )
        return self

    def parameters(self) -> dict[str, Any]:
        """Return these settings as the `rope_parameters` of a `transformers` config."""
        keys = ["factor", *ROPE_KEYS[self.type]]
        if self.type in ("yarn", "llama3"):
            keys.append("original_max_position_embeddings")
        values = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        return {"rope_type": self.type, **values}


class Lora(Section):
    rank: Count = 16
    """The LoRA rank."""
    alpha: PositiveFloat | None = None
    """The LoRA alpha, which scales an adapter by `alpha / rank`. The default is twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout probability on each LoRA adapter's input."""
    targets: Annotated[tuple[str, ...], BeforeValidator(_as_tuple)] = ()
    """The layers that get an adapter, such as `q_proj`. By default, all linear layers in blocks."""

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        if value is True:
            return {}
        return {"rank": value} if isinstance(value, str | int) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class Subsampler(Section):
    """The convolutions before a speech encoder. A GLU halves each one's output channels."""

    bins: Count
    channels: Count
    kernel_sizes: tuple[Count, ...] = (5, 5)

    @model_validator(mode="after")
    def _check_kernel_sizes(self) -> Self:
        if len(self.kernel_sizes) != 2 or not all(size % 2 for size in self.kernel_sizes):
            raise ValueError("speech needs two convolutions, each of an odd size.")
        return self

    def conv_shapes(self, hidden_size: int) -> list[tuple[int, int, int]]:
        """Return each convolution's output channels, input channels and kernel size."""
        first, second = self.kernel_sizes
        return [(self.channels, self.bins, first), (2 * hidden_size, self.channels // 2, second)]


class LayerSection(Section):
    """The settings of one kind of layer.

    A field's alias is its flat name, which the `model` section, the family presets and stored
    files use. `Architecture` converts between the flat names and these sections.
    """


class EmbeddingConfig(LayerSection):
    """How tokens, image patches or audio frames become the first hidden states."""

    size: Count | None = Field(default=None, alias="embedding_width")  # if not the hidden size
    norm: bool = Field(default=False, alias="embedding_norm")
    extra_norm: bool = False  # a second norm after the first, as in TencentPretrain's dual encoders
    joint_norm: bool = False  # the norm comes after a text and its image are concatenated
    scaled: bool = Field(default=False, alias="scale_embeddings")  # by sqrt(size)
    segments: Whole = 0  # the number of token types
    shared: bool = Field(default=True, alias="share_embedding")  # by the encoder and the decoder
    patches: Patches | None = None
    patch_bias: bool = True
    patch_mask: bool = False  # there is a learned vector for masked patches
    speech: Subsampler | None = None


class PositionConfig(LayerSection):
    """The position embeddings, rotary positions and attention biases."""

    kinds: Positions = Field(default=("rotary",), alias="positions")
    sinusoids: Sinusoids = "halves"
    relative_buckets: Annotated[Count, Field(ge=4)] = 32
    relative_distance: Count = 128
    grid_per_layer: bool = False  # each layer has its own bias for the offsets between patches
    rope_base: PositiveFloat = 10_000.0
    local_rope_base: PositiveFloat = 10_000.0  # for the layers with local attention
    rope_reversed: bool = False
    rope_scaling: RopeScaling | None = None

    @property
    def has_attention_bias(self) -> bool:
        """Whether attention adds a bias, which depends on the distance, to its scores."""
        return "relative" in self.kinds or "alibi" in self.kinds


class NormConfig(LayerSection):
    """LayerNorm or RMSNorm, and where it is applied."""

    kind: Norm = Field(default="rms", alias="norm")
    eps: PositiveFloat = Field(default=1e-6, alias="norm_eps")
    bias: bool = Field(default=True, alias="norm_bias")
    position: Literal["pre", "post"] = Field(default="pre", alias="norm_position")
    # If false, the first block has no attention norm, and relies on the embedding's norm.
    before_first_attention: bool = Field(default=True, alias="first_norm")


class AttentionConfig(LayerSection):
    """Multi-head or grouped-query attention."""

    num_heads: Count = Field(alias="heads")
    num_kv_heads: Count = Field(alias="kv_heads")
    head_dim: Count = Field(alias="head_width")
    qk_norm: bool = False
    qk_norm_weight: bool = Field(default=False, alias="qk_gain")  # such a norm comes before RoPE
    qk_norm_across_heads: bool = False  # one norm spans all of a token's heads, as in OLMoE
    clip_qkv: PositiveFloat | None = None  # bounds the queries, keys and values before RoPE
    scaled: bool = Field(default=True, alias="attention_scale")  # by 1 / sqrt(head_dim)
    bias: bool = Field(default=False, alias="attention_bias")
    output_bias: bool = Field(default=True, alias="attention_output_bias")  # only if `bias` is set
    key_bias: bool = Field(default=True, alias="attention_key_bias")  # only if `bias` is set
    sliding_window: Count | None = Field(default=None, alias="window")  # counts the query itself
    residual: bool = Field(default=False, alias="residual_attention")  # as in RealFormer
    local_layers: tuple[Whole, ...] = ()  # these see only `local_distance` tokens each way
    local_distance: Count = 64

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5 if self.scaled else 1.0


class FeedForwardConfig(LayerSection):
    """The MLP of a Transformer block."""

    intermediate_size: Count = Field(alias="ffn_width")
    activation: Activation = "silu"
    gated: bool = False
    bias: bool = Field(default=False, alias="ffn_bias")


class MoeConfig(LayerSection):
    """The mixture of experts that takes the place of the MLP, unless there are no experts."""

    num_experts: Whole = Field(default=0, alias="experts")
    top_k: Whole = Field(default=0, alias="active_experts")
    intermediate_size: Whole = Field(default=0, alias="expert_width")
    dense_layers: tuple[Whole, ...] = ()  # these keep the MLP
    normalize: bool = Field(default=True, alias="normalize_routing")  # a token's weights sum to 1
    load_balancing: NonNegativeFloat = 0.02  # this and the next are weights in the training loss
    router_z_loss: NonNegativeFloat = 0.001


class CnnConfig(LayerSection):
    """The gated CNN encoder."""

    kernel_size: Count = 4
    block_size: Count = 2  # layers between residual connections


class HeadConfig(LayerSection):
    """The output heads."""

    kinds: tuple[Head, ...] = Field(default=("lm",), alias="targets")
    tied: bool = Field(default=False, alias="tie_embeddings")
    bias: bool = Field(default=False, alias="head_bias")
    scaled: bool = Field(default=False, alias="scale_outputs")  # by hidden_size ** -0.5, as in T5
    logit_cap: PositiveFloat | None = None
    pooling: Pooling = "first"
    classifier: Literal["tanh", "transform", "linear", "bare", "score"] = "tanh"
    transform: bool = Field(default=True, alias="head_transform")  # a dense layer in the mlm head
    feature_size: Count | None = None  # of the vectors that the contrastive head compares
    labels: tuple[str, ...] = ()
    problem: Problem = "single_label"
    label_groups: tuple[Count, ...] = ()  # the number of labels of each head, if there are several
    crf: bool = False


class FinetuningConfig(LayerSection):
    """The LoRA adapters, and which parameters are trained."""

    lora: Lora | None = None
    trainable: Literal["all", "adapters", "embeddings", "new_embeddings"] = "all"
    first_new_token: Count | None = None  # ids from this one on were added to a pretrained model


@dataclass(frozen=True)
class InputConfig:
    """What an embedding module is built from."""

    size: int  # of the embeddings
    projected_size: int | None  # the hidden size, if a linear layer projects the embeddings to it
    vocab_size: int
    max_positions: int
    embedding: EmbeddingConfig
    positions: PositionConfig
    norm: NormConfig
    dropout: float


@dataclass(frozen=True)
class BlockConfig:
    """What one Transformer block is built from. The blocks of a stack may differ."""

    hidden_size: int
    attention: AttentionConfig
    ffn: FeedForwardConfig
    norm: NormConfig
    dropout: Mapping[DropoutSite, float]
    rope_base: float
    local_distance: int | None = None  # if set, a query sees only this many tokens each way
    attention_norm: bool = True  # whether self-attention has a norm
    cross_attention: bool = False
    layer_scale: bool = False
    moe: MoeConfig | None = None  # if set, the feed-forward module is a mixture of experts

    @property
    def window(self) -> int | None:
        """The greatest distance at which a query sees a key in self-attention, if there is one."""
        if self.local_distance is not None:
            return self.local_distance
        sliding_window = self.attention.sliding_window
        return None if sliding_window is None else sliding_window - 1


@dataclass(frozen=True)
class StackConfig:
    """What a stack of Transformer blocks is built from."""

    blocks: tuple[BlockConfig, ...]  # one for each layer
    hidden_size: int
    mask: Visibility
    positions: PositionConfig  # with an attention bias, all layers need the same heads
    norm: NormConfig
    patch_grid: tuple[int, int] | None = None  # rows and columns, for `grid` positions
    share_layers: bool = False  # all layers use the first block's weights
    mean_first: bool = False  # before the last norm, the first state becomes the others' mean
    output_dropout: float = 0.0  # after the last norm
    training_gain: float = 1.0  # multiplies the last states, but not in evaluation mode

    @property
    def biases(self) -> frozenset[str]:
        """The kinds of position that add a bias to the scores of self-attention."""
        kinds = frozenset(self.positions.kinds) & {"relative", "alibi"}
        return kinds | {"grid"} if self.patch_grid else kinds


@dataclass(frozen=True)
class RecurrentConfig:
    """What a recurrent encoder is built from."""

    cell: str  # rnn, lstm or gru
    input_size: int
    hidden_size: int  # of both directions together
    layers: int
    bidirectional: bool
    mix_directions: bool  # each layer reads both directions; if false, they meet only at the top
    dropout: float


@dataclass(frozen=True)
class OutputConfig:
    """What one output head is built from."""

    kind: Head
    num_outputs: int
    hidden_size: int
    vocab_input_size: int  # the input size of a head over the vocabulary
    dual: bool  # it reads the two vectors of a dual encoder
    second_hidden_size: int
    head: HeadConfig
    ffn: FeedForwardConfig  # gives a `Transform` its activation and its bias
    norm: NormConfig
    dropout: float


class Kernels(Section):
    """The choice of implementations, which affects only speed, memory and rounding.

    The defaults are plain PyTorch.
    """

    matmul: Matmul = "torch"
    # `auto` chooses among `sdpa`, `varlen` and `flex` for each mask, and is `sdpa` without CUDA.
    attention: AttentionKernel = "auto"
    native: bool = False  # whether norms, activations, rotations and the loss run in C
    loss: Literal["whole", "chunked"] = "whole"
    compile: bool = False
    recompute: bool | Literal["selective"] = False  # activation checkpointing
