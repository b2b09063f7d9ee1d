"""Uploads the best trial of a sweep to `hub.repo`, in place of every trial doing so."""

from collections.abc import Sequence

from pretrainer.core.errors import UserError
from pretrainer.model_io.config import HubConfig
from pretrainer.training.config import Config
from pretrainer.training.run_dir.directory import RunDir


def require_uploadable(hub: HubConfig, configs: Sequence[Config], resumed: bool) -> None:
    """Raise now if `hub` is set, and the sweep will not be able to push one model there."""
    if hub.repo is None:
        return
    if hub.every_save:
        raise UserError("hub.every_save: a sweep uploads only its best model. Remove the key.")
    if any(config.data.folds and config.data.fold is None for config in configs):
        raise UserError(
            "hub.repo: a cross-validation has a model for each fold. Remove the key, and upload "
            "one of them with `pretrainer push`."
        )
    from pretrainer.training.callbacks.hub_uploader import require_writable_repo

    require_writable_repo(hub, resumed)


def upload_best(hub: HubConfig, run: str) -> str | None:
    """Upload the model of `run` if `hub.repo` is set, and return its URL."""
    if hub.repo is None:
        return None
    from pretrainer.training.callbacks.hub_uploader import push_model

    return push_model(hub, RunDir(run))
