"""The config section of each kind of layer, and the choice of kernels."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from pretrainer.core.config import Count, Section, Whole
from pretrainer.media.config import Patches

IGNORE = -100  # the label of a position that is not scored
Matmul = Literal["torch", "onednn", "native"]  # what multiplies fp32 matrices on a CPU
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
# Where dropout acts. `attention` is on the probabilities, and `activation` inside the feed-forward.
DropoutSite = Literal[
    "embedding", "attention", "attention_output", "activation", "ffn_output", "classifier"
]


def _spelt(**others: str) -> BeforeValidator:
    return BeforeValidator(lambda name: others.get(name, name) if isinstance(name, str) else name)


def _listed(names: Any) -> Any:
    if isinstance(names, str):
        return () if names == "none" else (names,)
    return names


Visibility = Annotated[
    Literal["causal", "fully_visible", "causal_with_prefix"], _spelt(prefix="causal_with_prefix")
]
# plain_rms has no gain.
Norm = Annotated[Literal["layer", "rms", "plain_rms"], _spelt(normal="layer", t5="rms")]
Positions = Annotated[
    tuple[Literal["learned", "sinusoidal", "relative", "rotary", "alibi", "grid"], ...],
    BeforeValidator(_listed),
]
# Each prediction of each head, and the array of a batch that holds its labels.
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
    """Stretches rotary positions over a longer context. The keys are those of `transformers`."""

    type: Literal["linear", "ntk", "dynamic", "yarn", "llama3"]
    """How positions are stretched."""
    factor: float = Field(ge=1)
    """How many times longer the context becomes."""
    original_max_position_embeddings: Count | None = None
    """The context before any scaling. The default is the model's own."""
    low_freq_factor: PositiveFloat = 1.0
    """For `llama3`: pairs that turn fewer times than this in the old context are slowed."""
    high_freq_factor: PositiveFloat = 4.0
    """For `llama3`: pairs that turn more often than this are kept."""
    beta_fast: PositiveFloat = 32.0
    """For `yarn`: pairs that turn more often than this in the old context are kept."""
    beta_slow: PositiveFloat = 1.0
    """For `yarn`: pairs that turn fewer times than this are slowed."""
    attention_factor: PositiveFloat | None = None
    """For `yarn`: multiplies queries and keys. The default follows from `factor`."""
    truncate: bool = True
    """For `yarn`: round the ends of the blended range to whole pairs."""

    @model_validator(mode="before")
    @classmethod
    def _other_name_of_type(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {"type" if key == "rope_type" else key: value for key, value in values.items()}
        return values

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        for kind, keys in ROPE_KEYS.items():
            for key in keys if kind != self.type else ():
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} goes with the type {kind}. Remove it.")
        if self.high_freq_factor <= self.low_freq_factor or self.beta_fast < self.beta_slow:
            raise ValueError(
                "set high_freq_factor above low_freq_factor, and beta_fast above slow."
            )
        return self

    def parameters(self) -> dict[str, Any]:
        """Return it as a config of `transformers` has it."""
        keys = ["factor", *ROPE_KEYS[self.type]]
        keys += ["original_max_position_embeddings"] * (self.type in ("yarn", "llama3"))
        values = {key: value for key in keys if (value := getattr(self, key)) is not None}
        return {"rope_type": self.type, **values}


class Lora(Section):
    rank: Count = 16
    """Of each adapter."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by this over the rank. Twice the rank by default."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On an adapter's input."""
    targets: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Parts of the names of the layers to adapt. With none, every linear layer of the blocks."""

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
    """The convolutions before a speech encoder. Gating halves each one's channels."""

    bins: Count
    channels: Count
    kernel_sizes: tuple[Count, ...] = (5, 5)

    @model_validator(mode="after")
    def _two_odd_kernels(self) -> Self:
        if len(self.kernel_sizes) != 2 or not all(size % 2 for size in self.kernel_sizes):
            raise ValueError("speech needs two convolutions, each of an odd size.")
        return self

    def forms(self, width: int) -> list[tuple[int, int, int]]:
        """Return each one's outputs, inputs and size."""
        first, second = self.kernel_sizes
        return [(self.channels, self.bins, first), (2 * width, self.channels // 2, second)]


class LayerSection(Section):
    """The settings of one kind of layer.

    A field's alias is its flat name, which the `model` section, the family presets and stored
    files use. `Architecture` converts between the flat names and these sections.
    """


class EmbeddingConfig(LayerSection):
    """How tokens, image patches or audio frames become the first hidden states."""

    size: Count | None = Field(
        default=None, alias="embedding_width"
    )  # projected to the hidden size
    norm: bool = Field(default=False, alias="embedding_norm")
    extra_norm: bool = False  # a second norm after the first, as in TencentPretrain's dual encoders
    joint_norm: bool = False  # the norm comes after a text and its image are concatenated
    scaled: bool = Field(
        default=False, alias="scale_embeddings"
    )  # by the square root of their size
    segments: Whole = 0  # the number of token types
    shared: bool = Field(
        default=True, alias="share_embedding"
    )  # between the encoder and the decoder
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
    scaled: bool = Field(
        default=True, alias="attention_scale"
    )  # scores are divided by sqrt(head_dim)
    bias: bool = Field(default=False, alias="attention_bias")
    output_bias: bool = Field(default=True, alias="attention_output_bias")  # only if `bias` is set
    key_bias: bool = Field(default=True, alias="attention_key_bias")  # only if `bias` is set
    sliding_window: Count | None = Field(
        default=None, alias="window"
    )  # includes the query's own key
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
    transform: bool = Field(
        default=True, alias="head_transform"
    )  # the mlm head has a dense layer first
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


class Kernels(Section):
    """Code paths that change speed and rounding, never the function. The defaults are plain."""

    matmul: Matmul = "torch"
    attention: Literal["sdpa", "products", "flex", "native"] = "sdpa"
    native: bool = False  # whether norms, activations, rotations and the loss run in C
    loss: Literal["whole", "chunked"] = "whole"
    compile: bool = False
    recompute: bool = False
