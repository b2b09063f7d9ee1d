"""What the run folder holds from an earlier command, which decides whether a run resumes."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.secrets import without_url_secrets
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.inputs.validation_digests import describe_validation
from pretrainer.training.run_dir.manifest import RunManifest, describe_data

if TYPE_CHECKING:
    from pretrainer.training.planning.resolved_run import ResolvedRun


def _is_copy(manifest: RunManifest, config: Config, home: Path) -> bool:
    """Return whether the run in `home` is a copy of another run, rather than one that was moved.

    A copy gets a new id, so that experiment trackers keep the two apart.
    """
    old_out = manifest.config["out"]
    if storage.is_remote(old_out) or storage.is_remote(home):
        return old_out.rstrip("/") != without_url_secrets(str(config.out)).rstrip("/")
    if os.path.realpath(old_out) == os.path.realpath(home):
        return False
    with suppress(UserError, OSError):
        if store.read_run_json(Path(old_out))["id"] == manifest.id:
            return not os.path.samefile(old_out, home)  # one disk may be mounted twice
    return not manifest.same_budget(config)  # the original may be on another machine


@dataclass(frozen=True)
class PreviousRun:
    """The run that an earlier command left in the folder. A new folder has no manifest."""

    manifest: RunManifest | None
    step: int  # of the newest intact checkpoint, or 0 if there is none
    checkpoint: Path  # the folder of that checkpoint
    borrowed: bool = False  # whether that is a new branch's copy of its parent's, not yet its own

    @property
    def resumes(self) -> bool:
        """Whether training continues from a checkpoint."""
        return self.step > 0

    def pin(self, config: Config) -> Config:
        """On a resume, give `config` the data version and Hub commit that the run began with."""
        if not (self.resumes and self.manifest):
            return config
        data = config.data.replace(version=self.manifest.config["data"]["version"])
        return self.manifest.pin_base_model(config.replace(data=data))

    def restart_if_unsaved(self, config: Config, data: PreparedData) -> Self:
        """Discard an earlier run that saved no checkpoint, unless it is this very run.

        Nothing is lost by starting again. If the config and the data are unchanged, the manifest
        is kept, so that a budget in minutes keeps the number of steps that it was timed at.
        """
        manifest = self.manifest
        if self.resumes or manifest is None:
            return self
        notice(f"The earlier run in {config.out} saved no checkpoint. Starting from step 0.")
        same_config = manifest.same_budget(config) and not manifest.differences(config)
        if same_config and manifest.data == describe_data(data):
            return self
        return replace(self, manifest=None)

    def next_manifest(
        self, config: Config, run: "ResolvedRun", data: PreparedData, home: Path
    ) -> RunManifest:
        """Return the manifest for this command. `config` is the config as the user gave it."""
        run_id = os.urandom(8).hex()
        requested = config
        base_step = None
        if old := self.manifest:
            if not _is_copy(old, config, home):
                run_id = old.id
            # Keep the first command's config, so that the first command can still resume the run.
            requested = Config.parse(old.requested)
            if not old.same_budget(config):
                budget = dict.fromkeys(BUDGETS) | config.train.budget
                requested = requested.replace(train=requested.train.replace(**budget))
            base_step = old.base_step
        # `stop_at` and `extend` belong to one command, not to the run.
        stored = run.config.replace(train=run.config.train.replace(stop_at=None, extend=False))
        return RunManifest(
            id=run_id,
            requested=requested.plain(),
            config=stored.plain(),
            architecture=run.arch,
            data=describe_data(data),
            validation=describe_validation(config, data),
            device=run.device_label,
            matmul=run.backends.matmul,
            native=run.backends.native,
            checkpointed=self.resumes and not self.borrowed,
            base_step=data.base.training.get("step") if data.base else base_step,
            timeline=run.timeline,
            lr_phases=run.plan.lr_phases,
            ancestors=old.ancestors if old else (),
        )
