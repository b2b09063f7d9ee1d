"""The full description of a network, and of the code paths that run it."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from pretrainer.core.config import Count, Section, Whole
from pretrainer.media.config import Patches

IGNORE = -100  # the label of a position that is not scored
Matmul = Literal["torch", "onednn", "native"]  # what multiplies fp32 matrices on a CPU
Head = Literal["lm", "mlm", "bilm", "sp", "cls", "clr", "tag", "span", "choice"]
TASK_HEADS: tuple[Head, ...] = ("cls", "tag", "span", "choice")
POOLING_HEADS = frozenset({"cls", "clr", "choice"})
Problem = Literal["single_label", "multi_label", "regression"]
Reads = Literal["text", "images", "text with images", "text beside images", "speech"]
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


class Workload(NamedTuple):
    """What an average example asks of a model."""

    tokens: float  # unpadded, on both sides of an encoder-decoder
    decoded: float = 0.0  # of them, the decoder's
    scored: float = 0.0  # predictions over the vocabulary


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


class Foreign(Section):
    """A model that runs as its own class of `transformers`."""

    config: str  # its config.json, which may hold numbers that JSON lacks
    weights: Whole
    block_weights: Whole
    idle_weights: Whole = 0  # of the experts that a token is not sent to


class Architecture(Section):
    """Everything that decides a model's parameters and its function. Families are presets of it.

    Of a `foreign` model, the other fields only report what estimates and checks need.
    """

    family: str
    vocab_size: Whole
    max_positions: Count
    layers: Count
    width: Count
    heads: Count
    kv_heads: Count
    head_width: Count
    ffn_width: Count
    dropout: float = Field(default=0.0, ge=0, lt=1)
    # The sites at which a loaded model's rate is not the one that `dropout` implies.
    site_dropouts: tuple[tuple[DropoutSite, Annotated[float, Field(ge=0, lt=1)]], ...] = ()
    init: Init = "normal"
    foreign: Foreign | None = None
    lora: Lora | None = None
    trainable: Literal["all", "adapters", "embeddings", "new_embeddings"] = "all"
    first_new_token: Count | None = None  # the rows from here on were added to a trained model
    unequal: str | None = (
        None  # what about its tokenizer keeps its family's class from equalling it
    )

    patches: Patches | None = None
    patch_bias: bool = True
    patch_mask: bool = False  # whether it has a vector for masked patches
    speech: Subsampler | None = None

    embedding_width: Count | None = None  # if set, a Transformer projects it to `width`
    embedding_norm: bool = False
    extra_norm: bool = False  # a second one after that, as TencentPretrain's dual models have
    joint_norm: bool = False  # that norm comes after a text and its image are joined
    scale_embeddings: bool = False
    segments: Whole = 0
    positions: Positions = ("rotary",)
    sinusoids: Sinusoids = "halves"
    relative_buckets: Annotated[Count, Field(ge=4)] = 32
    relative_distance: Count = 128
    grid_per_layer: bool = False  # whether each layer has its own bias for the offsets of patches
    rope_base: PositiveFloat = 10_000.0
    rope_reversed: bool = False
    rope_scaling: RopeScaling | None = None

    encoder: Encoder = "transformer"
    mask: Visibility = "causal"
    norm: Norm = "rms"
    norm_eps: PositiveFloat = 1e-6
    norm_bias: bool = True
    norm_position: Literal["pre", "post"] = "pre"
    first_norm: bool = True  # without it, the embedding's norm serves the first attention
    qk_norm: bool = False
    qk_gain: bool = False  # that norm has a gain, and so comes before the rotation
    attention_scale: bool = True
    attention_bias: bool = False
    attention_output_bias: bool = True  # under `attention_bias`
    attention_key_bias: bool = True  # likewise
    window: Count | None = None  # the keys that a causal query sees, its own included
    residual_attention: bool = False
    local_layers: tuple[Whole, ...] = ()  # these see only `local_distance` tokens each way
    local_distance: Count = 64
    local_rope_base: PositiveFloat = 10_000.0
    activation: Activation = "silu"
    gated: bool = False
    ffn_bias: bool = False
    layer_scale: bool = False  # whether a gain follows each branch
    mean_first: bool = False  # before the last norm, the first state becomes the others' mean
    share_layers: bool = False
    bidirectional: bool = False
    kernel_size: Count = 4
    block_size: Count = 2

    decoder_layers: Whole = 0
    share_embedding: bool = True
    target_vocab_size: Count | None = None
    dual: bool = False
    second: "Architecture | None" = None  # a dual model's other stream, unless both are this one

    targets: tuple[Head, ...] = ("lm",)
    tie_embeddings: bool = False
    head_bias: bool = False
    scale_outputs: bool = False  # by width ** -0.5, as T5 does before its tied head
    logit_cap: PositiveFloat | None = None
    pooling: Pooling = "first"
    classifier: Literal["tanh", "transform", "linear", "bare", "score"] = "tanh"
    head_transform: bool = True  # whether the mlm head has a layer before its matrix
    feature_size: Count | None = None  # of the vectors that the clr head compares
    labels: tuple[str, ...] = ()
    problem: Problem = "single_label"
    label_groups: tuple[Count, ...] = ()  # how many of the labels each of several heads has
    crf: bool = False

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"set model.kv_heads to a divisor of model.heads={self.heads}, not {self.kv_heads}."
            )
        if "rotary" in self.positions and self.head_width % 2:
            raise ValueError(
                f"rotary positions need heads of even width, not {self.head_width}. "
                "Change model.width or model.heads."
            )
        if "rotary" not in self.positions and self.rope_scaling:
            raise ValueError("this model has no rotary positions. Remove model.rope_scaling.")
        if "sinusoidal" in self.positions and (self.table_width % 2 or self.table_width < 4):
            raise ValueError("sinusoidal positions need embeddings of even width, 4 or more.")
        if self.relative_buckets >= 2 * self.relative_distance:
            raise ValueError(f"set model.relative_buckets below {2 * self.relative_distance}.")
        if "grid" in self.positions and (self.vocab_size or not self.patches):
            raise ValueError("grid positions are for images alone. Set other model.positions.")
        if self.reads != "text" and (self.encoder != "transformer" or self.embedding_width):
            key = "embedding_width" if self.embedding_width else "encoder"
            raise ValueError(f"{self.reads} need a plain transformer. Remove model.{key}.")
        if self.tie_embeddings and not self.vocab_size:
            raise ValueError("this model has no table of tokens. Remove model.tie_embeddings.")
        if self.two_way and self.width % 2:
            raise ValueError("each direction gets half of model.width. Make it even.")
        if self.tie_embeddings and self.head_input not in (None, self.table_width):
            raise ValueError(
                f"the output head reads {self.head_input} numbers and the embeddings hold "
                f"{self.table_width}, so they cannot be one matrix. Set "
                f"model.tie_embeddings=false, or model.embedding_width={self.head_input}."
            )
        return self

    @property
    def merged(self) -> Self:
        """The same function, with adapters merged and nothing frozen."""
        return self.replace(lora=None, trainable="all")

    def dropout_at(self, site: DropoutSite) -> float:
        """Return the dropout rate at one site. `dropout` acts at every site but `activation`."""
        return dict(self.site_dropouts).get(site, 0.0 if site == "activation" else self.dropout)

    @property
    def reads(self) -> Reads:
        if self.second and self.second.patches:
            return "text beside images"
        if self.patches:
            return "text with images" if self.vocab_size else "images"
        return "speech" if self.speech else "text"

    @property
    def image_patches(self) -> Patches | None:
        """Those of whichever stream reads images."""
        return self.patches or (self.second.patches if self.second else None)

    @property
    def summary(self) -> str:
        kinds = [self.family, self.encoder] if self.encoder != "transformer" else [self.family]
        name = " ".join(["dual"] * self.dual + [kind for kind in kinds if kind != "plain"])
        layers = f"{self.layers} + {self.decoder_layers}" if self.decoder_layers else self.layers
        return f"{name or self.encoder}, {layers} layer{'s' * (layers != 1)} of width {self.width}"

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def output_size(self) -> int:
        """The vocabulary that the model writes in."""
        return self.target_vocab_size or self.vocab_size

    @property
    def head_input(self) -> int | None:
        """The width of the output matrix, if there is one."""
        widths = {"lm": self.width, "mlm": self.table_width, "bilm": self.width // 2}
        return next((widths[head] for head in self.targets if head in widths), None)

    @property
    def two_way(self) -> bool:
        """Whether the encoder is recurrent, with a second half that reads backwards."""
        return self.bidirectional or self.encoder.startswith("bi")

    @property
    def score_scale(self) -> float:
        return self.head_width**-0.5 if self.attention_scale else 1.0

    @property
    def biased(self) -> bool:
        """Whether attention adds a bias by distance to its scores."""
        return "relative" in self.positions or "alibi" in self.positions

    @property
    def sees_ahead(self) -> bool:
        return self.mask != "causal" if self.encoder == "transformer" else self.two_way

    @property
    def first_sees_all(self) -> bool:
        return self.mask == "fully_visible" if self.encoder == "transformer" else self.two_way

    def classes(self, head: Head) -> int:
        labelled = dict.fromkeys(("cls", "tag"), len(self.labels))
        return ({"sp": 2, "span": 2, "choice": 1} | labelled).get(head, self.output_size)

    def answers(self, head: str) -> object:
        """What the rows of a head's scorer stand for, beyond the vocabulary."""
        labelled = dict.fromkeys(("cls", "tag"), (self.labels, self.problem))
        return (labelled | {"mlm": self.target_vocab_size}).get(head)

    def _layer_weights(self, attentions: int) -> int:
        attention = attentions * 2 * (self.heads + self.kv_heads) * self.head_width
        return self.width * (attention + (3 if self.gated else 2) * self.ffn_width)

    @property
    def _encoder_products(self) -> int:
        """Matrix entries that multiply each token in the encoder."""
        if self.foreign:
            active = self.foreign.block_weights - self.foreign.idle_weights
            return active // (2 if self.decoder_layers else 1)
        if self.encoder == "transformer":
            return self.layers * self._layer_weights(1)
        inputs = self.table_width + (self.layers - 1) * self.width
        if self.encoder == "gatedcnn":
            return 2 * self.kernel_size * inputs * self.width
        gates = {"rnn": 1, "gru": 3, "lstm": 4}[self.encoder.removeprefix("bi")]
        return gates * self.width * (inputs + self.layers * self.width // (1 + self.two_way))

    @property
    def block_weights(self) -> int:
        """Entries of all the blocks' matrices."""
        if self.foreign:
            return self.foreign.block_weights
        encoder = self._encoder_products // (self.layers if self.share_layers else 1)
        other = self.second.block_weights if self.second else 0
        return encoder + other + self.decoder_layers * self._layer_weights(2)

    @property
    def weights(self) -> int:
        """Entries of the blocks, the tables and the output matrix; small parts are left out."""
        if self.foreign:
            return self.foreign.weights
        rows = self.vocab_size + (self.second.vocab_size if self.second else 0)
        rows += 0 if self.share_embedding else self.output_size
        if "learned" in self.positions:
            rows += self.max_positions * (2 if self.decoder_layers else 1)
        head = 0 if self.tie_embeddings else self.output_size * (self.head_input or 0)
        return self.block_weights + rows * self.table_width + head

    @property
    def trained_shares(self) -> tuple[float, float]:
        """Roughly, the entries that learn, as shares of the blocks' and of the tables'."""
        adapters = 1.5 * self.lora.rank / self.width if self.lora else 0.0
        return 1.0 if self.trainable == "all" else adapters, float(self.trainable != "adapters")

    def flops(self, work: Workload, full_attention: bool = False) -> float:
        """Count an example's floating-point operations, in the forward and the backward pass.

        Causal attention counts half, unless `full_attention` asks for the convention of MFU.
        """
        if self.second and self.second.patches:
            seen = min(work.tokens, 1 + self.second.patches.count)
            text = self.replace(second=None).flops(Workload(work.tokens - seen), full_attention)
            return text + self.second.flops(Workload(seen), full_attention)
        read, inner = work.tokens - work.decoded, self.heads * self.head_width
        causal = 2 if full_attention else 1  # of attention's two matmuls
        keys = read * (2 if self.sees_ahead else causal) if self.encoder == "transformer" else 0
        total = read * (self._encoder_products + self.layers * inner * keys)
        keys = causal * work.decoded + 2 * read
        total += work.decoded * self.decoder_layers * (self._layer_weights(2) + inner * keys)
        head, shares = work.scored * self.output_size * (self.head_input or 0), self.trained_shares
        return (4 + 2 * shares[0]) * total + (4 + 2 * shares[1]) * head


class Kernels(Section):
    """Code paths that change speed and rounding, never the function. The defaults are plain."""

    matmul: Matmul = "torch"
    attention: Literal["sdpa", "products", "flex", "native"] = "sdpa"
    native: bool = False  # whether norms, activations, rotations and the loss run in C
    loss: Literal["whole", "chunked"] = "whole"
    compile: bool = False
    recompute: bool = False
