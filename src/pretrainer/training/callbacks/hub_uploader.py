"""Uploads a run's checkpoints and its finished model to the Hugging Face Hub."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from pretrainer.checkpoint import store
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import Outage, PretrainerError
from pretrainer.core.files import temporary_name
from pretrainer.model_io.config import HubConfig
from pretrainer.training.callbacks.base import BuiltinCallback, RunContext
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.trainer import Trainer


def require_writable_repo(hub: HubConfig, resumed: bool) -> None:
    """Raise now if the finished model could not be pushed. An outage does not stop a resume."""
    if hub.repo is None:
        return
    from pretrainer.model_io.save.push import require_writable

    try:
        require_writable(hub.repo, hub.private)
    except Outage as error:
        if not resumed:
            raise
        warn(f"{error} Training goes on, since the upload comes later.")


def push_model(hub: HubConfig, run_dir: RunDir) -> str | None:
    """Upload the finished model if `hub.repo` is set, and return its URL."""
    if hub.repo is None:
        return None
    from pretrainer.model_io.save.push import push

    try:
        url = push(str(run_dir.model), hub.repo, hub.private)["url"]
    except PretrainerError as error:
        raise PretrainerError(
            f"The model is in {run_dir.model}, but was not uploaded. {error} The same "
            "command uploads it without training again."
        ) from None
    notice(f"Uploaded: {url}")
    return url


class HubUploader(BuiltinCallback):
    """Under `hub.every_save`, exports and uploads checkpoints in a subprocess, one at a time.

    A failed upload gives a warning, and does not end the run.
    """

    def __init__(self, run: ResolvedRun, run_dir: RunDir, cleanup: ExitStack) -> None:
        self._run = run
        self._run_dir = run_dir
        self._process: subprocess.Popen[bytes] | None = None
        self._links = run_dir.path / temporary_name("upload")
        self._failure: str | None = None  # the message of the last upload, if it failed
        cleanup.callback(self._end_upload, wait=False)

    def _link(self, checkpoint: Path) -> Path:
        """Hard-link the weights, since the checkpoint may be pruned before they are read."""
        if not self._run_dir.remote:
            with suppress(OSError):
                return store.link_weights(checkpoint, self._links)
        return checkpoint

    def on_checkpoint(self, run: RunContext, step: int, path: Path) -> None:
        hub = run.config.hub
        busy = self._process and self._process.poll() is None
        is_last = step == self._run.steps  # `push_model` uploads that step
        if run.rank > 0 or not hub.every_save or busy or is_last:
            return
        self._end_upload(wait=True)
        if self._failure:
            warn(f"{self._failure}")
            self._failure = None
        command = [sys.executable, "-m", "pretrainer", "push", str(self._link(path)), str(hub.repo)]
        if not hub.private:
            command.append("--public")
        if run.config.model.trust_remote_code:
            command.append("--trust-remote-code")
        env = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._step = step
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, env=env
            )
        except OSError as error:
            self._failure = f"Step {step} is saved, but was not uploaded: {error.strerror}."

    def on_pause(self, trainer: Trainer) -> None:
        """Wait for the last upload and raise if it fails, since no later one will replace it."""
        with trainer.comm.extend_timeout():
            self._end_upload(wait=True)
            if self._failure:
                raise PretrainerError(self._failure)

    def _end_upload(self, wait: bool) -> None:
        process, self._process = self._process, None
        if process:
            if not wait and process.poll() is None:
                process.send_signal(signal.SIGINT)  # so that it removes its temporary export
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
            elif process.wait():
                self._log.seek(0)
                last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                reason = last_line.removeprefix("Error: ")
                self._failure = f"Step {self._step} is saved, but was not uploaded. {reason}"
            self._log.close()
        shutil.rmtree(self._links, ignore_errors=True)
