"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Count, Location, Section, Whole
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.presets import FAMILIES
from pretrainer.models.hf_wrapper.registry import known_family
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


class Stream(Section):
    """An embedding and an encoder. A key that is left out is as the family has it."""

    layers: Count | Auto = "auto"
    """Overrides the size's depth."""
    width: Count | Auto = "auto"
    """Overrides the size's width."""
    heads: Count | Auto = "auto"
    """Attention heads."""
    kv_heads: Count | Auto = "auto"
    """As many as `heads` by default. Fewer gives grouped-query attention."""
    ffn_width: Count | Auto = "auto"
    """The feed-forward's inner width."""
    head_width: Count | None = None
    """`width` / `heads` by default."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """On embeddings, attention and each branch's output. The default is the objective's, or the
    loaded model's."""
    init: Init | None = None
    """A deviation of 0.02; GPT-2's; or by fan-in, with each branch and an untied head at zero."""

    embedding_width: Count | None = None
    """Narrower tables, projected to the width (ALBERT's factorization)."""
    embedding_norm: bool | None = None
    """Normalise the summed embedding."""
    scale_embeddings: bool | None = None
    """Multiply the token's embedding by √width."""
    segments: Annotated[Whole, Field(le=2)] | None = None
    """Rows of the segment table: 0, 1 or 2."""
    positions: Positions | None = None
    """One kind, several, or `none`. `grid` is BEiT's bias by the offset of patches."""
    max_positions: Count | None = None
    """The context, and the rows of a learned table. `data.seq_len` by default."""
    sinusoids: Sinusoids | None = None
    """Sines then cosines, as in `transformers` (the default); interleaved from position 2, as in
    TencentPretrain; or as in Speech2Text."""
    relative_buckets: Annotated[Count, Field(ge=4)] | None = None
    """Of T5's bias by distance (32)."""
    rope_base: PositiveFloat | None = None
    """The rotary base (10000)."""
    rope_scaling: RopeScaling | None = None
    """[A longer context](continuing.md#a-longer-context), as in `{type: yarn, factor: 8}`."""

    encoder: Encoder | None = None
    """What reads this stream."""
    mask: Visibility | None = None
    """What each token sees. The default is the objective's. `prefix` means `causal_with_prefix`."""
    norm: Norm | None = None
    """`plain_rms` has no gain. `normal` means `layer`, and `t5` means `rms`."""
    norm_eps: PositiveFloat | None = None
    """The norm's epsilon."""
    norm_position: Literal["pre", "post"] | None = None
    """`pre` adds a final norm."""
    window: Count | None = None
    """The keys that a causal query sees, its own included."""
    qk_norm: bool | None = None
    """Normalise queries and keys."""
    attention_scale: bool | None = None
    """Divide scores by √head width."""
    attention_bias: bool | None = None
    """Biases in attention's layers."""
    residual_attention: bool | None = None
    """Each encoder layer adds the scores of the one before (RealFormer). Off by default."""
    activation: Activation | None = None
    """`gelu_fast` is the tanh form."""
    gated: bool | None = None
    """A gated feed-forward."""
    ffn_bias: bool | None = None
    """Biases in the feed-forward."""
    share_layers: bool | None = None
    """One encoder layer, applied `layers` times."""
    bidirectional: bool | None = None
    """For `rnn`, `lstm` and `gru`: two directions, mixed after each layer. Off by default."""
    kernel_size: Count | None = None
    """The window of `gatedcnn` (4)."""
    block_size: Count | None = None
    """The layers inside each residual of `gatedcnn` (2)."""
    pooling: Pooling | None = None
    """What a classifier reads. The default fits the encoder."""

    def given(self) -> dict[str, Any]:
        """Return the keys that the user has chosen."""
        values = {key: getattr(self, key) for key in type(self).model_fields}
        return {key: value for key, value in values.items() if value not in ("auto", None)}

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        width, heads = self.width, self.heads
        if width != "auto" and heads != "auto" and width % heads and not self.head_width:
            raise ValueError(f"set model.heads to a divisor of model.width={width}, not {heads}.")
        return self

    def _sized_as(self, arch: Architecture) -> Self:
        attends = arch.encoder == "transformer" or arch.decoder_layers
        keys = [key for key in _SIZES if attends or key not in _ATTENTION_SIZES]
        return self.replace(**{key: arch.setting(key) for key in keys})


class ModelConfig(Stream):
    path: Location | None = None
    """[Start from](continuing.md) this run, checkpoint, model folder or Hub name."""
    family: Annotated[str, AfterValidator(known_family)] = "auto"
    """A preset of the keys below, or any model type of `transformers`. `auto` is the
    objective's."""
    implementation: Literal["auto", "transformers"] = "auto"
    """`transformers` runs one of our families as its own class too."""
    config: dict[str, Any] | None = None
    """Keys of the config of such a class."""
    trust_remote_code: bool = False
    """Let the model's own Python code run, and its tokenizer's."""
    lora: Lora | None = None
    """Train [adapters](continuing.md#lora-and-frozen-weights). A rank alone is short for the section."""
    trainable: Literal["auto", "embeddings", "new_embeddings"] = "auto"
    """Train only these, and freeze the rest."""
    size: Size | Auto = "auto"
    """A depth and a width. `auto` fits the budget."""
    encoder: Encoder | Literal["dual"] | None = None  # type: ignore[assignment]
    """The default is the objective's."""
    stream_0: Stream | None = None
    """For `dual`: the first stream's own embedding and encoder keys, from `layers` to `pooling`."""
    stream_1: Stream | None = None
    """Those of the second stream."""
    tie_streams: bool | None = None
    """For `dual`: one network for both streams."""
    decoder_layers: Whole | Auto = "auto"
    """For objectives with a decoder. `auto` is as many as `layers`."""
    share_embedding: bool | None = None
    """Share the source's and the target's tables, if they have one tokenizer. On by default."""
    vocab_size: Whole | Auto = "auto"
    """Rows of the embeddings. `auto` is the tokenizer's size, and it may be larger."""
    tie_embeddings: bool | Auto = "auto"
    """Share the input and output tables."""
    head_bias: bool | None = None
    """A bias on the logits."""
    feature_size: Count | None = None
    """Of the vectors that `clip` compares. The width by default."""
    speech_channels: Count | None = None
    """The outputs of the first convolution over speech (4 times the width)."""
    speech_kernels: tuple[Count, ...] | None = None
    """The sizes of both convolutions (`[5, 5]`)."""

    @model_validator(mode="before")
    @classmethod
    def _causal_anyway(cls, values: Any) -> Any:
        """gpt-pretrain's explicit triangular mask changes nothing in a causal model."""
        if isinstance(values, dict):
            return {k: v for k, v in values.items() if k != "use_tril_attention_mask"}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
        positions = self.positions or FAMILIES.get(self.family, {}).get("positions", "rotary")
        if "rotary" not in positions and (self.rope_base or self.rope_scaling):
            raise ValueError(
                "this model has no rotary positions. Remove model.rope_base and rope_scaling."
            )
        return self

    def resolved(self, arch: Architecture) -> Self:
        if arch.dual:  # each stream keeps what it says, and the ladder gives the rest again
            return self.replace(family=arch.family, encoder="dual")
        if arch.hf_model:  # its class decides what the other keys are
            return self.replace(family=arch.family, layers=arch.layers, width=arch.hidden_size)
        keys = ("family", "decoder_layers", "vocab_size", "tie_embeddings", "dropout")
        return self._sized_as(arch).replace(**{key: arch.setting(key) for key in keys})
