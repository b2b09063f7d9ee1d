"""What MODEL names: a run folder, one of its checkpoints, a model folder or a Hub name."""

import glob
from pathlib import Path

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record, user_path
from pretrainer.core.hub import fetch_folder, fetch_more
from pretrainer.model_io.inheritance import CARD, LICENSES
from pretrainer.model_io.load.remote_code import settle_code
from pretrainer.model_io.mapping.hf_config import read_config
from pretrainer.model_io.sentence_modules import MODULE_FILES
from pretrainer.model_io.training_metadata import METADATA_FILE, exported_step, read_metadata
from pretrainer.model_io.weight_reader import PICKLED, SAFE, listed_shards
from pretrainer.tokenization.load import HUB_FILES
from pretrainer.tokenization.tokenizer import TARGET

SEARCH, SEARCH_VERSION = "search.json", 1  # in a folder of trials or of folds


def _newest(path: Path, name: str) -> Path:
    if store.is_checkpoint(path):
        store.verify(path, weights_only=True)
    if store.is_checkpoint(path) or not storage.is_file(path / store.RUN):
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
        if storage.is_remote(path) and not storage.is_folder(path):
            raise UserError(f"{name} is not a folder. Check the URL and your credentials.")
        found = storage.local_copy(_newest(path, name), lambda x: not x.startswith(store.OPTIMIZER))
    return name if found == path and not storage.is_remote(name) else str(found)


def fetch_model(name: str, weights: bool, code: bool) -> Path:
    """Return the folder of what `name` names, with its `weights` and its `code` if they are due."""
    if name.endswith(".ckpt") and user_path(name).is_file():
        from pretrainer.model_io.load.lightning import lightning_folder

        return lightning_folder(user_path(name))
    folder = fetch_folder(named := resolve_run(name), [*HUB_FILES, *["*.py"] * code])
    if store.is_checkpoint(folder):
        return folder
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise UserError(f"{name} is only an adapter. Name a model that it is merged into.")
        raise UserError(f"{name} has no config.json. Name a run, a checkpoint or a model folder.")
    # The Hub's client warns if nothing matches, so each list has a file that is here.
    if (folder / METADATA_FILE).exists():
        fetch_more(named, folder, [METADATA_FILE, f"{TARGET}*"])
    if weights:
        fetch_more(named, folder, ["config.json", CARD, *LICENSES, *MODULE_FILES])
    for whole, index in (SAFE, PICKLED) if weights else ():
        files = [whole, *listed_shards(folder / index)]
        fetch_more(named, folder, ["config.json", *map(glob.escape, files)])
        if any((folder / file).exists() for file in files):
            break
    return folder


def base_of(run: Path) -> str | None:
    return store.stored_run(run)["config"]["model"]["path"]


def adapters_of(name: str) -> str:
    """Return a run's checkpoint that has the weights of its `model/`, or else its newest."""
    run = storage.locate(name)
    if store.is_checkpoint(run) or not storage.is_file(run / store.RUN):
        return name
    checkpoints = store.Checkpoints(run)
    if (newest := _newest(run, name)) != run / "model":
        return str(newest)
    return str(checkpoints.path(read_metadata(newest)["training"]["step"]))


def trust_code_of(name: str) -> None:
    """Register the classes that come with the model `name`."""
    folder = fetch_model(name, False, True)
    if store.is_checkpoint(folder):  # its code stays with the model that it began from
        if base := base_of(folder):
            trust_code_of(base)
    else:
        settle_code(read_config(folder), folder, name, True)
