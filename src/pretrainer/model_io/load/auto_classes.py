"""Plain `transformers` objects, chosen through the registry and read without executing pickles."""

from typing import Any

import torch

from pretrainer.checkpoint import store
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.hub import fetch_folder
from pretrainer.model_io.hf_wrapper import from_weights
from pretrainer.model_io.load.locate import fetch_model, resolve_run
from pretrainer.model_io.load.remote_code import settle_code
from pretrainer.model_io.mapping.hf_config import read_config, refusing_config
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.hf_wrapper import registry
from pretrainer.models.hf_wrapper.model import build_config
from pretrainer.tokenization.auto_tokenizer import auto_tokenizer
from pretrainer.tokenization.load import HUB_FILES, has_tokenizer


def init_model(model_type: str, overrides: dict[str, Any]) -> Any:
    default = (config_class := registry.config_class(model_type))()
    for key in overrides:
        if not hasattr(default, key):
            raise UserError(f"{key}: {config_class.__name__} has no such key. Remove it.")
    sizes = {default.attribute_map.get(key, key): value for key, value in overrides.items()}
    return registry.any_class(model_type)(config_class(**sizes))


def load_model(name: str, trust_remote_code: bool) -> Any:
    folder = fetch_model(name, True, trust_remote_code)
    if store.is_checkpoint(folder) or "model_type" not in (values := read_config(folder)):
        raise UserError(f"{name} is not a folder of transformers. Try `pretrainer export` on it.")
    settle_code(values, folder, name, trust_remote_code)
    with refusing_config(folder / "config.json"):
        kind, config = registry.any_class(values["model_type"]), build_config(values)
    stored = FolderWeights(folder, name)
    if kind.__name__ in (values.get("architectures") or [kind.__name__]):
        model = from_weights(kind, config, stored, name, torch.float32)
    else:  # it has another head, so `transformers` reports what is new and what is left
        model = kind.from_pretrained(
            None, config=config, state_dict=dict(stored), dtype=torch.float32
        )
    if model.can_generate() and (folder / "generation_config.json").is_file():
        from transformers import GenerationConfig

        with refusing_config(folder / "generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = name
    return model


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    folder = fetch_folder(resolve_run(name), HUB_FILES + ["*.py"] * trust_remote_code)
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
