"""The file in which an exported model says how it was trained."""

from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record
from pretrainer.core.hub import public_name
from pretrainer.media.processors import PREPROCESSOR
from pretrainer.objectives.config import known_objective

STAMP = "pretrainer.json"  # in an exported folder: how the model was trained
STAMP_VERSION = 1
_FIELDS = ("text_field", "pair_field", "label_field")


def read_stamp(folder: Path) -> dict[str, Any]:
    return read_record(folder / STAMP, "model", STAMP_VERSION)


def exported_step(folder: Path, key: str = "last_step") -> int | None:
    """Return the step that `folder` was exported at, if it still has its main files.

    Under the `key` "step" it is that of the weights, which may be an earlier and better one.
    """
    needed = [("model*.safetensors",), ("config.json",), ("tokenizer.json", PREPROCESSOR)]
    if not all(any(any(folder.glob(name)) for name in names) for names in needed):
        return None
    try:
        training = read_stamp(folder)["training"]
        return training.get(key, training.get("step"))
    except UserError:
        return None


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
        "base": model["path"] and public_name(model["path"]),
        "data": [{"name": public_name(x["path"]), "weight": x.get("weight")} for x in corpora],
        "settings": {
            **{f"optim.{key}": config["optim"][key] for key in ("name", "lr", "schedule")},
            **{f"train.{key}": config["train"][key] for key in ("batch_size", "precision", "seed")},
            **{f"model.{key}": model.get(key) for key in ("lora", "trainable", "rope_scaling")},
        },
    }
