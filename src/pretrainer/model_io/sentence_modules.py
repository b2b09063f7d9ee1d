"""Reads and writes the files that make a model folder a sentence-transformers model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.model_io.sentence_settings import (
    MODEL_CONFIG,
    MODULES,
    POOLING_FLAGS,
    TRANSFORMER_CONFIG,
    SentenceSettings,
    parse_modules,
)
from pretrainer.models.architecture import Architecture

_WEIGHTS, _PICKLED_WEIGHTS = "model.safetensors", "pytorch_model.bin"
# The files in the modules' own folders, such as 2_Dense.
MODULE_FILES = [f"[0-9]_[A-Z]*/{name}" for name in ("config.json", _WEIGHTS, _PICKLED_WEIGHTS)]
_COSINE_OBJECTIVES = ("simcse", "retrieval")  # these train vectors of unit length
# Training pads and truncates on the right, and reads a special token's name as ordinary text.
_TOKENIZER_ARGS = {
    "padding_side": "right",
    "truncation_side": "right",
    "split_special_tokens": True,
}


def _existing_files(folder: Path, names: list[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def _module_folders(files: Mapping[str, bytes], folder: Path) -> list[str]:
    """Return the modules' subfolders, and refuse a path that leads anywhere else."""
    paths = [module.path.strip("/") for module in parse_modules(files, str(folder))]
    paths = [path for path in paths if path not in ("", ".")]
    for path in paths:
        if path == ".." or Path(path).name != path:
            raise UserError(f"{folder / MODULES}: {path!r} is not a subfolder's name. Correct it.")
    return paths


def read_sentence_configs(folder: Path) -> dict[str, bytes]:
    """Return a folder's sentence-transformers files, without the modules' weights."""
    if not (folder / MODULES).is_file():
        return {}
    files = _existing_files(folder, [MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG])
    configs = [f"{path}/config.json" for path in _module_folders(files, folder)]
    return files | _existing_files(folder, configs)


def _as_safetensors(path: Path) -> bytes:
    """Convert a pickled state dict, without executing it."""
    from safetensors.torch import save

    from pretrainer.model_io.pickled import Unpickled, untag

    pickled = Unpickled(path)
    try:
        keys = {name: entry["$tensor"] for name, entry in untag(pickled.value).items()}
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{path} does not hold a module's weights. Restore it.") from None
    return save({name: pickled.tensor(key).contiguous() for name, key in keys.items()})


def read_sentence_files(folder: Path) -> dict[str, bytes]:
    """Return all of a folder's sentence-transformers files, with any weights as safetensors."""
    files = read_sentence_configs(folder)
    for path in _module_folders(files, folder):
        if (folder / path / _WEIGHTS).is_file():
            files[f"{path}/{_WEIGHTS}"] = (folder / path / _WEIGHTS).read_bytes()
        elif (folder / path / _PICKLED_WEIGHTS).is_file():
            files[f"{path}/{_WEIGHTS}"] = _as_safetensors(folder / path / _PICKLED_WEIGHTS)
    return files


def trained_settings(arch: Architecture, training: Mapping[str, Any]) -> SentenceSettings | None:
    """Return how a run embedded its texts, or None if its objective trains no embedding."""
    objective = training.get("objective", {})
    if not objective.get("pooling"):
        return None
    return SentenceSettings(
        pooling=objective["pooling"],
        normalize=objective["name"] in _COSINE_OBJECTIVES,
        max_length=min(training["seq_len"], arch.max_positions),
        prompts={
            "query": objective.get("query_prefix") or "",
            "document": objective.get("passage_prefix") or "",
        },
    )


def sentence_files(settings: SentenceSettings, hidden_size: int) -> dict[str, bytes]:
    """Return the files for `trained_settings`, in a form that versions 3 to 6 all read."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    if settings.normalize:
        kinds["2_Normalize"] = "Normalize"
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    flags = {flag: mode == settings.pooling for mode, flag in POOLING_FLAGS.items()}
    contents = {
        MODULES: modules,
        "1_Pooling/config.json": {"word_embedding_dimension": hidden_size} | flags,
        TRANSFORMER_CONFIG: {
            "max_seq_length": settings.max_length,
            "do_lower_case": False,  # the tokenizer itself does any lower-casing
            "tokenizer_args": _TOKENIZER_ARGS,
        },
        MODEL_CONFIG: {
            "prompts": dict(settings.prompts),
            "default_prompt_name": None,
            "similarity_fn_name": "cosine",
        },
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
