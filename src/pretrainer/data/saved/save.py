"""Writes a saved corpus: first the files that are missing, then the manifest."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    PARTIAL,
    DamagedFile,
    atomic,
    file_digest,
    locked,
    remove_partial,
    value_digest,
    writable_folder,
)
from pretrainer.core.run_files import CORPUS_MANIFEST, CORPUS_SHARDS
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import require_present
from pretrainer.data.saved.local_files import ALWAYS_HASHED, FileChecker, for_each_file
from pretrainer.data.saved.manifest import Checksums, Manifest, mark_unfinished
from pretrainer.engine.task_files import remove_tree, require_writable
from pretrainer.tokenization.processor import Processor


def require_own_folder(root: Path) -> None:
    """Raise an error unless `root` is new, empty, or holds a saved corpus."""
    try:
        if storage.is_file(root):
            raise UserError(f"--save: {root} is a file. Name a new or empty folder.")
        names = storage.list_names(root)
    except OSError as error:
        raise UserError(f"--save: cannot use {root}: {error.strerror}. Name another.") from None
    others = [
        x for x in names if not x.startswith(PARTIAL) and x not in ("lost+found", ".DS_Store")
    ]
    if others and not {CORPUS_MANIFEST, CORPUS_SHARDS} & set(names):
        raise UserError(
            f"--save: {root} holds other files, such as {others[0]}. Name a new or empty folder, "
            "or a corpus that was saved before."
        )
    require_writable(root, "--save")


def require_replaceable(root: Path, sources: Collection[str]) -> None:
    """Refuse to replace a corpus that holds the only copy of text which is not among `sources`."""
    with suppress(DamagedFile, FileNotFoundError):
        earlier = Manifest.read(root)
        for part in (*earlier.train, *earlier.valid) if earlier else ():
            if part.source in sources:
                continue
            try:
                require_present(Corpus(path=part.source), "--save")
            except UserError:
                raise UserError(
                    f"--save: {root} holds the tokens of {part.source}, which is not found, so "
                    "they would be lost. Name a new folder, or delete this one."
                ) from None


class CorpusWriter:
    """Adds folders to the corpus at `root`. An earlier corpus there stays whole until `commit`."""

    def __init__(self, root: Path, checker: FileChecker) -> None:
        self.root, self.shards, self._checker = root, root / CORPUS_SHARDS, checker
        self.files: Checksums = {}
        self._earlier: Manifest | None = None
        with suppress(DamagedFile, FileNotFoundError):
            self._earlier = Manifest.read(root)
        if self._earlier is None:
            mark_unfinished(root)
        self._remote_sizes = _remote_sizes(self.shards) if storage.is_remote(root) else {}

    def _is_whole(self, name: str, size: int, sha256: str) -> bool:
        """Return whether the corpus has this file. A large remote one is judged by its size."""
        path = self.shards / name
        if not storage.is_remote(path):
            return self._checker.problem(path, size, sha256) is None
        if self._remote_sizes.get(name) != size:
            return False
        return size > ALWAYS_HASHED or storage.sha256(path, size) == sha256

    def keep(self, folder: str) -> bool:
        """Keep `folder` of the earlier corpus if it is there and whole. Return whether it is."""
        files = self._earlier.files_in(folder) if self._earlier else {}
        if not files or not all(storage.in_parallel(lambda x: self._is_whole(x, *files[x]), files)):
            return False
        self.files |= files
        return True

    def _copy_file(self, source: Path, name: str) -> None:
        size, sha256 = source.stat().st_size, file_digest(source)
        self.files[name] = size, sha256
        target = self.shards / name
        if self._is_whole(name, size, sha256):
            return
        if storage.is_remote(target):
            storage.upload(source, target)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as temporary:
            shutil.copyfile(source, temporary)
        self._checker.remember(target, sha256)

    def copy(self, source: Path, folder: str) -> None:
        """Copy the files of the local folder `source` that the corpus's `folder` does not have."""
        if self.keep(folder):
            return
        files = {
            f"{folder}/{name}": path
            for name, path in storage.list_files(source).items()
            if not path.name.startswith(".")
        }
        sizes = {name: path.stat().st_size for name, path in files.items()}
        for_each_file(f"Saving {self.root}", sizes, lambda x: self._copy_file(files[x], x))

    def add_tokenizer(self, processor: Processor) -> str:
        """Store the processor's files, and return the name of their folder."""
        folder = f"tokenizer-{value_digest({name: x.hex() for name, x in processor.files.items()})}"
        with tempfile.TemporaryDirectory() as temporary:
            processor.save(Path(temporary))
            self.copy(Path(temporary), folder)
        return folder

    def commit(self, **description: Any) -> None:
        """Write the manifest with these fields, and then delete the files that it does not list."""
        manifest = Manifest(**description, files={})
        folders = {manifest.tokenizer, *(x.folder for x in (*manifest.train, *manifest.valid))}
        manifest.files = {
            x: self.files[x] for x in sorted(self.files) if x.split("/")[0] in folders
        }
        manifest.write(self.root)
        for name in storage.list_names(self.shards):
            if name not in folders and storage.is_folder(self.shards / name):
                remove_tree(self.shards / name)
        if not storage.is_remote(self.root):
            remove_partial(self.root, CORPUS_MANIFEST)
            for folder in folders:
                for leftover in list((self.shards / folder).rglob(f"{PARTIAL}*")):
                    leftover.unlink()


def _remote_sizes(folder: Any) -> dict[str, int]:
    """Return the size of every file below a remote folder, from one listing."""
    found = storage.retry_remote(folder, partial(folder.fs.find, folder.path, detail=True))
    return {path.removeprefix(folder.path).lstrip("/"): x["size"] for path, x in found.items()}


@contextmanager
def open_writer(root: Path) -> Iterator[CorpusWriter]:
    """Yield a writer for the corpus at `root`, which no other process on this machine then has."""
    if not storage.is_remote(root):
        writable_folder(root, "Give --save a folder that you can write to.")
    checker = FileChecker(root / CORPUS_SHARDS)
    busy = f"--save: another process is saving to {root}. Wait for it, or name another folder."
    with locked(checker.cache / "saving.lock", busy, wait=False):
        yield CorpusWriter(root, checker)
