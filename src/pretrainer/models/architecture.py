"""The complete description of a model: everything that decides its weights and its function."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, ValidationError, model_serializer, model_validator

from pretrainer.core.config import Count, Section, Whole, describe_problems
from pretrainer.core.errors import UserError
from pretrainer.media.config import Patches
from pretrainer.nn.config import (
    MAX_REGULARIZATION,
    AttentionConfig,
    BlockConfig,
    CnnConfig,
    DropoutSite,
    EmbeddingConfig,
    Encoder,
    FeedForwardConfig,
    FinetuningConfig,
    Head,
    HeadConfig,
    Init,
    InputConfig,
    LayerSection,
    Modality,
    MoeConfig,
    NormConfig,
    OutputConfig,
    PositionConfig,
    RecurrentConfig,
    StackConfig,
    Visibility,
)

WeightDtype = Literal["fp32", "bf16", "fp16"]

# The dropout for each unit of `regularization`.
REGULARIZING_DROPOUT = {"embedding": 0.15, "attention_output": 0.2, "ffn_output": 0.2}
OUTPUT_DROPOUT = 0.1
# A model that has seen its text many times is overconfident on new text. So its logits are larger
# in training than afterwards, by this share for each unit of `regularization`.
TRAINING_GAIN = 0.06


def too_many_active_experts(active: int, experts: int) -> str:
    return (
        f"a token cannot use {active} of {experts} experts. Set model.active_experts={experts} or "
        f"fewer, or model.experts={active} or more."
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
    flat *settings*, which have the names of the `model` config keys, as in `heads`. The layers
    never see it: its `*_config` methods give each module only what that module needs.

    If `hf_model` is set, `transformers` builds the model from that config. The other fields then
    only report the sizes that estimates and checks need.
    """

    family: str
    vocab_size: Whole
    target_vocab_size: Count | None = None  # if the output has a vocabulary of its own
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
    embedding_std: PositiveFloat = 1.0  # of untied embeddings, under `init=zero_output`
    vocab_lr_factor: PositiveFloat = 1.0  # slows the embeddings and the head that counts have set
    regularization: float = Field(default=0.0, ge=0, le=MAX_REGULARIZATION)  # as in `train`
    dropout: float = Field(default=0.0, ge=0, lt=1)
    # The sites where a pretrained model's dropout probability differs from `dropout`.
    site_dropouts: tuple[tuple[DropoutSite, Annotated[float, Field(ge=0, lt=1)]], ...] = ()

    embedding: EmbeddingConfig
    positions: PositionConfig
    norm: NormConfig
    attention: AttentionConfig
    ffn: FeedForwardConfig
    moe: MoeConfig
    cnn: CnnConfig
    head: HeadConfig
    finetuning: FinetuningConfig
    # Frozen matrices are held in the pretrained model's dtype, except for `fp32_matrices`, which
    # that dtype would round. All other parameters are in fp32.
    frozen_dtype: WeightDtype = "fp32"
    fp32_matrices: tuple[str, ...] = ()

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
            section = _FLAT_FIELDS.get(key, (None, key))[0]
            if section:
                sections[section][key] = value
            else:
                others[key] = value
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
            key = next((x for x in reversed(problem["loc"]) if x in _FLAT_FIELDS), "")
            if problem["type"] == "extra_forbidden":
                raise UserError(f"{prefix}{problem['loc'][-1]}: unknown key.") from None
            message = f"{prefix}{key}".rstrip(": .") + f": {describe_problems([problem])}"
            raise UserError(message.removeprefix(": ")) from None

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        """Return the default of each flat setting that has one."""
        fields = {
            key: _OWNERS[section].model_fields[name]
            for key, (section, name) in _FLAT_FIELDS.items()
        }
        return {key: field.default for key, field in fields.items() if not field.is_required()}

    def setting(self, key: str) -> Any:
        """Return one setting by its flat name."""
        section, name = _FLAT_FIELDS[key]
        return getattr(getattr(self, section) if section else self, name)

    def settings(self) -> dict[str, Any]:
        """Return every setting by its flat name."""
        return {key: self.setting(key) for key in _FLAT_FIELDS}

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy in which some flat settings are changed. They are not validated."""
        fields: dict[str, Any] = {}
        for key, value in changes.items():
            section, name = _FLAT_FIELDS[key]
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
        size = self.embedding_size
        if "sinusoidal" in self.positions.kinds and (size % 2 or size < 4):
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
            raise ValueError("this model has no token embeddings. Remove model.tie_embeddings.")
        if self.is_bidirectional_rnn and self.hidden_size % 2:
            raise ValueError("each direction gets half of model.width. Make it even.")
        if self.head.tied and self.head_input_size not in (None, self.embedding_size):
            raise ValueError(
                f"the output head reads {self.head_input_size} numbers and the embeddings hold "
                f"{self.embedding_size}, so they cannot be one matrix. Set "
                f"model.tie_embeddings=false, or model.embedding_width={self.head_input_size}."
            )
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        moe = self.moe
        if not moe.num_experts:
            return self
        if not 0 < moe.top_k <= moe.num_experts:
            raise ValueError(too_many_active_experts(moe.top_k, moe.num_experts))
        if max(moe.dense_layers, default=0) >= self.layers or not self.sparse_layers:
            raise ValueError(
                "set model.dense_layers to some, but not all, of the layers "
                f"0 to {self.layers - 1}."
            )
        needs = {
            "are gated and have no biases. Remove model.gated and model.ffn_bias": (
                self.ffn.gated and not self.ffn.bias
            ),
            "cannot be shared among layers. Remove model.share_layers": not self.share_layers,
            "need a single encoder. Set model.tie_streams=true": self.second is None,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(f"experts {unmet[0]}.")
        return self

    @property
    def sparse_layers(self) -> list[int]:
        """The layers whose feed-forward module is a mixture of experts."""
        layers = range(self.layers if self.moe.num_experts else 0)
        return [layer for layer in layers if layer not in self.moe.dense_layers]

    @property
    def merged(self) -> Self:
        """This architecture with its LoRA adapters merged and nothing frozen."""
        return self.with_settings(lora=None, trainable="all", frozen_dtype="fp32", fp32_matrices=())

    def dropout_at(self, site: DropoutSite) -> float:
        """Return one site's dropout probability. `dropout` applies everywhere but `activation`."""
        own = dict(self.site_dropouts).get(site, 0.0 if site == "activation" else self.dropout)
        return max(own, self.regularization * REGULARIZING_DROPOUT.get(site, 0.0))

    def input_config(self, decoder: bool = False) -> InputConfig:
        """Return the config of the encoder's embedding module, or of the decoder's."""
        # Recurrent and convolutional encoders read embeddings of any size.
        projected = self.embedding.size and (decoder or self.encoder == "transformer")
        return InputConfig(
            size=self.embedding_size,
            projected_size=self.hidden_size if projected else None,
            vocab_size=self.output_vocab_size if decoder else self.vocab_size,
            max_positions=self.max_positions,
            embedding=self.embedding.replace(segments=0) if decoder else self.embedding,
            positions=self.positions,
            norm=self.norm,
            dropout=self.dropout_at("embedding"),
        )

    def block_config(self, layer: int, decoder: bool = False) -> BlockConfig:
        """Return the config of one layer's block. Differences between layers are decided here."""
        local = (
            not decoder and self.mask == "fully_visible" and layer in self.attention.local_layers
        )
        shared = self.share_layers and not decoder and self.layers > 1
        has_norm = self.norm.before_first_attention or self.norm.position == "post"
        return BlockConfig(
            hidden_size=self.hidden_size,
            attention=self.attention,
            ffn=self.ffn,
            norm=self.norm,
            dropout={site: self.dropout_at(site) for site in get_args(DropoutSite)},
            rope_base=self.positions.local_rope_base if local else self.positions.rope_base,
            local_distance=self.attention.local_distance if local else None,
            attention_norm=has_norm or layer > 0 or shared,
            cross_attention=decoder,
            layer_scale=self.layer_scale,
            moe=self.moe if layer in self.sparse_layers else None,
        )

    def stack_config(self, decoder: bool = False) -> StackConfig:
        """Return the config of the Transformer encoder, or of the decoder."""
        depth = self.decoder_layers if decoder else self.layers
        patches = self.embedding.patches
        return StackConfig(
            blocks=tuple(self.block_config(layer, decoder) for layer in range(depth)),
            hidden_size=self.hidden_size,
            mask="causal" if decoder else self.mask,
            positions=self.positions,
            norm=self.norm,
            patch_grid=patches.grid if patches and "grid" in self.positions.kinds else None,
            share_layers=self.share_layers and not decoder,
            mean_first=self.mean_first,
            output_dropout=self.regularization * OUTPUT_DROPOUT,
            training_gain=1 + self.regularization * TRAINING_GAIN,
        )

    def recurrent_config(self) -> RecurrentConfig:
        return RecurrentConfig(
            cell=self.encoder.removeprefix("bi"),
            input_size=self.embedding_size,
            hidden_size=self.hidden_size,
            layers=self.layers,
            bidirectional=self.is_bidirectional_rnn,
            mix_directions=not self.encoder.startswith("bi"),
            dropout=self.dropout,
        )

    def output_config(self, head: Head) -> OutputConfig:
        return OutputConfig(
            kind=head,
            num_outputs=self.num_outputs(head),
            hidden_size=self.hidden_size,
            vocab_input_size=self.head_input_size or 0,
            dual=self.dual,
            second_hidden_size=(self.second or self).hidden_size,
            head=self.head,
            ffn=self.ffn,
            norm=self.norm,
            dropout=self.dropout_at("classifier"),
        )

    @property
    def modality(self) -> Modality:
        if self.second and self.second.embedding.patches:
            return "text beside images"
        if self.embedding.patches:
            return "text with images" if self.vocab_size else "images"
        return "speech" if self.embedding.speech else "text"

    @property
    def image_patches(self) -> Patches | None:
        """The patch settings of whichever encoder reads images."""
        return self.embedding.patches or (self.second.embedding.patches if self.second else None)

    @property
    def summary(self) -> str:
        """A short description for users, such as "llama, 12 layers of width 768"."""
        words = ["dual"] if self.dual else []
        if self.family != "plain":
            words.append(self.family)
        if self.encoder != "transformer":
            words.append(self.encoder)
        layers = f"{self.layers} + {self.decoder_layers}" if self.decoder_layers else self.layers
        noun = "layer" if layers == 1 else "layers"
        text = f"{' '.join(words) or self.encoder}, {layers} {noun} of width {self.hidden_size}"
        if (moe := self.moe).num_experts:
            text += f", {moe.top_k} of {moe.num_experts} experts of width {moe.intermediate_size}"
        return text

    @property
    def embedding_size(self) -> int:
        return self.embedding.size or self.hidden_size

    @property
    def output_vocab_size(self) -> int:
        """The size of the output vocabulary."""
        return self.target_vocab_size or self.vocab_size

    @property
    def head_input_size(self) -> int | None:
        """The input size of the head over the vocabulary, or None if there is no such head."""
        sizes = {"lm": self.hidden_size, "mlm": self.embedding_size, "bilm": self.hidden_size // 2}
        return next((sizes[head] for head in self.head.kinds if head in sizes), None)

    @property
    def is_bidirectional_rnn(self) -> bool:
        """Whether the encoder is recurrent, with a second half that reads backwards."""
        return self.bidirectional or self.encoder.startswith("bi")

    @property
    def sees_ahead(self) -> bool:
        """Whether any token's hidden state can depend on later tokens."""
        return self.mask != "causal" if self.encoder == "transformer" else self.is_bidirectional_rnn

    @property
    def is_causal_lm(self) -> bool:
        """Whether each position predicts the next token from the earlier tokens alone."""
        return "lm" in self.head.kinds and not self.decoder_layers and not self.sees_ahead

    @property
    def first_sees_all(self) -> bool:
        """Whether the first token's hidden state depends on the whole sequence."""
        if self.encoder == "transformer":
            return self.mask == "fully_visible"
        return self.is_bidirectional_rnn

    def num_outputs(self, head: Head) -> int:
        """Return the number of logits that a head gives for each prediction."""
        if head in ("cls", "tag"):
            return len(self.head.labels)
        return {"sp": 2, "span": 2, "choice": 1}.get(head, self.output_vocab_size)

    def head_output_meaning(self, head: str) -> object:
        """Return what a head's logits mean. Models can share its last layer if this is equal."""
        if head in ("cls", "tag"):
            return self.head.labels, self.head.problem
        return self.target_vocab_size if head == "mlm" else None


_SECTIONS: dict[str, type[LayerSection]] = {
    name: field.annotation
    for name, field in Architecture.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, LayerSection)
}
_OWNERS: dict[str | None, type[Section]] = {None: Architecture}
_OWNERS.update(_SECTIONS.items())
# For each flat name, the section that holds it (None at the top level) and the field's name.
_FLAT_FIELDS: dict[str, tuple[str | None, str]] = {
    field.alias or name: (section, name)
    for section, owner in _OWNERS.items()
    for name, field in owner.model_fields.items()
    if section or name not in _SECTIONS
}
