"""What MODEL names: a run folder, one of its checkpoints, a model folder or a Hub name."""

import glob
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_record, user_path
from pretrainer.core.hub import fetch_folder, fetch_more, public_name
from pretrainer.core.texts import require_unmarked
from pretrainer.hf.configs import from_hf_config, read_config
from pretrainer.hf.preprocessing import with_preprocessing
from pretrainer.hf.remote_code import settle_code
from pretrainer.hf.stored import PICKLED, SAFE, FolderWeights, listed_shards
from pretrainer.media.processors import PREPROCESSOR
from pretrainer.nn.config import Architecture
from pretrainer.objectives.config import OBJECTIVES, TASKS
from pretrainer.tokenization.lists import virtual
from pretrainer.tokenization.load import HUB_FILES, has_tokenizer, load_tokenizer
from pretrainer.tokenization.tokenizer import TARGET, Tokenizer

STAMP = "pretrainer.json"  # in an exported folder: how the model was trained
STAMP_VERSION = 1
SEARCH, SEARCH_VERSION = "search.json", 1  # in a folder of trials or of folds
ARCHITECTURE_VERSION = 1  # of the config.json of a model that `transformers` has no class for
_FIELDS = ("text_field", "pair_field", "label_field")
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
    unmerged: Architecture | None = None  # a checkpoint's own, whose adapters `shape` has merged
    trusted: bool = False  # whether its own code may run
    _loaded: list[Tokenizer | None] = field(default_factory=list, init=False)

    @property
    def origin(self) -> str:
        return public_name(self.name)

    @property
    def reading(self) -> dict[str, Any]:
        """The keys of `data` that it brings: its task's columns, or its longest recording."""
        name = self.training.get("objective", {}).get("name")
        if self.shape.reads == "text" and name in TASKS:
            return self.training.get("fields", {})
        seconds = self.shape.max_positions / 25 - 0.01  # a table has a row for each 40 ms
        bounded = self.shape.speech and "learned" in self.shape.positions and seconds < 60
        return {"max_seconds": seconds} if bounded else {}

    @property
    def recipe(self) -> dict[str, Any]:
        """What a model that is made from this one keeps of its `training`."""
        kept = {
            key: self.training[key]
            for key in ("objective", "seq_len", "fields")
            if key in self.training
        }
        return kept | {"base": self.origin}

    @property
    def seq_len(self) -> int:
        return self.training.get("seq_len") or min(self.shape.max_positions, LONGEST_DEFAULT)

    def tokenizer(self, trust_remote_code: bool = False) -> Tokenizer | None:
        if not self._loaded:
            self._loaded.append(self._load_tokenizer(trust_remote_code))
        return self._loaded[0]

    def _load_tokenizer(self, trust_remote_code: bool) -> Tokenizer | None:
        if store.is_checkpoint(self.folder):
            return Tokenizer.read(self.folder / store.TOKENIZER)
        if not self.shape.vocab_size:
            tokenizer = virtual()
        elif has_tokenizer(self.folder):
            tokenizer = load_tokenizer(str(self.folder), trust_remote_code or self.trusted)
        else:
            return None
        tokenizer = with_preprocessing(tokenizer, self.shape, self.folder, self.name)
        start = (self.hf_config or {}).get("decoder_start_token_id")
        if (
            self.shape.decoder_layers
            and start is not None
            and [start] != tokenizer.decoder_opening[:1]
        ):
            return tokenizer.with_settings(decoder_start_token=tokenizer.token(start))
        return tokenizer

    def own_tokenizer(self, named: str | None = None) -> Tokenizer:
        tokenizer = load_tokenizer(resolve_run(named), self.trusted) if named else self.tokenizer()
        if tokenizer is None:
            raise UserError(
                f"{self.name} has no tokenizer. Give it one with `pretrainer export --tokenizer`."
            )
        if named and not store.is_checkpoint(self.folder):
            tokenizer = with_preprocessing(tokenizer, self.shape, self.folder, self.name)
        if tokenizer.size > self.shape.vocab_size:
            raise UserError(
                f"The vocabulary in {self.name} has {tokenizer.size:,} tokens, but the model has "
                f"{self.shape.vocab_size:,} rows. Restore the tokenizer that it was trained with."
            )
        return tokenizer


def exported_step(folder: Path, key: str = "last_step") -> int | None:
    """Return the step that `folder` was exported at, if it still has its main files.

    Under the `key` "step" it is that of the weights, which may be an earlier and better one.
    """
    needed = [("model*.safetensors",), ("config.json",), ("tokenizer.json", PREPROCESSOR)]
    if not all(any(any(folder.glob(name)) for name in names) for names in needed):
        return None
    try:
        training = read_record(folder / STAMP, "model", STAMP_VERSION)["training"]
        return training.get(key, training.get("step"))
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


def runs_of(name: str) -> list[str]:
    """Return the best run of a grid search, the runs of a cross-validation, or else `name`."""
    if "://" in name or not (path := user_path(name) / SEARCH).is_file():
        return [name]
    chosen = read_record(path, "search", SEARCH_VERSION)["chosen"]
    return [run for own in chosen for run in runs_of(str(path.parent / own))]


