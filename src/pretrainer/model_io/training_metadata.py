"""Reads and writes pretrainer.json, in which an exported model records how it was trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_versioned, write_versioned
from pretrainer.core.hub import public_model_name, public_name
from pretrainer.core.safetensors_header import read_header
from pretrainer.core.storage import in_parallel, is_remote
from pretrainer.media.preprocessor_config import PREPROCESSOR
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import find_objective

METADATA_FILE = "pretrainer.json"
METADATA_VERSION = 1
WEIGHTS = "model*.safetensors"
_FIELDS = ("text_field", "pair_field", "label_field")


def read_metadata(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / METADATA_FILE, "model", METADATA_VERSION)


def _digests(folder: Path, names: list[str]) -> dict[str, str]:
    return dict(zip(names, in_parallel(file_digest, [folder / x for x in names]), strict=True))


def write_metadata(folder: Path, arch: Architecture, training: Mapping[str, Any]) -> None:
    """Write pretrainer.json, with checksums of the config and weights already in `folder`."""
    content = {
        "config_sha256": None if arch.hf_model else file_digest(folder / "config.json"),
        "weights_sha256": _digests(folder, sorted(path.name for path in folder.glob(WEIGHTS))),
        "first_new_token": arch.finetuning.first_new_token,
        "training": dict(training),
    }
    write_versioned(folder / METADATA_FILE, "model", METADATA_VERSION, content)


def _has_expected_size(weights: Path) -> bool:
    """Return whether a safetensors file has the size that its header implies."""
    size = weights.stat().st_size
    with weights.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > size:
            return False
        entries = json.loads(file.read(length)).values()
    ends = [entry["data_offsets"][1] for entry in entries if "data_offsets" in entry]
    return size == 8 + length + max(ends)


def exported_dtype(folder: Path) -> str:
    """Return the dtype of an intact export, by the largest tensor of its first file."""
    with min(folder.glob(WEIGHTS)).open("rb") as file:
        header = read_header(lambda _, length: file.read(length))  # it reads in order
    largest = max(header.tensors.values(), key=lambda entry: entry.stop - entry.start)
    return {"BF16": "bf16", "F16": "fp16"}.get(largest.dtype, "fp32")


def _is_intact(folder: Path, metadata: Mapping[str, Any], thorough: bool) -> bool:
    """Return whether an export's weights are intact and its other main files exist.

    Users may edit the other files, so those are only required to be valid JSON.
    """
    digests = metadata.get("weights_sha256", {})
    weights = {path.name for path in folder.glob(WEIGHTS)}
    if (index := folder / "model.safetensors.index.json").exists():
        digests = dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values()) | digests
    if not weights or not weights >= digests.keys() or not (folder / "config.json").exists():
        return False
    if not (folder / "tokenizer.json").exists() and not (folder / PREPROCESSOR).exists():
        return False
    if not all(_has_expected_size(folder / name) for name in weights):
        return False
    if not thorough or is_remote(folder):
        return True
    for path in folder.glob("*.json"):
        json.loads(path.read_bytes())
    recorded = {name: digest for name, digest in digests.items() if digest}
    return _digests(folder, list(recorded)) == recorded


def exported_step(folder: Path, key: str = "last_step", thorough: bool = False) -> int | None:
    """Return the step at which `folder` was exported, or None if it is missing or damaged.

    With `key="step"`, return the step of the weights, which may be an earlier and better one. If
    `thorough`, also verify the checksums of local weights.
    """
    try:
        metadata = read_metadata(folder)
        intact = _is_intact(folder, metadata, thorough)
    except (UserError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return metadata["training"].get(key, metadata["training"].get("step")) if intact else None


def _describe_ancestor(ancestor: Mapping[str, Any]) -> dict[str, Any]:
    names = [public_name(corpus["path"]) for corpus in ancestor["config"]["data"]["train"]]
    return {"name": public_name(ancestor["run"]), "step": ancestor["step"], "data": names}


def describe_training(run: Mapping[str, Any], step: int, tokens: int) -> dict[str, Any]:
    """Summarise a run.json for the exported model. The summary holds no local paths."""
    config = run["config"]
    model = config["model"]
    corpora = config["data"]["train"]
    objective = config["objective"]
    objective_class = find_objective(objective["name"])
    in_model = objective_class.options_stored_in_model if objective_class else ()
    data = config["data"] | corpora[0]
    has_teacher = objective_class and objective_class.requirements.has_teacher
    return {
        "objective": {key: value for key, value in objective.items() if key not in in_model},
        "seq_len": config["data"]["seq_len"],
        "fields": {key: value for key, value in data.items() if key in _FIELDS and value != "auto"},
        "step": step,
        "tokens": tokens,
        "base": model["path"] and public_model_name(model["path"]),
        **({"teacher": public_model_name(objective["teacher"])} if has_teacher else {}),
        "ancestors": list(map(_describe_ancestor, run.get("ancestors", ()))),
        "data": [
            {"name": public_name(corpus["path"]), "weight": corpus.get("weight")}
            for corpus in corpora
        ],
        **({"stages": config["stages"]} if config.get("stages") else {}),
        "settings": {
            **{f"optim.{key}": config["optim"][key] for key in ("name", "lr", "schedule")},
            **{f"train.{key}": config["train"][key] for key in ("batch_size", "precision", "seed")},
            **{f"model.{key}": model.get(key) for key in ("lora", "trainable", "rope_scaling")},
        },
    }
