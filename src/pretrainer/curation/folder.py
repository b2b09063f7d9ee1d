"""The output folder: its lock, its manifest, and what may be replaced in it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    PARTIAL,
    DamagedFile,
    cache_folder,
    locked,
    read_versioned,
    value_digest,
    writable_folder,
)
from pretrainer.core.run_files import LEASE, LOCK
from pretrainer.curation.fields import valid_text
from pretrainer.data.discovery import curated
from pretrainer.engine import task_files
from pretrainer.training.run_dir.lease import Lease, holder_id

# A digest of the settings and of the input files' timestamps. It is not in the manifest, so that
# copies of the same input give the same manifest.
FINGERPRINT = ".fingerprint"
SCAN_PREFIX = "scan-"  # of the folders in `.work` that hold the results of the first pass
_OUTPUT_FILE = re.compile(rf"\d{{5,}}\.parquet|{re.escape(PARTIAL)}.*")


class OutputFolder:
    """The folder that `out` names, on a disk or an object store."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = task_files.absolute(storage.locate(name))
        self.kept, self.removed = self.path / curated.KEPT, self.path / curated.REMOVED
        self.manifest = self.path / curated.MANIFEST
        self.work = self.path / curated.WORK
        self.stage_work = self.work / "stages"  # what the stages store for the workers
        self._lease: Lease | None = None

    def contains(self, path: Path) -> bool:
        if storage.is_remote(path) or storage.is_remote(self.path):
            return f"{path}/".startswith(f"{self.path}/")
        return path.resolve().is_relative_to(self.path.resolve())

    def require_ours(self) -> None:
        """Raise an error unless the folder is new, empty, or the output of an earlier job."""
        if not storage.is_remote(self.path) and self.path.is_file():
            raise UserError(f"out: {self.name} is a file. Name a new or empty folder.")
        task_files.require_writable(self.path, "out")
        names = storage.list_names(self.path)
        others = [x for x in names if x not in (LOCK, LEASE) and not x.startswith(PARTIAL)]
        if others and not self._read_manifest():
            raise UserError(
                f"out: {self.name} already holds other files, such as {others[0]}. Name a new or "
                "empty folder."
            )

    def _read_manifest(self) -> dict[str, Any] | None:
        try:
            return read_versioned(self.manifest, curated.FORMAT, curated.VERSION)
        except DamagedFile:
            return None

    def _write_manifest(self, content: Mapping[str, Any]) -> None:
        if self._lease:
            self._lease.require()
        task_files.write_versioned_file(self.manifest, curated.FORMAT, curated.VERSION, content)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder against other jobs, and mark a new one as ours."""
        busy = f"{self.name} is in use by another job. Wait for it, stop it, or name a new `out`."
        with ExitStack() as cleanup:
            if storage.is_remote(self.path):
                local = cache_folder("runs") / value_digest(str(self.path))
                cleanup.enter_context(locked(local.with_suffix(".lock"), busy, wait=False))
                self._lease = Lease(self.path, holder_id(local.with_suffix(".seat")))
                cleanup.enter_context(self._lease.held())
            else:
                writable_folder(self.path, "Set `out` to a folder that you can write to.")
                cleanup.enter_context(locked(self.path / LOCK, busy, wait=False))
            if is_new := not self._read_manifest():
                self._write_manifest({"finished": False})
            try:
                yield
            except UserError:
                if not self._has_progress():
                    task_files.remove_tree(self.work)
                    if is_new:  # `train` would refuse a corpus folder that holds this one
                        storage.remove_file(self.manifest)
                raise

    def _has_progress(self) -> bool:
        scans = (x for x in storage.list_names(self.work) if x.startswith(SCAN_PREFIX))
        return any(storage.list_names(self.work / name) for name in scans)

    def finished_result(self, fingerprint: str) -> dict[str, Any] | None:
        """Return the stored result, if a job with this fingerprint has finished and is whole."""
        manifest = self._read_manifest()
        if not manifest or not manifest["finished"]:
            return None
        expected = {curated.FILE_LIST, curated.REPORT, FINGERPRINT}
        if not expected <= set(storage.list_names(self.path)):
            return None
        if task_files.read_bytes(self.path / FINGERPRINT) != fingerprint.encode():
            return None
        counts = [len(self._output_files(folder)) for folder in (self.kept, self.removed)]
        is_whole = counts == [manifest["kept_files"], manifest["removed_files"]]
        return manifest["result"] if is_whole else None

    def require_replaceable(self, inputs: Collection[str]) -> None:
        """Refuse to replace finished output that holds documents from files other than `inputs`."""
        manifest = self._read_manifest()
        if not manifest or not manifest["finished"]:
            return
        names = set(map(valid_text, inputs))
        file_list = self.path / curated.FILE_LIST
        if not storage.is_file(file_list):
            raise UserError(f"out: {file_list} is missing. Name a new folder, or delete this one.")
        for entry in map(json.loads, task_files.read_bytes(file_list).splitlines()):
            if entry["status"] == "read" and entry["file"] not in names:
                raise UserError(
                    f"out: {self.name} holds documents from {entry['file']}, which is not among "
                    "this job's files, so they would be lost. Name a new folder, or delete it."
                )
        notice(f"Curating again. The new result will replace the one in {self.name}.")

    def _output_files(self, folder: Path) -> list[str]:
        return [name for name in storage.list_names(folder) if _OUTPUT_FILE.fullmatch(name)]

    def start_writing(self, work: Path, still_needed: Collection[Path]) -> None:
        """Delete earlier output, unless it belongs to the interrupted job that kept `work`."""
        needed = {work.name, *(path.name for path in still_needed)}
        for name in set(storage.list_names(self.work)) - needed:
            task_files.remove_tree(self.work / name)
        self._write_manifest({"finished": False})
        if storage.is_file(work / "started"):
            return
        task_files.remove_tree(work)
        old = [x / name for x in (self.kept, self.removed) for name in self._output_files(x)]
        storage.in_parallel(storage.remove_file, [*old, self.path / curated.REPORT])
        task_files.write_bytes(work / "started", b"")

    def write_file_list(self, entries: Iterable[Mapping[str, Any]]) -> None:
        with (
            task_files.output_file(self.path / curated.FILE_LIST) as local,
            local.open("wb") as file,
        ):
            for entry in entries:
                file.write(json.dumps(entry, ensure_ascii=False).encode() + b"\n")

    def keep_classifier(self, trained: Path) -> None:
        for name, path in storage.list_files(trained).items():
            task_files.write_bytes(
                self.path / curated.CLASSIFIER / name, task_files.read_bytes(path)
            )

    def finish(self, fingerprint: str, content: Mapping[str, Any]) -> None:
        """Mark the output as complete, after deleting what killed workers have left."""
        for folder in (self.path, self.kept, self.removed):
            for name in storage.list_names(folder):
                if name.startswith(PARTIAL):
                    storage.remove_file(folder / name)
        task_files.write_bytes(self.path / FINGERPRINT, fingerprint.encode())
        counts = {
            "kept_files": len(self._output_files(self.kept)),
            "removed_files": len(self._output_files(self.removed)),
        }
        self._write_manifest({"finished": True, **counts, **content})
