"""The manifest of a saved corpus, which lists its parts and the checksum of every file.

A saved corpus is a folder with the manifest and one subfolder, `SHARDS`. In that, the tokenizer
and each tokenized corpus have a folder that is named after its content. A save therefore changes
no file of an earlier one, and takes effect all at once when it writes the manifest.
"""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, parse_versioned, value_digest
from pretrainer.core.run_files import CORPUS_MANIFEST
from pretrainer.data.config import Layout
from pretrainer.engine.task_files import read_bytes, write_versioned_file

FORMAT, VERSION = "corpus", 1
Checksums = dict[str, tuple[int, str]]  # the size and SHA-256 of each file, by its path in SHARDS


class Part(BaseModel):
    """One entry of the `data.train` or `data.valid` that was saved."""

    folder: str
    source: str  # the path that the text came from
    name: str | None = None  # the entry's own, for its metrics
    weight: float | None
    is_examples: bool  # whether it was read with `data.format=examples`
    skip_records: int
    max_records: int | None
    tokens: int  # without the held-out slice
    held_out_tokens: int
    source_files: dict[str, int]  # the number of files that were read, by extension


class Manifest(BaseModel):
    layout: Layout
    objective: str  # the one that it was saved for; others with the same layout can use it too
    tokenizer: str  # the folder
    tokenizer_keys: dict[str, Any]  # the keys that asked for a new tokenizer, such as `vocab_size`
    train: list[Part]
    valid: list[Part]
    files: Checksums

    def files_in(self, folder: str) -> Checksums:
        return {name: x for name, x in self.files.items() if name.startswith(f"{folder}/")}

    def write(self, root: Path) -> None:
        content = self.model_dump(mode="json")
        _write(root, content | {"checksum": value_digest(content)})

    @classmethod
    def read(cls, root: Path) -> Self | None:
        """Return the manifest in `root`, or None if the first save there has not finished."""
        path = root / CORPUS_MANIFEST
        content = parse_versioned(read_bytes(path), path, FORMAT, VERSION)
        if content == {"unfinished": True}:
            return None
        if content.pop("checksum", None) != value_digest(content):
            raise DamagedFile(f"{path} is damaged, or was edited.")
        try:
            manifest = cls.model_validate(content)
        except ValidationError:
            raise DamagedFile(f"{path} is damaged.") from None
        folders = [manifest.tokenizer, *(x.folder for x in (*manifest.train, *manifest.valid))]
        for name in [*manifest.files, *folders]:
            if {"", ".."} & set(name.split("/")) or set(name) & set("\\:"):
                raise UserError(f"{path} names {name}, which is outside it. Save the corpus again.")
        return manifest


def _write(root: Path, content: dict[str, Any]) -> None:
    write_versioned_file(root / CORPUS_MANIFEST, FORMAT, VERSION, content)


def mark_unfinished(root: Path) -> None:
    """Write a manifest that says that the first save to `root` has begun."""
    _write(root, {"unfinished": True})