def resolve_run(name: str) -> str:
    """Return a run folder's newest weights, as a model folder or a checkpoint; else `name`.

    What lies on an object store is copied into the cache.
    """
    if len(runs := runs_of(name)) > 1:
        raise UserError(f"{name} holds a model for each fold. Name one, such as {runs[0]}.")
    path = storage.locate(name := runs[0])
    with storage.reaching(path):
        if storage.is_remote(path) and not path.is_dir():
            raise UserError(f"{name} is not a folder. Check the URL and your credentials.")
        found = storage.local_copy(_newest(path, name), lambda x: not x.startswith(store.OPTIMIZER))
    return name if found == path and not storage.is_remote(name) else str(found)


def fetch_model(name: str, weights: bool, code: bool) -> Path:
    """Return the folder of what `name` names, with its `weights` and its `code` if they are due."""
    if name.endswith(".ckpt") and user_path(name).is_file():
        from pretrainer.hf.lightning import lightning_folder

        return lightning_folder(user_path(name))
    folder = fetch_folder(named := resolve_run(name), [*HUB_FILES, *["*.py"] * code])
    if store.is_checkpoint(folder):
        return folder
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise UserError(f"{name} is only an adapter. Name a model that it is merged into.")
        raise UserError(f"{name} has no config.json. Name a run, a checkpoint or a model folder.")
    # The Hub's client warns if nothing matches, so each list has a file that is here.
    if (folder / STAMP).exists():
        fetch_more(named, folder, [STAMP, f"{TARGET}*"])
    for whole, index in (SAFE, PICKLED) if weights else ():
        files = [whole, *listed_shards(folder / index)]
        fetch_more(named, folder, ["config.json", *map(glob.escape, files)])
        if any((folder / file).exists() for file in files):
            break
    return folder


def _base_of(run: Path) -> str | None:
    return read_record(run / store.RUN, "run", store.VERSION)["config"]["model"]["path"]


def starting_point(saved: Saved) -> str | None:
    """Return what the run of a model began from, if the model still lies in that run's folder.

    Where that is another run, which has trained on since, these are its weights of that time.
    """
    runs = [x for x in (saved.folder, saved.folder.parent) if (x / store.RUN).is_file()]
    if not runs or not (base := _base_of(runs[0])):
        return None
    step = read_record(runs[0] / store.RUN, "run", store.VERSION).get("base_step")
    home = Path(base).parent if Path(base).name == "model" else Path(base)
    if not step or store.is_checkpoint(home) or not (home / store.RUN).is_file():
        return base
    for folder in (home / "model", home / f"model-step-{step}"):
        if exported_step(folder, "step") == step:
            return str(folder)
    checkpoints = store.Checkpoints(home)
    return str(checkpoints.path(step)) if step in checkpoints.steps() else None


def adapters_of(name: str) -> str:
    """Return a run's checkpoint that has the weights of its `model/`, or else its newest."""
    run = storage.locate(name)
    if store.is_checkpoint(run) or not (run / store.RUN).is_file():
        return name
    checkpoints = store.Checkpoints(run)
    if (newest := _newest(run, name)) != run / "model":
        return str(newest)
    return str(
        checkpoints.path(read_record(newest / STAMP, "model", STAMP_VERSION)["training"]["step"])
    )


def trust_code_of(name: str) -> None:
    """Register the classes that come with the model `name`."""
    folder = fetch_model(name, False, True)
    if store.is_checkpoint(folder):  # its code stays with the model that it began from
        if base := _base_of(folder):
            trust_code_of(base)
    else:
        settle_code(read_config(folder), folder, name, True)


def _checkpoint(name: str, folder: Path) -> Saved:
    run = read_record(folder / store.RUN, "run", store.VERSION)
    state = read_record(folder / store.STATE, "state", store.VERSION)
    training = describe_training(run["config"], state["step"], state["tokens"])
    shape = Architecture.parse(run["architecture"])
    return Saved(name, folder, shape.merged, None, True, training, shape)


def find_model(
    name: str, weights: bool = True, trust_remote_code: bool = False, implementation: str = "auto"
) -> Saved:
    """Without `weights`, only the config is fetched and read."""
    if trust_remote_code:
        trust_code_of(name)
    folder = fetch_model(name, False, False)
    if store.is_checkpoint(folder):
        return replace(_checkpoint(name, folder), trusted=trust_remote_code)
    config = folder / "config.json"
    stamp = read_record(folder / STAMP, "model", STAMP_VERSION) if (folder / STAMP).exists() else {}
    content, training = read_config(folder), stamp.get("training", {})
    if not trust_remote_code:
        settle_code(content, folder, name, False)  # before gigabytes are fetched
    folder = fetch_model(name, True, False) if weights else folder
    if content.get("format") == "pretrainer-architecture":
        fields = read_record(config, "architecture", ARCHITECTURE_VERSION).get("architecture", {})
        return Saved(name, folder, Architecture.parse(fields, f"{config}: "), None, True, training)
    require_unmarked(config)
    names = list(FolderWeights(folder, name)) if weights else []
    shape = from_hf_config(content, names, str(config), implementation)
    shape = shape.replace(first_new_token=stamp.get("first_new_token"))
    checked = bool(shape.foreign) or stamp.get("config_sha256") == file_digest(config)
    return Saved(name, folder, shape, content, checked, training, trusted=trust_remote_code)


def describe_training(config: dict[str, Any], step: int, tokens: int) -> dict[str, Any]:
    """Say how a model was trained. It travels with the model, so it holds no one's folders."""
    model, corpora = config["model"], config["data"]["train"]
    name, read = config["objective"]["name"], config["data"] | corpora[0]
    kept = OBJECTIVES[name].kept_by_model if name in OBJECTIVES.names() else ()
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
