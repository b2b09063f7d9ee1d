"""What a base model passes on to the models made from it, besides weights and tokenizer.

That is its configs, dtype, licence and other files. A run stores them in each checkpoint, so that
neither resuming nor exporting needs the base model again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from pretrainer.core.files import read_json, write_files, write_json
from pretrainer.core.storage import list_files
from pretrainer.model_io.generation_config import (
    GenerationDefaults,
    read_generation_config,
    remap_token_ids,
)
from pretrainer.model_io.mapping.hf_config import class_name, why_no_hf_class
from pretrainer.model_io.sentence_modules import (
    read_sentence_files,
    sentence_files,
    trained_settings,
)
from pretrainer.model_io.sentence_settings import SentenceSettings, parse_settings
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import HF_FAMILIES
from pretrainer.nn.config import TASK_HEADS
from pretrainer.objectives.config import find_objective
from pretrainer.tokenization.chat import stop_ids
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

BASE_FOLDER = "base"  # in a checkpoint
LICENSES = ["LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*"]
SENTENCEPIECE = "tokenizer.model"  # which llama.cpp reads
POOLER = "pooler.safetensors"
CARD = "README.md"
_LICENSE_KEYS = ("license", "license_name", "license_link")  # of a model card's metadata
_PROCESSORS = ["*processor_config.json"]  # for a wrapped model's image and audio parts
_SETTINGS, _SENTENCE, _OTHER = "settings.json", "sentence_transformers", "files"
# These config keys point to the base model's location or code.
_NOT_INHERITED = ("_name_or_path", "name_or_path", "_commit_hash", "auto_map", "custom_pipelines")


def token_ids(arch: Architecture, processor: Processor) -> dict[str, int | None]:
    """Return the special token ids, by their keys in a config.json."""
    ids = processor.config_ids
    if (tokenizer := processor.tokenizer) is None:
        return ids
    if (family := HF_FAMILIES.get(arch.family)) and family.has_cls_and_sep_ids:
        ids["cls_token_id"] = tokenizer.special_ids.get("cls", tokenizer.start_id)
        ids["sep_token_id"] = tokenizer.special_ids.get("sep", tokenizer.end_id)
    if arch.decoder_layers:
        ids["decoder_start_token_id"] = next(iter(tokenizer.decoder_start_ids), None)
    return ids


def _without_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_origin(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _NOT_INHERITED
    }


def _read_license(folder: Path) -> dict[str, Any]:
    """Return the licence that a folder's model card states, if it has a valid card."""
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(folder / CARD) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {
        key: metadata[key] for key in _LICENSE_KEYS if isinstance(metadata.get(key), str | list)
    }


def _pooler_file(arch: Architecture, weights: FolderWeights) -> dict[str, bytes]:
    """Return a headless model's pooler as a file. Only `transformers` uses the pooler."""
    names = [name for name in weights if "pooler" in name.split(".")]
    if arch.head.kinds or arch.hf_model or arch.modality != "text" or not names:
        return {}
    from safetensors.torch import save

    prefix = HF_FAMILIES[arch.family].base_prefix
    return {POOLER: save({prefix + name.removeprefix(prefix): weights[name] for name in names})}


