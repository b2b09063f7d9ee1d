"""The table of file formats, and what a file's name says about its format.

To add a format, add its name to `data.config.Format`, an entry to `FORMATS`, and a module that
parses it. `json.py` is the example to copy. The module defines:

- `read_texts(source, file_format, reading, skips, record_filter, with_fields)`, which yields a
  `Record` or a `SkippedRecord` for each document. Without `with_fields`, it may omit the fields;
- if the format `has_records`, `read_records(source, file_format, reading, skips, text_field,
  list_fields)`, which yields (line or row number, dict) for all other objectives.

`source` is a `ByteSource` for a binary format, and otherwise a `TextSource`.
"""

import importlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Final, NamedTuple

from pretrainer.core import storage
from pretrainer.core.errors import UserError, first_line
from pretrainer.data.config import Format
from pretrainer.data.io import remote_stream
from pretrainer.engine.task_files import input_file


class FileFormat(NamedTuple):
    """The extensions of a file format, and the module that parses it."""

    extensions: tuple[str, ...]
    module: str  # in `pretrainer.data.io`; imported on first use, since pyarrow is slow to import
    has_records: bool = False  # it stores named fields; other formats are read as delimited tables
    is_binary: bool = False

    def parser(self) -> ModuleType:
        return importlib.import_module(f"pretrainer.data.io.{self.module}")


FORMATS: dict[Format, FileFormat] = {
    "text": FileFormat((".txt", ".text", ".md", ".rst", ".raw"), "plain_text"),
    "jsonl": FileFormat((".jsonl", ".ndjson"), "json", has_records=True),
    "parquet": FileFormat((".parquet", ".pq"), "parquet", has_records=True, is_binary=True),
    "json": FileFormat((".json",), "json", has_records=True),
    "csv": FileFormat((".csv",), "csv"),
    "tsv": FileFormat((".tsv",), "csv"),
    "xlsx": FileFormat((".xlsx",), "csv"),  # `xlsx.Sheet` presents a workbook as CSV text
    "arrow": FileFormat((".arrow",), "parquet", has_records=True, is_binary=True),
    "examples": FileFormat((), "plain_text"),  # for training, `PretokenizedReader` reads these
}
FORMAT_BY_EXTENSION = {
    extension: name for name, entry in FORMATS.items() for extension in entry.extensions
}
# The formats whose metadata may hold the class names from `datasets`.
ARROW_FORMATS: Final = ("parquet", "arrow")
CONLL_EXTENSIONS = (".conll", ".bio", ".iob", ".bmes")
ARCHIVE = re.compile(r"\.(tgz|tar(\.(gz|zst|zstd|bz2|xz))?)$", re.I)
_COMPRESSION_SUFFIXES = ("gz", "zst", "zstd", "bz2", "xz")
_MARKUP = """adoc asciidoc bib htm html jinja j2 markdown md mdx mediawiki org qmd rmd rst rtx svg
tex texi textile typ xhtml xml"""
_SOURCE_CODE = """asm bash bat c cc cfg cjs clj cmake conf cpp cs css cu cuh cxx d dart diff el elm
erl ex exs f f90 fs glsl go gradle groovy h hcl hh hpp hs ini java jl js jsx kt kts lean less lisp
lua m mjs mk ml mli mm nim nix pas patch php pl pm proto ps1 py pyi pyx r rb rkt rs s sass scala scm
scss sh sol sql sv svelte swift tcl tf toml ts tsx v vb vhd vim vue yaml yml zig zsh"""
_MARKUP_OR_CODE = frozenset(f".{name}" for name in (*_MARKUP.split(), *_SOURCE_CODE.split()))
_CODE_FILE_NAMES = ("makefile", "dockerfile", "cmakelists.txt")


def _base_name(name: str) -> str:
    return name.rpartition("/")[2].rpartition(os.sep)[2].lower()


def extension_of(name: str) -> str:
    """Return a file's extension in lower case, ignoring a compression suffix such as `.gz`."""
    # This runs several times for each file of a corpus, and `os.path.splitext` is slow.
    stem, _, extension = _base_name(name).rpartition(".")
    if extension in _COMPRESSION_SUFFIXES:
        stem, _, extension = stem.rpartition(".")
    return f".{extension}" if stem.strip(".") else ""


