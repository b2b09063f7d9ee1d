"""Pushing a run's weights to the Hub. Whatever goes wrong there, training goes on."""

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
from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import PARTIAL
from pretrainer.training.config import Config
from pretrainer.training.folder import RunFolder


class Uploader:
    """A checkpoint is exported and sent by a process of its own, one at a time."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.hub, self.folder, self._trusts = config.hub, folder, config.model.trust_remote_code
        self._running: subprocess.Popen[bytes] | None = None
        self._last = config.train.steps
        self._pinned = folder.path / f"{PARTIAL}upload"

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
            notice(f"Warning: step {step} was not uploaded: {error.strerror}.")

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
                notice(
                    f"Warning: step {self._step} was not uploaded. {said.removeprefix('Error: ')}"
                )
            self._log.close()
        shutil.rmtree(self._pinned, ignore_errors=True)

    def push_model(self) -> str | None:
        """Return where the finished model went, if it did."""
        if self.hub.repo is None:
            return None
        from pretrainer.hf.push import push

        try:
            url = push(str(self.folder.model), self.hub.repo, self.hub.private)["url"]
        except (PretrainerError, OSError) as error:
            notice(f"Warning: the model was not uploaded. {error}")
            return None
        notice(f"Uploaded: {url}")
        return url
