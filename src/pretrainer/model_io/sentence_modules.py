"""The files in which sentence-transformers says how a model's states become one vector."""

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
_MODES = {"cls": "first", "lasttoken": "last"}  # as newer releases spell them, under one key


class SentenceSettings(NamedTuple):
    pooling: Pooling
    normalize: bool
    max_length: int | None


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Return the kind and the folder of each module."""
    if not (folder / MODULES).is_file():
        return []
    try:
        entries = json.loads(read_text(folder / MODULES))
        return [(x["type"].rpartition(".")[2], folder / Path(x["path"]).name) for x in entries]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{folder / MODULES} is not a list of modules. Restore it.") from None


def read_sentence_files(folder: Path) -> dict[str, bytes]:
    """Return the files to pass on, or none if a module's weights exist only as a pickle."""
    paths = [folder / x for x in (MODULES, LENGTH, "config_sentence_transformers.json")]
    for kind, own in (modules := _modules(folder)):
        if kind == "Dense" and not (own / "model.safetensors").is_file():
            return {}
        paths += [own / "config.json", own / "model.safetensors"] if own != folder else []
    found = [path for path in paths if path.is_file()] if modules else []
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def pooling_files(pooling: Pooling, width: int) -> dict[str, bytes]:
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    config = {"word_embedding_dimension": width} | {x: k == pooling for k, x in _FLAGS.items()}
    contents = {MODULES: modules, "1_Pooling/config.json": config}
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}


def _pooling(config: Mapping[str, Any]) -> Any:
    if isinstance(mode := config.get("pooling_mode"), str):
        return _MODES.get(mode, mode)
    chosen = [key for key, x in config.items() if key.startswith("pooling_mode") and x]
    return next((name for name, flag in _FLAGS.items() if [flag] == chosen), " and ".join(chosen))


def read_settings(folder: Path, name: str) -> SentenceSettings | None:
    """Refuse a model whose vectors `embed` would not reproduce."""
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
    length = (
        read_json(folder / LENGTH).get("max_seq_length") if (folder / LENGTH).exists() else None
    )
    return SentenceSettings(pooling, "Normalize" in modules, length)
