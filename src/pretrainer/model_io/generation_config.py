"""Reads a model's generation_config.json, which holds its stop tokens and decoding defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pretrainer.core.config import Section, Whole
from pretrainer.core.files import read_json

GENERATION_CONFIG = "generation_config.json"
# Older models have no such file, and keep these keys in their config.json.
_LEGACY_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("max_length", "min_length", "num_beams", "early_stopping", "length_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)

Ids = Annotated[
    tuple[int, ...], BeforeValidator(lambda ids: [ids] if isinstance(ids, int) else ids)
]


class GenerationDefaults(Section, extra="ignore"):
    """The keys of a generation config that Pretrainer's own decoding follows."""

    eos_token_id: Ids = ()
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    length_penalty: float = 1.0
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: Whole = 0
    min_length: Whole = 0
    min_new_tokens: Whole = 0
    forced_bos_token_id: Whole | None = None
    bad_words_ids: tuple[Ids, ...] = ()
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {key: value for key, value in values.items() if value is not None}


def read_generation_config(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Read and validate the generation config of a folder whose config.json is `config`."""
    if (path := folder / GENERATION_CONFIG).is_file():
        values = read_json(path)
    else:
        path = folder / "config.json"
        flat = {**(config.get("text_config") or {}), **config}
        values = {key: flat[key] for key in _LEGACY_KEYS if flat.get(key) is not None}
    GenerationDefaults.parse(values, f"{path}: ")
    return values


def remap_token_ids(config: Mapping[str, Any], new_ids: Mapping[int, int]) -> dict[str, Any]:
    """Translate the token ids in a model config or generation config to another vocabulary.

    `new_ids` maps old ids to new ones. Entries for tokens that no longer exist are dropped.
    """
    result: dict[str, Any] = {}
    for key, value in config.items():
        if key == "bad_words_ids" and value:
            words = [word for word in value if set(word) <= new_ids.keys()]
            result[key] = [[new_ids[old] for old in word] for word in words] or None
        elif key.endswith(("_token_id", "suppress_tokens")) and isinstance(value, list) and value:
            result[key] = [new_ids[old] for old in value if old in new_ids] or None
        elif key.endswith("_token_id") and isinstance(value, int):
            result[key] = new_ids.get(value)
        elif key not in ("sequence_bias", "force_words_ids"):
            result[key] = value
    return result
