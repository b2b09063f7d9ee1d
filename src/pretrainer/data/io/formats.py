"""The table of file formats, and what a file's name says about its format.

To add a format, add its name to `data.config.Format`, an entry to `FORMATS`, and a module that
parses it. `json.py` is the example to copy. The module defines:

- `read_texts(source, file_format, reading, skips, record_filter)`, which yields (line or row
  number, text) for objectives that read documents;
- if the format `has_records`, `read_records(source, file_format, reading, skips, text_field,
  list_fields)`, which yields (line or row number, dict) for all other objectives.

`source` is a `ByteSource` for a binary format, and otherwise a `TextSource`.
"""

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Final, NamedTuple

from pretrainer.data.config import Format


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
_COMPRESSED = re.compile(r"\.(gz|zst|zstd|bz2|xz)$")
_MARKUP = """adoc asciidoc bib htm html jinja j2 markdown md mdx mediawiki org qmd rmd rst rtx svg
tex texi textile typ xhtml xml"""
_SOURCE_CODE = """asm bash bat c cc cfg cjs clj cmake conf cpp cs css cu cuh cxx d dart diff el elm
erl ex exs f f90 fs glsl go gradle groovy h hcl hh hpp hs ini java jl js jsx kt kts lean less lisp
lua m mjs mk ml mli mm nim nix pas patch php pl pm proto ps1 py pyi pyx r rb rkt rs s sass scala scm
scss sh sol sql sv svelte swift tcl tf toml ts tsx v vb vhd vim vue yaml yml zig zsh"""
_MARKUP_OR_CODE = frozenset(f".{name}" for name in (*_MARKUP.split(), *_SOURCE_CODE.split()))
_CODE_FILE_NAMES = ("makefile", "dockerfile", "cmakelists.txt")


def extension_of(name: str) -> str:
    """Return a file's extension in lower case, ignoring a compression suffix such as `.gz`."""
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]


def is_markup_or_code(name: str) -> bool:
    is_build_file = os.path.basename(name).lower() in _CODE_FILE_NAMES
    return is_build_file or extension_of(name) in _MARKUP_OR_CODE


def stat_signature(path: str | Path) -> tuple[int, ...]:
    """Return (inode, size, mtime, ctime), which changes whenever a file is written or replaced."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass
class File:
    """One local data file, which may be the downloaded copy of a remote file."""

    path: Path
    name: str  # the path or URL to show in messages
    format: Format | None  # the format that the name suggests
    version: int = 2  # `data.version`

    def __post_init__(self) -> None:
        self.signature = stat_signature(self.path)

    @property
    def size(self) -> int:
        return self.signature[1]
