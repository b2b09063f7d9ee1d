"""The complete description of a model: everything that decides its weights and its function."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_serializer, model_validator

from pretrainer.core.config import Count, Section, Whole, wrong_value
from pretrainer.core.errors import UserError
from pretrainer.media.config import Patches
from pretrainer.nn.config import (
    AttentionConfig,
    CnnConfig,
    DropoutSite,
    EmbeddingConfig,
    Encoder,
    FeedForwardConfig,
    FinetuningConfig,
    Head,
    HeadConfig,
    Init,
    LayerSection,
    Modality,
    NormConfig,
    PositionConfig,
    Visibility,
)


class HFModelSpec(Section):
    """A model that uses the `transformers` implementation."""

    config: str  # its config.json as text, since that may hold numbers that JSON lacks
    num_parameters: Whole = Field(alias="weights")
    num_block_parameters: Whole = Field(alias="block_weights")
    # The parameters of the experts that a token is not routed to.
    num_inactive_parameters: Whole = Field(default=0, alias="idle_weights")


class Architecture(Section):
    """Describes a model, with a section for each kind of layer. A family is a preset of it.

    Code reads it by section, as in `arch.attention.num_heads`. It is built, changed and stored as
    flat *settings*, which have the names of the `model` config keys, as in `heads`.

    If `hf_model` is set, `transformers` builds the model from that config. The other fields then
    only report the sizes that estimates and checks need.
    """

    family: str
    vocab_size: Whole
    target_vocab_size: Count | None = None  # if the model writes in another vocabulary
    max_positions: Count
    hidden_size: Count = Field(alias="width")
    layers: Count
    decoder_layers: Whole = 0
    encoder: Encoder = "transformer"
    mask: Visibility = "causal"
    bidirectional: bool = False  # for a recurrent encoder
    share_layers: bool = False  # all layers use one block's weights, as in ALBERT
    layer_scale: bool = False  # a learned scale multiplies each residual branch
    mean_first: bool = False  # before the last norm, the first state becomes the others' mean
    init: Init = "normal"
    dropout: float = Field(default=0.0, ge=0, lt=1)
    # The places where a pretrained model's dropout probability differs from `dropout`.
    site_dropouts: tuple[tuple[DropoutSite, Annotated[float, Field(ge=0, lt=1)]], ...] = ()

    embedding: EmbeddingConfig
    positions: PositionConfig
    norm: NormConfig
    attention: AttentionConfig
    ffn: FeedForwardConfig
    cnn: CnnConfig
    head: HeadConfig
    finetuning: FinetuningConfig

    dual: bool = False  # a dual encoder, whose two inputs are encoded separately
    second: "Architecture | None" = None  # its second encoder, unless both inputs share this one
    hf_model: HFModelSpec | None = Field(default=None, alias="foreign")
    # Why the tokenizer prevents an export as a `transformers` class, or None if nothing does.
    export_blocker: str | None = Field(default=None, alias="unequal")

    @model_validator(mode="before")
    @classmethod
    def _group_settings(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        sections: dict[str, Any] = {section: {} for section in _SECTIONS}
        others: dict[str, Any] = {}
        for key, value in settings.items():
            section = _PLACES.get(key, (None, key))[0]
            (sections[section] if section else others)[key] = value
        return sections | others

    @model_serializer
    def _flatten(self) -> dict[str, Any]:
        settings = self.settings()
        if self.hf_model:
            settings["foreign"] = self.hf_model.model_dump(by_alias=True)
        return settings

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Build an architecture from flat settings, or raise a UserError that names a wrong one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = next((x for x in reversed(problem["loc"]) if x in _PLACES), "")
            if problem["type"] == "extra_forbidden":
                raise UserError(f"{prefix}{problem['loc'][-1]}: unknown key.") from None
            message = f"{prefix}{key}".rstrip(": .") + f": {wrong_value([problem])}"
            raise UserError(message.removeprefix(": ")) from None

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        """Return the default of each flat setting that has one."""
        fields = {
            key: _OWNERS[section].model_fields[name] for key, (section, name) in _PLACES.items()
        }
        return {key: field.default for key, field in fields.items() if not field.is_required()}

    def setting(self, key: str) -> Any:
        """Return one setting by its flat name."""
        section, name = _PLACES[key]
        return getattr(getattr(self, section) if section else self, name)

    def settings(self) -> dict[str, Any]:
        """Return every setting by its flat name."""
        return {key: self.setting(key) for key in _PLACES}

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy in which some flat settings are changed. They are not validated."""
        fields: dict[str, Any] = {}
        for key, value in changes.items():
            section, name = _PLACES[key]
            if section:
                current = fields.get(section, getattr(self, section))
                fields[section] = current.replace(**{name: value})
            else:
                fields[name] = value
        return self.model_copy(update=fields)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.attention.num_heads % self.attention.num_kv_heads:
            raise ValueError(
                f"set model.kv_heads to a divisor of model.heads={self.attention.num_heads}, "
                f"not {self.attention.num_kv_heads}."
            )
        if "rotary" in self.positions.kinds and self.attention.head_dim % 2:
            raise ValueError(
                f"rotary positions need heads of even width, not {self.attention.head_dim}. "
                "Change model.width or model.heads."
            )
        if "rotary" not in self.positions.kinds and self.positions.rope_scaling:
            raise ValueError("this model has no rotary positions. Remove model.rope_scaling.")
        if "sinusoidal" in self.positions.kinds and (
            self.embedding_size % 2 or self.embedding_size < 4
        ):
            raise ValueError("sinusoidal positions need embeddings of even width, 4 or more.")
        if self.positions.relative_buckets >= 2 * self.positions.relative_distance:
            raise ValueError(
                f"set model.relative_buckets below {2 * self.positions.relative_distance}."
            )
        if "grid" in self.positions.kinds and (self.vocab_size or not self.embedding.patches):
            raise ValueError("grid positions are for images alone. Set other model.positions.")
        if self.modality != "text" and (self.encoder != "transformer" or self.embedding.size):
            key = "embedding_width" if self.embedding.size else "encoder"
            raise ValueError(f"{self.modality} need a plain transformer. Remove model.{key}.")
        if self.head.tied and not self.vocab_size:
            raise ValueError("this model has no table of tokens. Remove model.tie_embeddings.")
        if self.is_bidirectional_rnn and self.hidden_size % 2:
            raise ValueError("each direction gets half of model.width. Make it even.")
        if self.head.tied and self.head_input_size not in (None, self.embedding_size):
            raise ValueError(
                f"the output head reads {self.head_input_size} numbers and the embeddings hold "
                f"{self.embedding_size}, so they cannot be one matrix. Set "
                f"model.tie_embeddings=false, or model.embedding_width={self.head_input_size}."
            )
        return self

    @property
    def merged(self) -> Self:
        """The same function, with adapters merged and nothing frozen."""
        return self.with_settings(lora=None, trainable="all")

    def dropout_at(self, site: DropoutSite) -> float:
        """Return the dropout rate at one site. `dropout` acts at every site but `activation`."""
        return dict(self.site_dropouts).get(site, 0.0 if site == "activation" else self.dropout)

    @property
    def modality(self) -> Modality:
        if self.second and self.second.embedding.patches:
            return "text beside images"
        if self.embedding.patches:
            return "text with images" if self.vocab_size else "images"
        return "speech" if self.embedding.speech else "text"

    @property
    def image_patches(self) -> Patches | None:
        """Those of whichever stream reads images."""
        return self.embedding.patches or (self.second.embedding.patches if self.second else None)

    @property
    def summary(self) -> str:
        kinds = [self.family, self.encoder] if self.encoder != "transformer" else [self.family]
        name = " ".join(["dual"] * self.dual + [kind for kind in kinds if kind != "plain"])
        layers = f"{self.layers} + {self.decoder_layers}" if self.decoder_layers else self.layers
        return f"{name or self.encoder}, {layers} layer{'s' * (layers != 1)} of width {self.hidden_size}"

    @property
    def embedding_size(self) -> int:
        return self.embedding.size or self.hidden_size

    @property
    def output_size(self) -> int:
        """The vocabulary that the model writes in."""
        return self.target_vocab_size or self.vocab_size

    @property
    def head_input_size(self) -> int | None:
        """The width of the output matrix, if there is one."""
        widths = {"lm": self.hidden_size, "mlm": self.embedding_size, "bilm": self.hidden_size // 2}
        return next((widths[head] for head in self.head.kinds if head in widths), None)

    @property
    def is_bidirectional_rnn(self) -> bool:
        """Whether the encoder is recurrent, with a second half that reads backwards."""
        return self.bidirectional or self.encoder.startswith("bi")

    @property
    def sees_ahead(self) -> bool:
        return self.mask != "causal" if self.encoder == "transformer" else self.is_bidirectional_rnn

    @property
    def first_sees_all(self) -> bool:
        return (
            self.mask == "fully_visible"
            if self.encoder == "transformer"
            else self.is_bidirectional_rnn
        )

    def num_outputs(self, head: Head) -> int:
        labelled = dict.fromkeys(("cls", "tag"), len(self.head.labels))
        return ({"sp": 2, "span": 2, "choice": 1} | labelled).get(head, self.output_size)

    def head_outputs(self, head: str) -> object:
        """What the rows of a head's scorer stand for, beyond the vocabulary."""
        labelled = dict.fromkeys(("cls", "tag"), (self.head.labels, self.head.problem))
        return (labelled | {"mlm": self.target_vocab_size}).get(head)


_SECTIONS: dict[str, type[LayerSection]] = {
    name: field.annotation
    for name, field in Architecture.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, LayerSection)
}
_OWNERS: dict[str | None, type[Section]] = {None: Architecture}
_OWNERS.update(_SECTIONS.items())
# For each flat name, the section that holds it (None at the top level) and the field's name.
_PLACES: dict[str, tuple[str | None, str]] = {
    field.alias or name: (section, name)
    for section, owner in _OWNERS.items()
    for name, field in owner.model_fields.items()
    if section or name not in _SECTIONS
}
