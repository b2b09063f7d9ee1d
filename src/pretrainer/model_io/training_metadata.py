"""The file in which an exported model says how it was trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_record, write_record
from pretrainer.core.hub import public_model_name, public_name
from pretrainer.core.storage import is_remote
from pretrainer.media.preprocessor_config import PREPROCESSOR
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import known_objective

METADATA_FILE = "pretrainer.json"  # in an exported folder: how the model was trained
STAMP_VERSION = 1
WEIGHTS = "model*.safetensors"
_FIELDS = ("text_field", "pair_field", "label_field")


def read_metadata(folder: Path) -> dict[str, Any]:
    return read_record(folder / METADATA_FILE, "model", STAMP_VERSION)


def write_metadata(folder: Path, arch: Architecture, training: Mapping[str, Any]) -> None:
    content = {
        "config_sha256": None if arch.hf_model else file_digest(folder / "config.json"),
        "weights_sha256": {path.name: file_digest(path) for path in sorted(folder.glob(WEIGHTS))},
        "first_new_token": arch.finetuning.first_new_token,
        "training": dict(training),
    }
    write_record(folder / METADATA_FILE, "model", STAMP_VERSION, content)


def _has_its_length(weights: Path) -> bool:
    """Compare a safetensors file's size with what its header says."""
    size = weights.stat().st_size
    with weights.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > size:
            return False
        entries = json.loads(file.read(length)).values()
    return size == 8 + length + max(x["data_offsets"][1] for x in entries if "data_offsets" in x)


def _is_whole(folder: Path, stamp: Mapping[str, Any], thorough: bool) -> bool:
    """Users may edit an export's other files, so those need only be there, and be JSON."""
    digests = stamp.get("weights_sha256", {})
    weights = {path.name for path in folder.glob(WEIGHTS)}
    if (index := folder / "model.safetensors.index.json").exists():
        digests = dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values()) | digests
    if not weights or not weights >= digests.keys() or not (folder / "config.json").exists():
        return False
    if not (folder / "tokenizer.json").exists() and not (folder / PREPROCESSOR).exists():
        return False
    if not all(_has_its_length(folder / name) for name in weights):
        return False
    if not thorough or is_remote(folder):
        return True
    for path in folder.glob("*.json"):
        json.loads(path.read_bytes())
    return all(file_digest(folder / name) == x for name, x in digests.items() if x)


def exported_step(folder: Path, key: str = "last_step", thorough: bool = False) -> int | None:
    """Return the step that `folder` was exported at, if its main files are still whole.

    Under the `key` "step" it is that of the weights, which may be an earlier and better one.
    If `thorough`, local weights are hashed too.
    """
    try:
        stamp = read_metadata(folder)
        whole = _is_whole(folder, stamp, thorough)
    except (UserError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return stamp["training"].get(key, stamp["training"].get("step")) if whole else None


def describe_training(config: dict[str, Any], step: int, tokens: int) -> dict[str, Any]:
    """Say how a model was trained. It travels with the model, so it holds no one's folders."""
    model, corpora = config["model"], config["data"]["train"]
    name, read = config["objective"]["name"], config["data"] | corpora[0]
    kept = kind.kept_by_model if (kind := known_objective(name)) else ()
    return {
        "objective": {k: v for k, v in config["objective"].items() if k not in kept},
        "seq_len": config["data"]["seq_len"],
        "fields": {key: x for key, x in read.items() if key in _FIELDS and x != "auto"},
        "step": step,
        "tokens": tokens,
        "base": model["path"] and public_model_name(model["path"]),
        "data": [{"name": public_name(x["path"]), "weight": x.get("weight")} for x in corpora],
        "settings": {
            **{f"optim.{key}": config["optim"][key] for key in ("name", "lr", "schedule")},
            **{f"train.{key}": config["train"][key] for key in ("batch_size", "precision", "seed")},
            **{f"model.{key}": model.get(key) for key in ("lora", "trainable", "rope_scaling")},
        },
    }
