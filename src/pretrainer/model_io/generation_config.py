"""A model's generation_config.json: its stop tokens, and its defaults for decoding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pretrainer.core.config import Section, Whole
from pretrainer.core.files import read_json

GENERATION = "generation_config.json"
# Older models have no such file, and keep these keys in their config.json.
_OF_OLDER_CONFIGS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("max_length", "min_length", "num_beams", "early_stopping", "length_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)

Ids = Annotated[tuple[int, ...], BeforeValidator(lambda x: [x] if isinstance(x, int) else x)]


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


def read_generation(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generation config of a model folder, whose config.json is `config`."""
    if (path := folder / GENERATION).is_file():
        values = read_json(path)
    else:
        path, flat = folder / "config.json", {**(config.get("text_config") or {}), **config}
        values = {key: flat[key] for key in _OF_OLDER_CONFIGS if flat.get(key) is not None}
    GenerationDefaults.parse(values, f"{path}: ")
    return values


def renumbered(values: Mapping[str, Any], moved: Mapping[int, int]) -> dict[str, Any]:
    """Return a config or a generation config for another vocabulary.

    `moved` maps old ids to new ones. Whatever names a token that is gone is left out.
    """
    result: dict[str, Any] = {}
    for key, value in values.items():
        if key == "bad_words_ids" and value:
            result[key] = [[moved[x] for x in ids] for ids in value if set(ids) <= moved.keys()]
        elif key.endswith(("_token_id", "suppress_tokens")) and isinstance(value, list):
            result[key] = [moved[x] for x in value if x in moved]
        elif key.endswith("_token_id") and isinstance(value, int):
            result[key] = moved.get(value)
        elif key not in ("sequence_bias", "force_words_ids"):
            result[key] = value
    return {key: None if x == [] and values[key] else x for key, x in result.items()}
