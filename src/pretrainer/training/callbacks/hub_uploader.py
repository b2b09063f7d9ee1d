"""Pushing a run's weights to the Hub. A checkpoint's upload may fail without ending the run."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pretrainer.checkpoint import store
from pretrainer.core.console import notice
from pretrainer.core.errors import Outage, PretrainerError
from pretrainer.core.files import temporary_name
from pretrainer.training.config import Config
from pretrainer.training.run_dir.directory import RunDir


class HubUploader:
    """A checkpoint is exported and sent by a process of its own, one at a time."""

    def __init__(self, config: Config, folder: RunDir) -> None:
        self.hub, self.folder, self._trusts = config.hub, folder, config.model.trust_remote_code
        self._running: subprocess.Popen[bytes] | None = None
        self._last = config.train.steps
        self._pinned = folder.path / temporary_name("upload")
        self._failure: str | None = None  # of the last upload of a checkpoint

    def rehearse(self, resumed: bool) -> None:
        """Refuse now a repository that the finished model could not be pushed to."""
        if self.hub.repo is None:
            return
        from pretrainer.model_io.save.push import require_writable

        try:
            require_writable(self.hub.repo, self.hub.private)
        except Outage as error:
            if not resumed:
                raise
            notice(f"Warning: {error} Training goes on, since the upload comes later.")

    def _pin(self, checkpoint: Path) -> Path:
        """Links keep the files, though the checkpoint may be pruned before they are read."""
        if self.folder.remote:
            return checkpoint
        with suppress(OSError):
            return store.link_weights(checkpoint, self._pinned)
        return checkpoint

    def saved(self, step: int) -> None:
        busy = self._running and self._running.poll() is None
        if not self.hub.every_save or busy or step == self._last:  # whose model is pushed anyway
            return
        self.finish(wait=True)
        if self._failure:
            notice(f"Warning: {self._failure}")
            self._failure = None
        words = ["push", str(self._pin(self.folder.checkpoints.path(step))), str(self.hub.repo)]
        words += ["--public"] * (not self.hub.private) + ["--trust-remote-code"] * self._trusts
        quiet = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        try:
            self._step, self._log = step, tempfile.TemporaryFile()  # noqa: SIM115
            self._running = subprocess.Popen(
                [sys.executable, "-m", "pretrainer", *words],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | quiet,
            )
        except OSError as error:
            self._failure = f"Step {step} is saved, but was not uploaded: {error.strerror}."

    def finish(self, wait: bool) -> None:
        running, self._running = self._running, None
        if running:
            if not wait and running.poll() is None:
                running.send_signal(signal.SIGINT)  # so that it removes its export
                with suppress(subprocess.TimeoutExpired):
                    running.wait(10)
                running.kill()
            elif running.wait():
                self._log.seek(0)
                said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                reason = said.removeprefix("Error: ")
                self._failure = f"Step {self._step} is saved, but was not uploaded. {reason}"
            self._log.close()
        shutil.rmtree(self._pinned, ignore_errors=True)

    def require_last_upload(self) -> None:
        """Wait for the upload of a run that stops early, which no later upload makes up for."""
        self.finish(wait=True)
        if self._failure:
            raise PretrainerError(self._failure)

    def push_model(self) -> str | None:
        """Upload the finished model if that is asked for, and return where it went."""
        if self.hub.repo is None:
            return None
        from pretrainer.model_io.save.push import push

        try:
            url = push(str(self.folder.model), self.hub.repo, self.hub.private)["url"]
        except PretrainerError as error:
            raise PretrainerError(
                f"The model is in {self.folder.model}, but was not uploaded. {error} The same "
                "command uploads it without training again."
            ) from None
        notice(f"Uploaded: {url}")
        return url
