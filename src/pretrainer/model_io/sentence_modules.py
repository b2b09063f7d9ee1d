"""Reads and writes the sentence-transformers files, which say how to pool hidden states."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json
from pretrainer.core.text_files import read_text
from pretrainer.nn.config import Pooling

MODULES, LENGTH = "modules.json", "sentence_bert_config.json"
MODULE_FILES = ["*Pooling/config.json", "*Dense/config.json", "*Dense/model.safetensors"]
_FLAGS: dict[Pooling, str] = {
    "first": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "last": "pooling_mode_lasttoken",
}
_MODES = {"cls": "first", "lasttoken": "last"}  # newer releases' `pooling_mode` values


class SentenceSettings(NamedTuple):
    """How sentence-transformers turns a text into one vector with this model."""

    pooling: Pooling
    normalize: bool
    max_length: int | None


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Return the type and the folder of each module in modules.json."""
    if not (folder / MODULES).is_file():
        return []
    try:
        entries = json.loads(read_text(folder / MODULES))
        return [
            (entry["type"].rpartition(".")[2], folder / Path(entry["path"]).name)
            for entry in entries
        ]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{folder / MODULES} is not a list of modules. Restore it.") from None


def read_sentence_files(folder: Path) -> dict[str, bytes]:
    """Return the files that an export inherits, or none if a module's weights are only pickled."""
    if not (modules := _modules(folder)):
        return {}
    paths = [folder / name for name in (MODULES, LENGTH, "config_sentence_transformers.json")]
    for module_type, subfolder in modules:
        if module_type == "Dense" and not (subfolder / "model.safetensors").is_file():
            return {}
        if subfolder != folder:
            paths += [subfolder / "config.json", subfolder / "model.safetensors"]
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()
    }


def pooling_files(pooling: Pooling, hidden_size: int) -> dict[str, bytes]:
    """Return the files that make sentence-transformers pool a model's states by `pooling`."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    config = {"word_embedding_dimension": hidden_size} | {
        flag: mode == pooling for mode, flag in _FLAGS.items()
    }
    contents = {MODULES: modules, "1_Pooling/config.json": config}
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}


def _pooling(config: Mapping[str, Any]) -> Any:
    """Return the pooling that a config selects, or its own name for an unsupported one."""
    if isinstance(mode := config.get("pooling_mode"), str):
        return _MODES.get(mode, mode)
    chosen = [key for key, enabled in config.items() if key.startswith("pooling_mode") and enabled]
    return next((name for name, flag in _FLAGS.items() if [flag] == chosen), " and ".join(chosen))


def read_sentence_settings(folder: Path, name: str) -> SentenceSettings | None:
    """Read a folder's sentence-transformers settings, or return None if it has no pooling.

    Raise a UserError if `embed` would not reproduce the model's vectors.
    """
    modules = dict(_modules(folder))
    if "Pooling" not in modules:
        return None
    if not (config := modules["Pooling"] / "config.json").is_file():
        raise UserError(
            f"{config} is missing, and says how {name} pools. Add it, or set --pooling."
        )
    pooling = _pooling(read_json(config))
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or pooling not in _FLAGS:
        raise UserError(
            f"{name} makes its vectors with {others[0] if others else pooling}, which `embed` "
            "lacks. Use sentence-transformers, or set --pooling to pool its states otherwise."
        )
    settings = read_json(folder / LENGTH) if (folder / LENGTH).exists() else {}
    return SentenceSettings(pooling, "Normalize" in modules, settings.get("max_seq_length"))
