"""Imports a Lightning `.ckpt` file of gpt-pretrain as a model folder in the cache."""

from functools import partial
from pathlib import Path

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, value_digest
from pretrainer.data.store.cache import cached
from pretrainer.model_io.pickled import Unpickled, untag
from pretrainer.model_io.weight_writer import LazyTensor, write_shards
from pretrainer.models.hf_wrapper import registry
from pretrainer.tokenization.load import load_tokenizer

PREFIX = "llm."
_TOKENIZERS = {"gpt2": "openai-community/gpt2"}


def _convert(path: Path, folder: Path) -> None:
    import torch

    stored = Unpickled(path)
    content = untag(stored.value)
    try:
        model_type = content["hyper_parameters"]["model_name"]
        weights = {
            key.removeprefix(PREFIX): entry
            for key, entry in content["state_dict"].items()
            if key.startswith(PREFIX)
        }
    except (KeyError, TypeError, AttributeError):
        weights = None
    if not weights:
        raise UserError(
            f"{path} is not a checkpoint of gpt-pretrain: it has no hyper_parameters.model_name, "
            f"or no weights under {PREFIX} in its state_dict. See `pretrainer inspect`."
        )
    tensors = {
        key: LazyTensor(
            tuple(entry["shape"]),
            getattr(torch, entry["dtype"]),
            partial(stored.tensor, entry["$tensor"]),
        )
        for key, entry in weights.items()
    }
    write_shards(tensors, folder)
    config = registry.config_class(model_type)()  # gpt-pretrain uses each type's default
    config.architectures = [registry.default_model_class(model_type).__name__]
    config.save_pretrained(folder)
    try:  # the file records no tokenizer, so take gpt-pretrain's default
        load_tokenizer(_TOKENIZERS[model_type]).save(folder)
    except (KeyError, UserError):
        notice(f"{path} holds no tokenizer, so one must be named.")


def lightning_folder(path: Path) -> Path:
    """Return the cached model folder for a `.ckpt` file, converting the file on first use."""
    key = value_digest(file_digest(path), registry.CONFIGS.import_paths())
    return cached(
        "models", key, f"importing {path}", partial(_convert, path), lambda folder: folder
    )
