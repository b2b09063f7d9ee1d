"""A `.ckpt` file of gpt-pretrain as a model folder in the cache."""

from functools import partial
from pathlib import Path

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, value_digest
from pretrainer.data.store.cache import cached
from pretrainer.model_io.pickled import Unpickled, plain
from pretrainer.model_io.weight_writer import LazyTensor, write_shards
from pretrainer.models.hf_wrapper import registry
from pretrainer.tokenization.load import load_tokenizer

PREFIX = "llm."
_TOKENIZERS = {"gpt2": "openai-community/gpt2"}


def _write(path: Path, folder: Path) -> None:
    import torch

    stored = Unpickled(path)
    content = plain(stored.value)
    try:
        name, weights = content["hyper_parameters"]["model_name"], content["state_dict"]
        weights = {k.removeprefix(PREFIX): x for k, x in weights.items() if k.startswith(PREFIX)}
    except (KeyError, TypeError, AttributeError):
        weights = None
    if not weights:
        raise UserError(
            f"{path} is not a checkpoint of gpt-pretrain: it has no hyper_parameters.model_name, "
            f"or no weights under {PREFIX} in its state_dict. See `pretrainer inspect`."
        )
    promised = {
        key: LazyTensor(
            tuple(x["shape"]), getattr(torch, x["dtype"]), partial(stored.tensor, x["$tensor"])
        )
        for key, x in weights.items()
    }
    write_shards(promised, folder)
    config = registry.config_class(name)()  # that tool knows only each type's default
    config.architectures = [registry.any_class(name).__name__]
    config.save_pretrained(folder)
    try:  # the tool's default, since the file does not record another
        load_tokenizer(_TOKENIZERS[name]).save(folder)
    except (KeyError, UserError):
        notice(f"{path} holds no tokenizer, so one must be named.")


def lightning_folder(path: Path) -> Path:
    key = value_digest(file_digest(path), registry.CONFIGS.places())
    return cached("models", key, f"importing {path}", partial(_write, path), lambda folder: folder)
