"""Stores a model object as a model folder, with a tokenizer if one is known to belong to it."""

import copy
import inspect
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from pretrainer.checkpoint.tensors import require_finite
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.core.files import user_path, write_json
from pretrainer.core.hub import fetch_folder, is_cached_repo, split_revision
from pretrainer.core.objects import is_instance
from pretrainer.data.objects.store import ObjectWriter
from pretrainer.model_io.inherited_files import CARD, LICENSES
from pretrainer.model_io.load.locate import resolve_run
from pretrainer.model_io.mapping.hf_config import read_config
from pretrainer.model_io.objects.tokenizer import readable_name, write_tokenizer
from pretrainer.model_io.objects.weights import read_model, unwrap
from pretrainer.model_io.sentence_settings import MODEL_CONFIG
from pretrainer.model_io.weight_writer import LazyTensor, write_shards
from pretrainer.models.hf_wrapper import registry

_TOKENIZER_FILES = ["*token*.json", "*.model", "*.jinja", "vocab*", "merges.txt", "*.tiktoken"]
_OTHER_FILES = [CARD, *LICENSES, "*processor_config.json"]
_REMOTE_CODE = "transformers_modules."  # the package into which `transformers` imports it
# A release of `transformers`, or its Trainer, changes these without changing the model.
_INCIDENTAL_KEYS = ("transformers_version", "use_cache")


def _require_known_class(model: Any) -> None:
    """Raise unless loading the stored config gives the model's class again."""
    if not is_instance(model, "transformers", "PreTrainedModel"):
        raise UserError(
            "expected a name, a `transformers` model, a PeftModel or a SentenceTransformer."
        )
    model_class, model_type = type(model), model.config.model_type
    is_known = model_class.__module__.startswith(("transformers.", _REMOTE_CODE, "pretrainer."))
    registered = [registry.custom(kind, model_type) for kind in ("model", "causal_lm")]
    if not is_known and model_class not in registered:
        raise UserError(
            "its class is your own, and would be replaced by that of `transformers`. Call "
            f"pretrainer.register_model({model_type!r}, causal_lm={model_class.__name__}) first."
        )


def _without_keys(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {
        key: _without_keys(value, keys) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in keys
    }


def _weights_digest(weights: Mapping[str, LazyTensor]) -> str:
    digest = xxh3_128()
    for name, weight in weights.items():
        tensor = weight.make().to("cpu", weight.dtype).contiguous()
        try:
            require_finite(name, tensor)
        except PretrainerError:
            raise UserError(f"{name} holds a NaN or an infinity. Load the model again.") from None
        digest.update(f"{name} {weight.dtype} {weight.shape}".encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _copy_remote_code(model: Any, config: dict[str, Any], folder: Path) -> None:
    """Copy the code that came with a model. It runs again only with `trust_remote_code`."""
    if not type(model).__module__.startswith(_REMOTE_CODE):
        config.pop("auto_map", None)
        return
    for cls in (type(model.config), type(model)):
        if cls.__module__.startswith(_REMOTE_CODE):
            for path in Path(inspect.getfile(cls)).parent.glob("*.py"):
                shutil.copyfile(path, folder / path.name)
    auto_map = config.get("auto_map", {})  # `REPO--` before a name is another repository's code
    config["auto_map"] = {
        auto: name.rpartition("--")[2] for auto, name in auto_map.items() if isinstance(name, str)
    }


def _write_sentence_modules(sentence_model: Any, folder: Path) -> None:
    """Write the files of a SentenceTransformer, except for its Transformer's weights."""
    name, first = next(iter(sentence_model._modules.items()))
    without_weights = copy.copy(first)
    without_weights.save = lambda path, **_: first.save_config(path)
    shallow = copy.copy(sentence_model)
    shallow._modules = {**sentence_model._modules, name: without_weights}
    shallow.save(str(folder), create_model_card=False)


def _origin_folder(model: Any, patterns: list[str]) -> Path:
    """Return the folder that a model was loaded from. Only a Hub model's files are downloaded."""
    name = str(model.name_or_path)
    if name and user_path(name).is_dir():
        return user_path(resolve_run(name))
    repo, revision = split_revision(name)
    if not is_cached_repo(repo):
        raise UserError(f"{name} is gone.")
    revision = getattr(model.config, "_commit_hash", None) or revision
    return fetch_folder(f"{repo}@{revision}" if revision else repo, ["config.json", *patterns])


def _copy_from_origin(model: Any, folder: Path, with_tokenizer: bool) -> None:
    """Copy the licence, the preprocessing and the tokenizer from where the model was loaded.

    A model whose embeddings were resized goes with another tokenizer than the one there.
    """
    patterns = [*_OTHER_FILES, *(_TOKENIZER_FILES if with_tokenizer else ())]
    with suppress(PretrainerError):  # a missing tokenizer is reported when it is needed
        try:
            origin = _origin_folder(model, patterns)
        except UserError:  # without the Hub, use the files that `transformers` has cached
            origin = _origin_folder(model, [])
        config = read_config(origin)
        if config.get("model_type") != model.config.model_type:
            return
        rows = (config.get("text_config") or config).get("vocab_size")
        if rows != getattr(model.config.get_text_config(), "vocab_size", None):
            patterns = _OTHER_FILES
        for path in (path for pattern in patterns for path in origin.glob(pattern)):
            if path.is_file() and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)


def _store(given: Any, tokenizer: Any) -> str:
    model = unwrap(given)
    sentence_model = None
    if is_instance(model, "sentence_transformers", "SentenceTransformer"):
        sentence_model = model
        model = unwrap(getattr(sentence_model[0], "auto_model", None))
    _require_known_class(model)
    config, weights = read_model(model)
    values = _without_keys(json.loads(config.to_json_string()), ("_name_or_path",))
    with ObjectWriter() as writer:
        folder = writer.folder
        writer.defer(_weights_digest(weights), partial(write_shards, weights))
        _copy_remote_code(model, values, folder)
        write_json(folder / "config.json", _without_keys(values, _INCIDENTAL_KEYS))
        if sentence_model is not None:
            _write_sentence_modules(sentence_model, folder)
            tokenizer = sentence_model.tokenizer if tokenizer is None else tokenizer
        identity = writer.digest(ignored=[MODEL_CONFIG])  # that file has library versions
        write_json(folder / "config.json", values)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            write_tokenizer(tokenizer, folder, "its tokenizer")
        _copy_from_origin(model, folder, with_tokenizer=tokenizer is None)
        return writer.store(readable_name(model), identity)


def store_model(model: Any, tokenizer: Any, key: str) -> str:
    """Store a model with its current weights and any `tokenizer` object, and return its reference.

    `key` names the model in errors.
    """
    try:
        return _store(model, tokenizer)
    except UserError as error:
        raise UserError(f"{key}: cannot use this {type(model).__name__}: {error}") from None
