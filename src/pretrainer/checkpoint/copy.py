"""Copies a checkpoint into another run, between disks and object stores."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, file_digest, link_or_copy
from pretrainer.parallel.comm import Comm


def _fetch(source: Any, target: Path, entry: store.Entry, link: bool) -> None:
    """Copy one file to a local path, and check it against its manifest entry."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if storage.is_remote(source):
            storage.retry_remote(source, partial(source.fs.get_file, source.path, str(target)))
        elif link:
            return link_or_copy(source, target)
        else:
            shutil.copyfile(source, target)
    except FileNotFoundError:
        raise DamagedFile(f"{source} is missing.") from None
    if file_digest(target) != entry["sha256"]:
        raise DamagedFile(f"{source} does not match its recorded size and checksum.")


def copy_checkpoint(
    source: Path,
    target: store.Checkpoints,
    step: int,
    comm: Comm,
    rewrite: Callable[[Path], None] | None = None,
    link: bool = False,
) -> None:
    """Publish a verified copy of `source` as the checkpoint of `step`. The ranks share the files.

    Rank 0 calls `rewrite` with a folder, to write the copy's own run.json and state.json. `link`
    hard-links local files, which is for a source that was just verified and will be deleted.
    """
    entries = store.read_entries(source, comm)
    if any(PurePosixPath(name).is_absolute() or ".." in name.split("/") for name in entries):
        raise DamagedFile(f"{source / store.MANIFEST} lists a file outside of its folder.")
    names = [name for name in entries if not (rewrite and name in (store.RUN, store.STATE))]
    own = names[comm.rank :: comm.size]

    def write(folder: Path) -> dict[str, store.Entry]:
        def fetch(name: str) -> None:
            _fetch(
                store.locate_file(source, name, entries[name]), folder / name, entries[name], link
            )

        storage.in_parallel(fetch, own)
        if rewrite and comm.is_main:
            rewrite(folder)
        return {
            name: {key: value for key, value in entries[name].items() if key != "shared"}
            for name in own
        }

    try:
        target.save(step, write, sys.maxsize, comm)  # which prunes nothing
    except UserError as error:  # `save` raises a rank's DamagedFile as this, on all ranks
        raise DamagedFile(str(error)) from None
