"""What MODEL names: a run folder, one of its checkpoints, a model folder or a Hub name."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_record
from pretrainer.core.hub import fetch_folder
from pretrainer.hf.configs import from_hf_config
from pretrainer.hf.stored import SAFE, FolderWeights
from pretrainer.nn.config import Architecture
from pretrainer.tokenization.load import HUB_FILES, has_tokenizer, load_tokenizer
from pretrainer.tokenization.tokenizer import Tokenizer

STAMP = "pretrainer.json"  # in an exported folder: how the model was trained
STAMP_VERSION = 1
ARCHITECTURE_VERSION = 1  # of the config.json of a model that `transformers` has no class for
LONGEST_DEFAULT = 2048  # the length used for a model that does not say what it was trained at


@dataclass(frozen=True)
class Saved:
    """A stored model whose weights have not been read yet."""

    name: str
    folder: Path
    shape: Architecture
    hf_config: dict[str, Any] | None  # None if the weights have our names
    checked: bool  # whether it is known to give the logits of `transformers`
    training: dict[str, Any] = field(default_factory=dict)  # objective, seq_len, step, tokens

    @property
    def seq_len(self) -> int:
        return self.training.get("seq_len") or min(self.shape.max_positions, LONGEST_DEFAULT)

    def tokenizer(self, trust_remote_code: bool = False) -> Tokenizer | None:
        if store.is_checkpoint(self.folder):
            return Tokenizer.read(self.folder / store.TOKENIZER)
        if not has_tokenizer(self.folder):
            return None
        tokenizer = load_tokenizer(str(self.folder), trust_remote_code)
        start = (self.hf_config or {}).get("decoder_start_token_id")
        if (
            self.shape.decoder_layers
            and start is not None
            and [start] != tokenizer.decoder_opening[:1]
        ):
            return tokenizer.with_settings(decoder_start_token=tokenizer.token(start))
        return tokenizer

    def own_tokenizer(self) -> Tokenizer:
        tokenizer = self.tokenizer()
        if tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer. Copy its tokenizer's files into it.")
        if tokenizer.size > self.shape.vocab_size:
            raise UserError(
                f"The vocabulary in {self.name} has {tokenizer.size:,} tokens, but the model has "
                f"{self.shape.vocab_size:,} rows. Restore the tokenizer that it was trained with."
            )
        return tokenizer


def exported_step(folder: Path) -> int | None:
    """Return the step that `folder` was exported at, if it still has its main files."""
    if not all(
        any(folder.glob(name)) for name in ("*.safetensors", "config.json", "tokenizer.json")
    ):
        return None
    try:
        return read_record(folder / STAMP, "model", STAMP_VERSION)["training"].get("step")
    except UserError:
        return None


def _newest(path: Path, name: str) -> Path:
    if store.is_checkpoint(path):
        store.verify(path, weights_only=True)
    if store.is_checkpoint(path) or not (path / store.RUN).is_file():
        return path
    checkpoints = store.Checkpoints(path)
    if (exported_step(path / "model") or 0) >= max(checkpoints.steps(), default=1):
        return path / "model"
    if (step := checkpoints.newest(weights_only=True)) is None:
        raise UserError(f"{name} has no checkpoint yet. Let it train until it saves one.")
    return checkpoints.path(step)


def resolve_run(name: str) -> str:
    """Return a run folder's newest weights, as a model folder or a checkpoint; else `name`.

    What lies on an object store is copied into the cache.
    """
    path = storage.locate(name)
    with storage.reaching(path):
        if storage.is_remote(path) and not path.is_dir():
            raise UserError(f"{name} is not a folder. Check the URL and your credentials.")
        found = storage.local_copy(_newest(path, name), lambda x: not x.startswith(store.OPTIMIZER))
    return name if found == path and not storage.is_remote(name) else str(found)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it.")
    return content


def find_model(name: str, weights: bool = True) -> Saved:
    """Without `weights`, only the config is fetched and read."""
    folder = fetch_folder(
        named := resolve_run(name), [*HUB_FILES, *["model*.safetensors"] * weights]
    )
    if weights and not any((folder / file).exists() for file in SAFE):
        folder = fetch_folder(named, [*HUB_FILES, "pytorch_model.bin", "pytorch_model[-_]*.bin"])
    if store.is_checkpoint(folder):
        run = read_record(folder / store.RUN, "run", store.VERSION)
        state = read_record(folder / store.STATE, "state", store.VERSION)
        training = describe_training(run["config"], state["step"], state["tokens"])
        return Saved(name, folder, Architecture.parse(run["architecture"]), None, True, training)
    config = folder / "config.json"
    if not config.is_file():
        raise UserError(f"{name} has no config.json. Name a run, a checkpoint or a model folder.")
    stamp = read_record(folder / STAMP, "model", STAMP_VERSION) if (folder / STAMP).exists() else {}
    content, training = read_json(config), stamp.get("training", {})
    if content.get("format") == "pretrainer-architecture":
        fields = read_record(config, "architecture", ARCHITECTURE_VERSION).get("architecture", {})
        return Saved(name, folder, Architecture.parse(fields, f"{config}: "), None, True, training)
    shape = from_hf_config(
        content, list(FolderWeights(folder, name)) if weights else [], str(config)
    )
    unedited = stamp.get("config_sha256") == file_digest(config)
    return Saved(name, folder, shape, content, unedited, training)


def describe_training(config: dict[str, Any], step: int, tokens: int) -> dict[str, Any]:
    return {
        "objective": config["objective"],
        "seq_len": config["data"]["seq_len"],
        "step": step,
        "tokens": tokens,
    }