@dataclass(frozen=True)
class Inheritance:
    """The configs and files of a base model. The defaults stand for a model without a base."""

    config: dict[str, Any] = field(default_factory=dict)  # its config.json
    generation: dict[str, Any] = field(default_factory=dict)  # its generation_config.json
    dtype: str = "fp32"
    # The next three fields are the base's values, by which an export sees what has changed.
    token_ids: dict[str, int | None] = field(default_factory=dict)
    vocab_size: int = 0  # of its tokenizer
    context: int = 0
    license: dict[str, Any] = field(default_factory=dict)  # from the metadata of its model card
    sentence_files: dict[str, bytes] = field(default_factory=dict)
    other_files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def from_folder(
        cls,
        folder: Path,
        arch: Architecture,
        config: Mapping[str, Any] | None,
        processor: Processor | None,
    ) -> Self:
        """Read a model folder. `config` is None if `transformers` has no class for the model."""
        weights = FolderWeights(folder, str(folder))
        patterns = [*LICENSES, SENTENCEPIECE, *(_PROCESSORS if arch.hf_model else ())]
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        pooler = _pooler_file(arch, weights) if config else {}
        return cls(
            config=_without_origin(config or {}),
            generation=_without_origin(read_generation_config(folder, config or {})),
            dtype={"bfloat16": "bf16", "float16": "fp16"}.get(weights.main_dtype, "fp32"),
            token_ids=token_ids(arch, processor) if processor else {},
            vocab_size=processor.vocab_size if processor else 0,
            context=arch.max_positions,
            license=_read_license(folder),
            sentence_files=read_sentence_files(folder),
            other_files={path.name: path.read_bytes() for path in paths if path.is_file()} | pooler,
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Path) -> Self:
        """Read what `save` wrote into a local checkpoint, if it wrote anything."""
        folder = checkpoint / BASE_FOLDER
        if not (folder / _SETTINGS).is_file():
            return cls()
        sentence, other = (
            {name: path.read_bytes() for name, path in list_files(folder / part).items()}
            for part in (_SENTENCE, _OTHER)
        )
        return cls(**read_json(folder / _SETTINGS), sentence_files=sentence, other_files=other)

    def save(self, checkpoint: Path) -> None:
        """Write this into a checkpoint folder, unless there is nothing to inherit."""
        if self == Inheritance():
            return
        folder = checkpoint / BASE_FOLDER
        folder.mkdir()
        settings = {name: value for name, value in vars(self).items() if "files" not in name}
        write_json(folder / _SETTINGS, settings)
        write_files(self.sentence_files, folder / _SENTENCE)
        write_files(self.other_files, folder / _OTHER)

    @property
    def generation_defaults(self) -> GenerationDefaults:
        return GenerationDefaults.parse(self.generation)

    def with_vocabulary(self, old: Tokenizer, new: Tokenizer) -> Self:
        """Return a copy whose token ids are translated from the vocabulary `old` to `new`."""
        new_ids = {
            old_id: new.vocabulary[token]
            for token, old_id in old.vocabulary.items()
            if token in new.vocabulary
        }
        config = remap_token_ids(self.config, new_ids)
        generation = remap_token_ids(self.generation, new_ids)
        return replace(self, config=config, generation=generation, token_ids={}, vocab_size=0)

    def changed_ids(self, ids: Mapping[str, int | None]) -> dict[str, int | None]:
        """Return the special token ids in `ids` that differ from those of the base's tokenizer."""
        return {key: id_ for key, id_ in ids.items() if (key, id_) not in self.token_ids.items()}

    def generation_config(
        self, arch: Architecture, processor: Processor, trained: bool
    ) -> dict[str, Any]:
        """Return the base's generation config, with the special tokens of `processor`."""
        tokenizer = processor.input_tokenizer
        ids = token_ids(arch, processor)
        values: dict[str, Any] = dict(self.generation)
        values |= {key: id_ for key, id_ in ids.items() if values.get(key) is None}
        values |= self.changed_ids(ids)
        if values["pad_token_id"] is None:
            values["pad_token_id"] = tokenizer.end_id
        base_stops = self.generation_defaults.eos_token_id
        if added := [id_ for id_ in stop_ids(tokenizer) if id_ not in base_stops]:
            stops = [*base_stops, *added]
            values["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        elif base_stops:
            values["eos_token_id"] = self.generation["eos_token_id"]
        if arch.decoder_layers:
            keys = ("decoder_start_token_id", "forced_bos_token_id")
            for key, id_ in zip(keys, tokenizer.decoder_start_ids, strict=False):
                if trained or values.get(key) is None:  # training began each target with these
                    values[key] = id_
        return values

    def model_max_length(self, arch: Architecture, tokenizer: Tokenizer) -> int | None:
        """Return the length at which `truncation=True` cuts a text, or None for no limit."""
        stated = tokenizer.settings.get("model_max_length")
        has_absolute = bool({"learned", "sinusoidal"} & set(arch.positions.kinds))
        limit = arch.max_positions if has_absolute else 2**31  # `transformers` writes 1e30 for none
        if self.context == arch.max_positions and isinstance(stated, int) and stated <= limit:
            return stated
        return None if arch.hf_model and not arch.positions.kinds else arch.max_positions

    def after_training(self, arch: Architecture, training: Mapping[str, Any]) -> Self:
        """Return a copy with the sentence-transformers files of the model that a run has trained.

        An embedding objective replaces all of the base's modules. Any other task drops them, unless
        the model keeps its class, as a reranker does. Pre-training keeps them.
        """
        if settings := trained_settings(arch, training):
            return replace(self, sentence_files=sentence_files(settings, arch.hidden_size))
        objective = find_objective(training["objective"]["name"])
        if set(arch.head.kinds) & set(TASK_HEADS):
            classes = self.config.get("architectures") or ()
            keeps_modules = not why_no_hf_class(arch) and class_name(arch) in classes
        else:
            keeps_modules = arch.modality == "text" and not (objective and objective.is_task)
        return self if keeps_modules else replace(self, sentence_files={})

    def sentence_settings(self, tokenizer: Tokenizer | None) -> SentenceSettings | None:
        """Return how the model embeds a text, or None if it is not an embedding model."""
        if tokenizer is None:
            return None
        return parse_settings(self.sentence_files, tokenizer.settings, "the model")

    def copied_files(self, processor: Processor) -> dict[str, bytes]:
        """Return the base's files that an export copies unchanged."""
        skipped = [POOLER]  # it is written with the weights
        if processor.vocab_size != self.vocab_size:
            skipped.append(SENTENCEPIECE)
        return {name: content for name, content in self.other_files.items() if name not in skipped}
