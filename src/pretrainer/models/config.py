"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Count, Location, Section, Whole
from pretrainer.models.families import FAMILIES
from pretrainer.models.registry import known_family
from pretrainer.nn.config import (
    Activation,
    Architecture,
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
    width: Count | Auto = "auto"
    heads: Count | Auto = "auto"
    kv_heads: Count | Auto = "auto"
    ffn_width: Count | Auto = "auto"
    head_width: Count | None = None
    dropout: float | None = Field(default=None, ge=0, lt=1)
    init: Init | None = None

    embedding_width: Count | None = None
    embedding_norm: bool | None = None
    scale_embeddings: bool | None = None
    segments: Annotated[Whole, Field(le=2)] | None = None
    positions: Positions | None = None
    max_positions: Count | None = None
    sinusoids: Sinusoids | None = None
    relative_buckets: Annotated[Count, Field(ge=4)] | None = None
    rope_base: PositiveFloat | None = None
    rope_scaling: RopeScaling | None = None

    encoder: Encoder | None = None
    mask: Visibility | None = None
    norm: Norm | None = None
    norm_eps: PositiveFloat | None = None
    norm_position: Literal["pre", "post"] | None = None
    window: Count | None = None
    qk_norm: bool | None = None
    attention_scale: bool | None = None
    attention_bias: bool | None = None
    residual_attention: bool | None = None
    activation: Activation | None = None
    gated: bool | None = None
    ffn_bias: bool | None = None
    share_layers: bool | None = None
    bidirectional: bool | None = None
    kernel_size: Count | None = None
    block_size: Count | None = None
    pooling: Pooling | None = None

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

    def _sized_as(self, shape: Architecture) -> Self:
        attends = shape.encoder == "transformer" or shape.decoder_layers
        keys = [key for key in _SIZES if attends or key not in _ATTENTION_SIZES]
        return self.replace(**{key: getattr(shape, key) for key in keys})


class ModelConfig(Stream):
    path: Location | None = None
    family: Annotated[str, AfterValidator(known_family)] = "auto"
    implementation: Literal["auto", "transformers"] = "auto"
    config: dict[str, Any] | None = None  # keys of the config of a class of `transformers`
    trust_remote_code: bool = False
    lora: Lora | None = None
    trainable: Literal["auto", "embeddings", "new_embeddings"] = "auto"
    size: Size | Auto = "auto"
    encoder: Encoder | Literal["dual"] | None = None  # type: ignore[assignment]
    stream_0: Stream | None = None
    stream_1: Stream | None = None
    tie_streams: bool | None = None
    decoder_layers: Whole | Auto = "auto"
    share_embedding: bool | None = None
    vocab_size: Whole | Auto = "auto"
    tie_embeddings: bool | Auto = "auto"
    head_bias: bool | None = None
    feature_size: Count | None = None
    speech_channels: Count | None = None
    speech_kernels: tuple[Count, ...] | None = None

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

    def resolved(self, shape: Architecture) -> Self:
        if shape.dual:  # each stream keeps what it says, and the ladder gives the rest again
            return self.replace(family=shape.family, encoder="dual")
        if shape.foreign:  # its class decides what the other keys are
            return self.replace(family=shape.family, layers=shape.layers, width=shape.width)
        keys = ("family", "decoder_layers", "vocab_size", "tie_embeddings", "dropout")
        return self._sized_as(shape).replace(**{key: getattr(shape, key) for key in keys})
