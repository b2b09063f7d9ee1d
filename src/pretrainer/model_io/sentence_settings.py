"""Works out from a model's sentence-transformers files how it turns a text into one vector."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from pretrainer.core.config import describe_problems
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Pooling

T = TypeVar("T")

MODULES = "modules.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
PASSAGE_PROMPTS = ("document", "passage", "corpus")  # their names, in order of precedence
POOLING_FLAGS: dict[Pooling, str] = {
    "first": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "last": "pooling_mode_lasttoken",
}
# Newer releases store one of these in `pooling_mode` instead of the flags.
_POOLING_MODES: dict[str, Pooling] = {
    "cls": "first",
    "mean": "mean",
    "max": "max",
    "lasttoken": "last",
}
# These keys of the Transformer module change its inputs or its model in ways of their own.
_UNSUPPORTED_KEYS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("config_args", "config_kwargs"),
)


@dataclass(frozen=True)
class SentenceSettings:
    """How a model turns a text into one vector."""

    pooling: Pooling
    normalize: bool = False
    max_length: int | None = None  # in tokens, including the prompt and the special tokens
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt_name: str | None = None
    truncate_dim: int | None = None  # a Matryoshka model keeps only its first dimensions
    lowercase: bool = False
    parses_special_tokens: bool = False  # whether `</s>` in a prompt stands for that token
    # What else goes into the vectors, such as "a Dense module". The other fields do not cover it.
    unsupported: str | None = None

    @property
    def query_prefix(self) -> str:
        return self.prompts.get("query", "")

    @property
    def passage_prefix(self) -> str:
        prefixes = (self.prompts.get(name) for name in PASSAGE_PROMPTS)
        return next(filter(None, prefixes), "")


def default_pooling(arch: Architecture) -> Pooling:
    """Return the pooling of a model without such settings: that of its head, or the mean."""
    return arch.head.pooling if arch.head.labels or "clr" in arch.head.kinds else "mean"


class Module(NamedTuple):
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The class's name, or its full import path if it is not one of the library's own."""
        if self.type.startswith("sentence_transformers."):
            return self.type.rpartition(".")[2]
        return self.type


class _OpenConfig(BaseModel):
    model_config = ConfigDict(extra="allow")


class _ModuleEntry(_OpenConfig):
    type: str
    path: str


class _PoolingConfig(_OpenConfig):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _TokenizerConfig(_OpenConfig):
    model_max_length: float | None = None  # `transformers` writes 1e30 for no limit
    truncation_side: str = "right"
    split_special_tokens: bool = False


class _TransformerConfig(_OpenConfig):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool | None = False
    modality_config: dict[str, Any] = {}
    tokenizer_args: _TokenizerConfig | None = None
    processor_kwargs: _TokenizerConfig | None = None  # the newer name of `tokenizer_args`


class _ModelConfig(_OpenConfig):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


def _parse(files: Mapping[str, bytes], file: str, kind: type[T], name: str) -> T:
    """Validate one JSON file of the model `name`. A missing file gives the defaults."""
    try:
        return TypeAdapter(kind).validate_python(json.loads(files.get(file, b"{}")))
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(f"{part}: " for part in problem["loc"][:1])
        raise UserError(f"{name}/{file}: {key}{describe_problems([problem])} Correct it.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}/{file} is not valid JSON ({error}). Correct it.") from None


def parse_modules(files: Mapping[str, bytes], name: str) -> list[Module]:
    """Return the modules that modules.json lists, or none if there is no such file."""
    if MODULES not in files:
        return []
    return [Module(x.type, x.path) for x in _parse(files, MODULES, list[_ModuleEntry], name)]


def _pooling_modes(config: _PoolingConfig) -> list[str]:
    """Return the selected modes, under their names in either form of the config."""
    if mode := config.pooling_mode:
        return [mode] if isinstance(mode, str) else mode
    flags = (config.model_extra or {}).items()
    return [key for key, enabled in flags if key.startswith("pooling_mode") and enabled] or ["mean"]


def parse_settings(
    files: Mapping[str, bytes], tokenizer_settings: Mapping[str, Any], name: str
) -> SentenceSettings | None:
    """Return the settings in a model's files, or None if they define no pooling.

    `tokenizer_settings` is its tokenizer_config.json, where newer releases keep the maximum length.
    """
    modules = parse_modules(files, name)
    paths = {module.kind: module.path for module in modules}
    if "Pooling" not in paths:
        return None
    pooling_file = f"{paths['Pooling'].strip('/')}/config.json"
    pooling = _parse(files, pooling_file, _PoolingConfig, name)
    transformer = _parse(files, TRANSFORMER_CONFIG, _TransformerConfig, name)
    model = _parse(files, MODEL_CONFIG, _ModelConfig, name)
    overrides = transformer.tokenizer_args or transformer.processor_kwargs or _TokenizerConfig()
    tokenizer = {**tokenizer_settings, **overrides.model_dump(exclude_unset=True)}
    length = (
        overrides.model_max_length
        or transformer.max_seq_length
        or tokenizer.get("model_max_length")
    )
    prompts = {key: text or "" for key, text in (model.prompts or {}).items()}
    known = _POOLING_MODES | {flag: mode for mode, flag in POOLING_FLAGS.items()}
    modes = _pooling_modes(pooling)

    others = [x.kind for x in modules if x.kind not in ("Transformer", "Pooling", "Normalize")]
    unsupported = [f"a {kind} module" for kind in others]
    if pooling_file not in files:
        unsupported.append(f"the pooling in the missing file {pooling_file}")
    if len(modes) > 1 or modes[0] not in known:
        unsupported.append(f"the pooling {' and '.join(modes)}")
    if not pooling.include_prompt and any(prompts.values()):
        unsupported.append("a pooling that leaves out the prompt")
    if "message" in transformer.modality_config:
        unsupported.append("its chat template")
    if tokenizer.get("truncation_side") == "left":
        unsupported.append("truncation on the left")
    unsupported += [f"`{key}`" for key in _UNSUPPORTED_KEYS if getattr(transformer, key, None)]
    return SentenceSettings(
        pooling=known.get(modes[0], "mean"),
        normalize="Normalize" in paths,
        max_length=int(length) if isinstance(length, int | float) and 0 < length < 2**31 else None,
        prompts=prompts,
        default_prompt_name=model.default_prompt_name,
        truncate_dim=model.truncate_dim,
        lowercase=bool(transformer.do_lower_case),
        parses_special_tokens=not tokenizer.get("split_special_tokens"),
        unsupported=next(iter(unsupported), None),
    )
