"""The `model` section of the config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from pretrainer.core.config import Auto, Count, Location, Section, Whole
from pretrainer.models.architecture import Architecture, too_many_active_experts
from pretrainer.models.families import FAMILIES
from pretrainer.models.hf_wrapper.registry import check_family, uses_hf_implementation
from pretrainer.models.requirements import BALANCING_KEYS
from pretrainer.nn.config import (
    Activation,
    Encoder,
    Init,
    Lora,
    Norm,
    Pooling,
    Positions,
    RopeScaling,
    Sinusoids,
    Visibility,
)

Size = Literal["tiny", "mini", "small", "124m", "350m", "1b", "3b", "7b"]
_SIZES = ("layers", "width", "heads", "kv_heads", "ffn_width")
_ATTENTION_SIZES = _SIZES[2:]
_NANOCHAT_TRAITS = {
    "activation": "relu2",
    "embedding_norm": True,
    "gated": False,
    "norm": "plain_rms",
}


def choose_family(given: Mapping[str, Any], default: str) -> str:
    """Return a new model's family, from the `given` keys of `model` and the objective's `default`.

    `qwen3_moe` or `nanochat` takes the place of `qwen3` if a key asks for one of its traits, so
    that the model still has a `transformers` class.
    """
    if "family" in given:
        return given["family"]
    if default == "qwen3" and given.get("experts", given.get("active_experts")):
        return "qwen3_moe"
    capped = given.get("logit_cap") or "final_logit_softcapping" in given.get("config", {})
    has_trait = any(given.get(key) == value for key, value in _NANOCHAT_TRAITS.items())
    return "nanochat" if default == "qwen3" and (capped or has_trait) else default


class Stream(Section):
    """The keys that describe one embedding layer and encoder. An omitted key follows the family.

    A dual encoder has two such streams, `model.stream_0` and `model.stream_1`.
    """

    layers: Count | Auto = "auto"
    """The number of layers. It overrides `model.size`."""
    width: Count | Auto = "auto"
    """The hidden size (`hidden_size`). It overrides `model.size`."""
    heads: Count | Auto = "auto"
    """The number of attention heads."""
    kv_heads: Count | Auto = "auto"
    """The number of key and value heads, `heads` by default. Fewer give grouped-query attention."""
    ffn_width: Count | Auto = "auto"
    """The inner size of the feed-forward layers (`intermediate_size`)."""
    head_width: Count | None = None
    """The size of each attention head (`head_dim`). The default is `width` / `heads`."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """The dropout probability for embeddings, attention and each residual branch. The default
    comes from the objective, or from the pretrained model."""
    init: Init | None = None
    """The weight initialisation. `normal` has a standard deviation of 0.02, and `scaled` is
    GPT-2's. `zero_output` scales by fan-in, and starts each branch and an untied head at zero."""

    embedding_width: Count | None = None
    """The size of factorised embeddings, which are projected to the hidden size as in ALBERT."""
    embedding_norm: bool | None = None
    """Normalise the sum of the embeddings."""
    scale_embeddings: bool | None = None
    """Multiply the token embeddings by √`width`."""
    segments: Annotated[Whole, Field(le=2)] | None = None
    """The number of segment embeddings (`type_vocab_size`): 0, 1 or 2."""
    positions: Positions | None = None
    """The position encoding: one kind, a list, or `none`. `grid` is BEiT's 2-D relative bias."""
    max_positions: Count | None = None
    """The context length (`max_position_embeddings`). The default is `data.seq_len`."""
    sinusoids: Sinusoids | None = None
    """The variant of sinusoidal positions: sines then cosines, as in `transformers` (the default);
    interleaved from position 2, as in TencentPretrain; or `fairseq`, as in Speech2Text."""
    relative_buckets: Annotated[Count, Field(ge=4)] | None = None
    """The number of buckets in T5's relative position bias. The default is 32."""
    rope_base: PositiveFloat | None = None
    """The RoPE base (`rope_theta`). The default is 10000."""
    rope_scaling: RopeScaling | None = None
    """The RoPE scaling for [a longer context](continuing.md#a-longer-context), such as
    `{type: yarn, factor: 8}`."""

    encoder: Encoder | None = None
    """The type of this stream's encoder."""
    mask: Visibility | None = None
    """The attention mask. The default comes from the objective. `prefix` means
    `causal_with_prefix`."""
    norm: Norm | None = None
    """The type of norm. `plain_rms` has no weight. `normal` means `layer`, and `t5` means `rms`."""
    norm_eps: PositiveFloat | None = None
    """The epsilon of the norms."""
    norm_position: Literal["pre", "post"] | None = None
    """The norms come before (`pre`) or after (`post`) each branch. `pre` adds a final norm."""
    window: Count | None = None
    """The number of tokens that a causal query attends to, itself included (`sliding_window`)."""
    qk_norm: bool | None = None
    """Normalise queries and keys."""
    attention_scale: bool | None = None
    """Divide attention scores by √`head_width`."""
    attention_bias: bool | None = None
    """Add biases to the attention projections."""
    residual_attention: bool | None = None
    """Add the previous encoder layer's attention scores (RealFormer). It is off by default."""
    activation: Activation | None = None
    """The activation function (`hidden_act`). `gelu_fast` is GELU's tanh approximation."""
    gated: bool | None = None
    """Use a gated feed-forward layer, such as SwiGLU."""
    ffn_bias: bool | None = None
    """Add biases to the feed-forward layers."""
    share_layers: bool | None = None
    """Apply one encoder layer `layers` times, as ALBERT does."""
    bidirectional: bool | None = None
    """Run an `rnn`, `lstm` or `gru` in both directions, which are mixed after each layer. It is
    off by default."""
    kernel_size: Count | None = None
    """The kernel size of the `gatedcnn` encoder. The default is 4."""
    block_size: Count | None = None
    """The number of layers in each residual block of the `gatedcnn` encoder. The default is 2."""
    pooling: Pooling | None = None
    """The pooling of hidden states for a classifier. The default depends on the encoder."""

    def given(self) -> dict[str, Any]:
        """Return the keys that are neither `auto` nor None, with their values."""
        values = {key: getattr(self, key) for key in type(self).model_fields}
        return {key: value for key, value in values.items() if value not in ("auto", None)}

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        width, heads = self.width, self.heads
        if width != "auto" and heads != "auto" and width % heads and not self.head_width:
            raise ValueError(f"set model.heads to a divisor of model.width={width}, not {heads}.")
        return self

    def _with_sizes_of(self, arch: Architecture) -> Self:
        has_attention = arch.encoder == "transformer" or arch.decoder_layers
        keys = [key for key in _SIZES if has_attention or key not in _ATTENTION_SIZES]
        return self.replace(**{key: arch.setting(key) for key in keys})