def is_markup_or_code(name: str) -> bool:
    return _base_name(name) in _CODE_FILE_NAMES or extension_of(name) in _MARKUP_OR_CODE


def signature_of(status: os.stat_result) -> tuple[int, ...]:
    """Return (inode, size, mtime, ctime), which changes whenever a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stat_signature(path: str | Path) -> tuple[int, ...]:
    return signature_of(os.stat(path))


def remote_signature(info: Mapping[str, Any]) -> tuple[str, int]:
    """Return (ETag, size) from fsspec's description of an object. The ETag may be empty."""
    tags = (str(value) for key, value in info.items() if key.lower() == "etag" and value)
    return next(tags, "").strip('"'), info["size"]


class ReadFailure(UserError):
    """A disk or an object store failed to give a file's bytes, whatever the file holds."""


class FileChanged(ReadFailure):
    """A file is no longer what it was when it was listed."""

    @classmethod
    def of(cls, file: "File") -> "FileChanged":
        return cls(f"{file.name} changed while it was read. Run again once it is whole.")


@dataclass
class File:
    """One data file, on a disk or on an object store. It can be sent to a task."""

    path: Path  # a `UPath` if the file is on an object store
    name: str  # the path or URL to show in messages
    format: Format | None  # the format that the name suggests
    version: int = 2  # `data.version`
    signature: tuple[Any, ...] = ()  # its `stat_signature` or `remote_signature` when it was listed
    digest: str | None = None  # its `content_digest`, once that is known

    def __post_init__(self) -> None:
        self.signature = self.signature or self._current_signature()

    @property
    def size(self) -> int:
        return self.signature[1]

    @property
    def is_remote(self) -> bool:
        return isinstance(self.signature[0], str)  # an ETag, where a local file has its inode

    def _current_signature(self) -> tuple[Any, ...]:
        if not storage.is_remote(self.path):
            return stat_signature(self.path)
        path: Any = self.path
        return remote_signature(storage.retry_remote(path, partial(path.fs.info, path.path)))

    def read_failure(self, error: OSError) -> ReadFailure:
        reason = error.strerror or first_line(error)
        return ReadFailure(f"Cannot read {self.name}: {reason}. Check the file.")

    def require_unchanged(self) -> None:
        """Raise `FileChanged` if the file has been written since it was listed."""
        try:
            current = self._current_signature()
        except FileNotFoundError:
            raise FileChanged.of(self) from None
        except OSError as error:
            raise self.read_failure(error) from None
        # A mounted bucket gives a file another inode on each machine.
        start = 0 if self.is_remote else 1
        if current[start:] != self.signature[start:]:
            raise FileChanged.of(self)

    def _read_remote_block(self, number: int) -> bytes:
        start = number * remote_stream.BLOCK_BYTES
        end = min(self.size, start + remote_stream.BLOCK_BYTES)
        path: Any = self.path
        try:
            block = storage.retry_remote(
                path, partial(path.fs.cat_file, path.path, start=start, end=end)
            )
        except OSError as error:
            self.require_unchanged()
            raise self.read_failure(error) from None
        if len(block) != end - start:
            raise FileChanged.of(self)
        return block

    def opener(self) -> Callable[[], io.BufferedReader]:
        """Return a function that opens the file. A remote file's streams share what they fetch."""
        if not self.is_remote:
            return lambda: self.path.open("rb")
        read_block = lru_cache(remote_stream.CACHED_BLOCKS)(self._read_remote_block)
        return lambda: io.BufferedReader(remote_stream.BlockStream(read_block, self.size))

    def open(self) -> io.BufferedReader:
        """Open the file's bytes as a seekable stream."""
        return self.opener()()

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """Yield a local path with the file's content. A downloaded copy is deleted afterwards."""
        with ExitStack() as stack:
            try:
                path = stack.enter_context(input_file(self.path))
            except OSError as error:
                raise self.read_failure(error) from None
            yield path
