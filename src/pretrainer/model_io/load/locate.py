"""Resolves a MODEL argument (a run, checkpoint, model folder or Hub name) to a local folder."""

import glob
from pathlib import Path

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_versioned, user_path
from pretrainer.core.hub import fetch_folder, fetch_more
from pretrainer.model_io.inherited_files import CARD, LICENSES
from pretrainer.model_io.load.remote_code import resolve_remote_code
from pretrainer.model_io.mapping.hf_config import read_config
from pretrainer.model_io.sentence_modules import MODULE_FILES
from pretrainer.model_io.training_metadata import (
    METADATA_FILE,
    exported_dtype,
    exported_step,
    read_metadata,
)
from pretrainer.model_io.weight_reader import PICKLED, SAFE, listed_shards
from pretrainer.tokenization.load import HUB_FILES
from pretrainer.tokenization.processor import TARGET_FOLDER

SEARCH, SEARCH_VERSION = "search.json", 1  # in the folder of a grid search or cross-validation


def _export_is_latest(run: Path) -> bool:
    """Return whether a run has an intact export, and no checkpoint after it."""
    return (exported_step(run / "model") or 0) >= max(store.Checkpoints(run).steps(), default=1)


def _latest_weights(path: Path, name: str) -> Path:
    """Return a run's export, or its latest checkpoint if that is newer, or else `path`."""
    if store.is_checkpoint(path):
        return store.fetch_weights(path)
    if not storage.is_file(path / store.RUN):
        return path
    if _export_is_latest(path):
        return path / "model"
    if (newest := store.Checkpoints(path).fetch_newest_weights()) is None:
        raise UserError(f"{name} has no checkpoint yet. Let it train until it saves one.")
    return newest


def selected_runs(name: str) -> list[str]:
    """Return the best run of a grid search, the runs of a cross-validation, or else `name`."""
    if "://" in name or not (path := user_path(name) / SEARCH).is_file():
        return [name]
    chosen = read_versioned(path, "search", SEARCH_VERSION)["chosen"]
    if not chosen:
        raise UserError(
            f"{name} holds a sweep that has not named a best trial: it has not finished, or its "
            f"trials have failed or cannot be ranked. Name one that `pretrainer compare {name}` "
            "lists."
        )
    return [run for subfolder in chosen for run in selected_runs(str(path.parent / subfolder))]


def local_checkpoint(name: str, step: int) -> Path | None:
    """Return the checkpoint `name` or a run's `step`, unverified, or None if it is remote."""
    path = storage.locate(selected_runs(name)[0])
    if storage.is_remote(path):
        return None
    return path if store.is_checkpoint(path) else store.Checkpoints(path).path(step)


def resolve_run(name: str) -> str:
    """Return the folder with a run's latest weights, or `name` if it is not a run.

    A folder on an object store is copied into the cache, without its optimizer state.
    """
    if len(runs := selected_runs(name)) > 1:
        raise UserError(f"{name} holds a model for each fold. Name one, such as {runs[0]}.")
    name = runs[0]
    path = storage.locate(name)
    with storage.translate_errors(path):
        if storage.is_remote(path) and not storage.is_folder(path):
            raise UserError(f"{name} is not a folder. Check the URL and your credentials.")
        local = storage.local_copy(
            _latest_weights(path, name), lambda file: not file.startswith(store.OPTIMIZER)
        )
    return name if local == path and not storage.is_remote(name) else str(local)


def fetch_model(name: str, weights: bool, code: bool) -> Path:
    """Return a model's local folder, downloading its `weights` and Python `code` if asked to."""
    if name.endswith(".ckpt") and user_path(name).is_file():
        from pretrainer.model_io.load.lightning import lightning_folder

        return lightning_folder(user_path(name))
    resolved = resolve_run(name)
    folder = fetch_folder(resolved, [*HUB_FILES, "*.py"] if code else HUB_FILES)
    if store.is_checkpoint(folder):
        return folder
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise UserError(f"{name} is only an adapter. Name a model that it is merged into.")
        raise UserError(f"{name} has no config.json. Name a run, a checkpoint or a model folder.")
    # The Hub's client warns if nothing matches, so each list includes a file that exists.
    if (folder / METADATA_FILE).exists():
        fetch_more(resolved, folder, [METADATA_FILE, f"{TARGET_FOLDER}*"])
    if not weights:
        return folder
    try:
        fetch_more(resolved, folder, ["config.json", CARD, *LICENSES, *MODULE_FILES])
    except UserError:  # `transformers` caches neither file, and the model works without them
        fetch_more(resolved, folder, ["config.json", *MODULE_FILES])
        warn(f"cannot download the model card and licence of {name}, so no export will have them.")
    for single_file, index in (SAFE, PICKLED):
        files = [single_file, *listed_shards(folder / index)]
        fetch_more(resolved, folder, ["config.json", *map(glob.escape, files)])
        if any((folder / file).exists() for file in files):
            break
    return folder


def base_model_of(run: Path) -> str | None:
    """Return the `model.path` that a run or checkpoint started from, if any."""
    return store.read_run_json(run)["config"]["model"]["path"]


def adapter_checkpoint(name: str) -> str:
    """Return the checkpoint that holds a run's unmerged LoRA adapters.

    That is the one from which the run's `model/` was exported, or else the latest one.
    """
    run = storage.locate(name)
    if store.is_checkpoint(run) or not storage.is_file(run / store.RUN):
        return name
    checkpoints = store.Checkpoints(run)
    if (newest := _latest_weights(run, name)) != run / "model":
        return str(newest)
    return str(checkpoints.path(read_metadata(newest)["training"]["step"]))


def unrounded_weights(name: str, dtype: str) -> str:
    """Return where to read a run's weights from, to export them in `dtype`.

    If the run's `model/` is rounded to another 16-bit dtype, that is the checkpoint it came from.
    """
    runs = selected_runs(name)
    run = storage.locate(runs[0])
    with storage.translate_errors(run):
        if len(runs) > 1 or store.is_checkpoint(run) or not storage.is_file(run / store.RUN):
            return name
        checkpoints, model = store.Checkpoints(run), run / "model"
        if not _export_is_latest(run) or (stored := exported_dtype(model)) in ("fp32", dtype):
            return name
        if (step := exported_step(model, "step")) in checkpoints.steps():
            return str(checkpoints.path(step))
    warn(f"the checkpoint of step {step} is gone, so these weights are rounded to {stored}.")
    return name


def register_remote_code(name: str) -> None:
    """Import and register the Python classes that come with the model `name`."""
    folder = fetch_model(name, False, True)
    if store.is_checkpoint(folder):  # the code is in the folder of the run's base model
        if base := base_model_of(folder):
            register_remote_code(base)
    else:
        resolve_remote_code(read_config(folder), folder, name, True)
