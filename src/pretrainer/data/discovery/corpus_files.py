"""The local files of a corpus, and the digest of their content."""

import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pretrainer.core.errors import UserError
from pretrainer.core.files import cache_folder, file_digest, value_digest, write_text
from pretrainer.data.config import Corpus, Format
from pretrainer.media.config import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".arrow": "arrow",
}
CONLL_EXTENSIONS = (".conll", ".bio", ".iob", ".bmes")
ARCHIVE = re.compile(r"\.(tgz|tar(\.(gz|zst|zstd|bz2|xz))?)$", re.I)
REMEMBER_DIGESTS_FROM = 2**24  # bytes
_COMPRESSED = re.compile(r"\.(gz|zst|zstd|bz2|xz)$")
_MARKUP = """adoc asciidoc bib htm html jinja j2 markdown md mdx mediawiki org qmd rmd rst rtx svg
tex texi textile typ xhtml xml"""
_SOURCE_CODE = """asm bash bat c cc cfg cjs clj cmake conf cpp cs css cu cuh cxx d dart diff el elm
erl ex exs f f90 fs glsl go gradle groovy h hcl hh hpp hs ini java jl js jsx kt kts lean less lisp
lua m mjs mk ml mli mm nim nix pas patch php pl pm proto ps1 py pyi pyx r rb rkt rs s sass scala scm
scss sh sol sql sv svelte swift tcl tf toml ts tsx v vb vhd vim vue yaml yml zig zsh"""
_PAGE_SUFFIXES = frozenset(f".{name}" for name in (*_MARKUP.split(), *_SOURCE_CODE.split()))
_PAGE_NAMES = ("makefile", "dockerfile", "cmakelists.txt")
_KEYS_SINCE_VERSION_2 = ("exclude", "ignore_fields", "sheet", "special_tokens", "version")


def suffix_of(name: str) -> str:
    """Return a file's extension in lower case, without that of its compression."""
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]


def is_markup_or_code(name: str) -> bool:
    return suffix_of(name) in _PAGE_SUFFIXES or os.path.basename(name).lower() in _PAGE_NAMES


def file_stamps(path: str | Path) -> tuple[int, ...]:
    """Return what changes whenever a file is written or replaced."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass
class File:
    path: Path
    name: str  # as the user knows it
    format: Format | None  # as its name suggests
    version: int = 2  # of the data rules

    def __post_init__(self) -> None:
        self.stamps = file_stamps(self.path)


@dataclass
class CorpusFiles:
    """The files of one corpus, and what a run does with their records."""

    corpus: Corpus
    files: list[File]
    ignored: list[str] = field(default_factory=list)  # not data
    excluded: list[str] = field(default_factory=list)  # by data.exclude
    other_splits: dict[str, list[str]] = field(default_factory=dict)  # the files of each
    left_out: frozenset[str] = frozenset()  # real paths of held-out files, which a table may name
    split: bool = False  # whether a part of it is held out for validation
    validation: tuple["CorpusFiles", ...] = ()  # corpora whose records must not be trained on
    trained: frozenset[int] = frozenset()  # digests of records that another corpus trains on
    record_digests: dict[str, tuple[set[int], set[int]]] = field(
        default_factory=dict
    )  # kept by layout

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    @cached_property
    def digest(self) -> str:
        """A name for the content and the way it is read, but not for where it lies."""
        reading = self.corpus.reading()
        files: list[object] = [(_content_digest(file), file.format) for file in self.files]
        if self.corpus.version == 1:
            known = {key: x for key, x in reading.items() if key not in _KEYS_SINCE_VERSION_2}
            return value_digest(files, known)
        whole = [is_markup_or_code(file.name) for file in self.files]
        return value_digest(files, whole, reading | {"exclude": None}, self.corpus.split)

    def division_key(self) -> list[object]:
        """Return what else decides which of its records are trained on, for a key in the cache."""
        if self.corpus.version == 1:
            return []
        return [self.split, [other.digest for other in self.validation], sorted(self.trained)]

    def require_unchanged(self) -> None:
        """Call before caching anything under `digest`, which was taken before the reading."""
        for file in self.files:
            if file_stamps(file.path) != file.stamps:
                raise UserError(
                    f"{file.name} changed while it was read. Run again once it is whole."
                )


def _content_digest(file: File) -> str:
    """Hash a file. A large one is hashed again only after the file system saw it change."""
    if file.name.lower().endswith((*IMAGE_EXTENSIONS, *AUDIO_EXTENSIONS)):  # there may be millions
        return value_digest(os.path.abspath(file.name), file.stamps)
    try:
        status = file.path.stat()
        if status.st_size < REMEMBER_DIGESTS_FROM or time.time() - status.st_ctime < 2:
            return file_digest(file.path)
        key = value_digest(str(file.path.resolve()), file_stamps(file.path))
        memo = cache_folder("digests") / key
        if memo.exists() and re.fullmatch(rb"[0-9a-f]{64}", known := memo.read_bytes()):
            return known.decode()
        digest = file_digest(file.path)
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}. Check the file.") from None
    write_text(memo, digest)
    return digest
