"""Builds and loads plain `transformers` models and tokenizers, without executing pickles.

The classes come from the registry, so a user's registered classes take precedence.
"""

from typing import Any

import torch

from pretrainer.checkpoint import store
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.hub import fetch_folder
from pretrainer.model_io.hf_wrapper import load_hf_model
from pretrainer.model_io.load.locate import fetch_model, resolve_run
from pretrainer.model_io.load.remote_code import resolve_remote_code
from pretrainer.model_io.mapping.hf_config import hf_config_errors, read_config
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.hf_wrapper import registry
from pretrainer.models.hf_wrapper.model import build_config
from pretrainer.tokenization.auto_tokenizer import auto_tokenizer
from pretrainer.tokenization.load import HUB_FILES, has_tokenizer


def init_model(model_type: str, overrides: dict[str, Any]) -> Any:
    """Build a randomly initialised model from its type's default config and `overrides`."""
    config_class = registry.config_class(model_type)
    default = config_class()
    for key in overrides:
        if not hasattr(default, key):
            raise UserError(f"{key}: {config_class.__name__} has no such key. Remove it.")
    values = {default.attribute_map.get(key, key): value for key, value in overrides.items()}
    return registry.default_model_class(model_type)(config_class(**values))


def load_model(name: str, trust_remote_code: bool) -> Any:
    """Load a run, model folder or Hub model as a `transformers` model in float32."""
    folder = fetch_model(name, True, trust_remote_code)
    if store.is_checkpoint(folder) or "model_type" not in (values := read_config(folder)):
        raise UserError(f"{name} is not a folder of transformers. Try `pretrainer export` on it.")
    resolve_remote_code(values, folder, name, trust_remote_code)
    with hf_config_errors(folder / "config.json"):
        hf_class = registry.default_model_class(values["model_type"])
        config = build_config(values)
    stored = FolderWeights(folder, name)
    if hf_class.__name__ in (values.get("architectures") or [hf_class.__name__]):
        model = load_hf_model(hf_class, config, stored, name, torch.float32)
    else:  # it was saved with another head, so let `transformers` report the unmatched weights
        model = hf_class.from_pretrained(
            None, config=config, state_dict=dict(stored), dtype=torch.float32
        )
    if model.can_generate() and (folder / "generation_config.json").is_file():
        from transformers import GenerationConfig

        with hf_config_errors(folder / "generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = name
    return model


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """Load a `transformers` tokenizer that pads on the left, with EOS if it has no pad token."""
    patterns = [*HUB_FILES, "*.py"] if trust_remote_code else HUB_FILES
    folder = fetch_folder(resolve_run(name), patterns)
    folder = folder / store.TOKENIZER if store.is_checkpoint(folder) else folder
    if not has_tokenizer(folder):
        raise UserError(f"{name} holds no tokenizer. Name a model or a folder that does.")
    try:
        tokenizer = auto_tokenizer(folder, trust_remote_code, padding_side="left")
    except Exception as error:  # both libraries raise many kinds for a bad file
        raise UserError(f"Cannot load the tokenizer of {name}: {first_line(error)}.") from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