class ModelConfig(Stream):
    path: Location | None = None
    """The run, checkpoint, model folder or Hub name to [start from](continuing.md). In Python, it
    may be [a model object](notebooks.md#models-and-tokenizers)."""
    family: Annotated[str, AfterValidator(check_family)] = "auto"
    """The model family: a built-in preset of the `model` keys, or any model type of
    `transformers`. With `auto`, the objective chooses."""
    implementation: Literal["auto", "transformers"] = "auto"
    """Set this to `transformers` to use that implementation even for a built-in family."""
    config: dict[str, Any] | None = None
    """These keys override the config of a model that uses the `transformers` implementation. A
    mixture of experts uses that implementation if this is set."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model and its tokenizer."""
    lora: Lora | None = None
    """Train [LoRA adapters](continuing.md#lora-and-frozen-weights). A bare number is the rank."""
    trainable: Literal["auto", "embeddings", "new_embeddings"] = "auto"
    """Train only the embeddings, or only those of new tokens, and freeze the other weights."""
    size: Size | Auto = "auto"
    """The model size, which sets `layers` and `width`. `auto` fits it to the training budget."""
    encoder: Encoder | Literal["dual"] | None = None  # type: ignore[assignment]
    """The type of encoder. The default comes from the objective."""
    stream_0: Stream | None = None
    """These keys, from `layers` to `pooling`, apply only to a `dual` model's first encoder."""
    stream_1: Stream | None = None
    """These keys, from `layers` to `pooling`, apply only to a `dual` model's second encoder."""
    tie_streams: bool | None = None
    """Use one encoder for both inputs of a `dual` model."""
    decoder_layers: Whole | Auto = "auto"
    """The number of decoder layers in an encoder-decoder model. `auto` means `layers`."""
    share_embedding: bool | None = None
    """Share the source and target embeddings if they have one tokenizer. It is on by default."""
    vocab_size: Whole | Auto = "auto"
    """The number of token embeddings. `auto` is the tokenizer's size, which is the minimum."""
    tie_embeddings: bool | Auto = "auto"
    """Tie the output head to the input embeddings (`tie_word_embeddings`)."""
    bigram_init: bool | Auto = "auto"
    """Start the embeddings and the output head of a new `lm` model from the training text's
    [bigram counts](auto.md#short-runs). `auto` does so for a short run."""
    experts: Whole | None = None
    """The number of experts in each layer of [a mixture of experts](experts.md), or 0 for a dense
    model. The default is 8 for `qwen3_moe`, `mixtral` and `olmoe`. With a dense `path`, this
    upcycles it."""
    active_experts: Count | None = None
    """The number of experts that each token uses (`num_experts_per_tok`). The default is an
    eighth of them, from 2 to 8."""
    expert_width: Count | None = None
    """The inner size of one expert. The default is `ffn_width` if that or `width` is set, and
    [otherwise less](experts.md#choosing-a-model)."""
    dense_layers: tuple[Whole, ...] | None = None
    """The layers, counted from 0, that keep a dense MLP of `ffn_width` (`mlp_only_layers`)."""
    normalize_routing: bool | None = None
    """Make the weights of a token's experts sum to 1 (`norm_topk_prob`). It is on by default, but
    not for `olmoe` or for `qwen3_moe` with one active expert."""
    load_balancing: NonNegativeFloat | None = Field(default=None, allow_inf_nan=False)
    """The weight of the [load-balancing loss](experts.md#load-balancing). The default is 0.02."""
    router_z_loss: NonNegativeFloat | None = Field(default=None, allow_inf_nan=False)
    """The weight of the loss that keeps the routers' logits small. The default is 0.001."""
    head_bias: bool | None = None
    """Add a bias to the output head."""
    logit_cap: NonNegativeFloat | None = Field(default=None, allow_inf_nan=False)
    """The bound that tanh keeps the logits within (`final_logit_softcapping`), or 0 for none. The
    default is 15 for `nanochat` and `dalle`, and none for other families."""
    feature_size: Count | None = None
    """The size of the vectors that `clip` compares (`projection_dim`). The default is `width`."""
    speech_channels: Count | None = None
    """The number of output channels of the first speech convolution. The default is 4 * `width`."""
    speech_kernels: tuple[Count, ...] | None = None
    """The kernel sizes of the two speech convolutions. The default is `[5, 5]`."""

    @field_validator("dense_layers", mode="before")
    @classmethod
    def _accept_one_layer(cls, layers: Any) -> Any:
        return [layers] if isinstance(layers, int | str) else layers

    @field_validator("dense_layers")
    @classmethod
    def _sort_layers(cls, layers: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return layers and tuple(sorted(set(layers)))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.path and self.size != "auto":
            raise ValueError("model.path brings its own size. Remove model.size.")
        if not self.path and (self.lora or self.trainable != "auto"):
            key = "lora" if self.lora else "trainable"
            raise ValueError(f"model.{key} keeps trained weights as they are. Name model.path.")
        for key in ("stream_0", "stream_1", "tie_streams"):
            if getattr(self, key) is not None and self.encoder != "dual":
                raise ValueError(f"model.{key} needs model.encoder=dual.")
        if self.tie_streams and self.stream_0 != self.stream_1:
            raise ValueError("tied streams are one network. Remove model.stream_0 and stream_1.")
        if self.active_experts and 0 < (experts := self.known_experts or 0) < self.active_experts:
            raise ValueError(too_many_active_experts(self.active_experts, experts))
        positions = self.positions or FAMILIES.get(self.family, {}).get("positions", "rotary")
        if "rotary" not in positions and (self.rope_base or self.rope_scaling):
            raise ValueError(
                "this model has no rotary positions. Remove model.rope_base and rope_scaling."
            )
        return self

    @property
    def requested_implementation(self) -> str:
        """`implementation`, where `config` asks for that of `transformers` for a mixture."""
        if self.config and self.implementation == "auto":
            return "transformers_for_mixtures"
        return self.implementation

    @property
    def known_experts(self) -> int | None:
        """The number of experts, or None if only a stored model or an HF class can tell."""
        if self.experts is not None or self.path:
            return self.experts
        if uses_hf_implementation(self.family, self.requested_implementation):
            return None
        return FAMILIES[choose_family(self.given(), "qwen3")].get("experts", 0)

    def resolved(self, arch: Architecture) -> Self:
        """Return this section with its `auto` keys set to the values that `arch` has."""
        if arch.dual:  # each stream keeps its keys, and `model.size` gives the rest again
            return self.replace(family=arch.family, encoder="dual")
        if arch.hf_model:  # the `transformers` class decides the other keys
            return self.replace(family=arch.family, layers=arch.layers, width=arch.hidden_size)
        keys = ["family", "decoder_layers", "vocab_size", "tie_embeddings", "dropout"]
        if arch.moe.num_experts:
            keys += ["experts", "active_experts", "expert_width", *BALANCING_KEYS]
        return self._with_sizes_of(arch).replace(**{key: arch.setting(key) for key in keys})
