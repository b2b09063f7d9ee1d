"""From a file, folder, glob, URL or dataset name to local files, and their content's digest."""

import glob
import json
import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pretrainer.core.errors import UserError, first_line, missing_extra, suggest
from pretrainer.core.files import cache_folder, file_digest, user_path, value_digest, write_text
from pretrainer.core.storage import is_marker
from pretrainer.data.config import MEDIA, Corpus, Format, Layout
from pretrainer.data.download import download_file, download_url
from pretrainer.media.config import AUDIO_ENDINGS, IMAGE_ENDINGS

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
CONLL_ENDINGS = (".conll", ".bio", ".iob", ".bmes")
_COMPRESSED = re.compile(r"\.(gz|zst|zstd|bz2|xz)$")
ARCHIVE = re.compile(r"\.(tgz|tar(\.(gz|zst|zstd|bz2|xz))?)$", re.I)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|state)\.json", re.I)
_DATASET = re.compile(r"hf://(?:datasets/)?((?:[\w.-]+/)?[\w.-]+)(?::([^/]+))?/?")
REMEMBER_DIGESTS_FROM = 2**24  # bytes


def _stamps(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass
class File:
    path: Path
    name: str  # as the user knows it
    format: Format | None  # as its name suggests

    def __post_init__(self) -> None:
        self.stamps = _stamps(self.path)


@dataclass
class Located:
    corpus: Corpus
    files: list[File]
    ignored: list[str] = field(default_factory=list)
    left_out: frozenset[str] = frozenset()  # real paths of held-out files, which a table may name
    split: bool = False  # whether a part of it is held out for validation
    validation: tuple["Located", ...] = ()  # corpora whose records must not be trained on

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    @cached_property
    def digest(self) -> str:
        """A name for the content and the way it is read, but not for where it lies."""
        files = [(_content_digest(file), file.format) for file in self.files]
        return value_digest(files, self.corpus.reading())

    def require_unchanged(self) -> None:
        """Call before caching anything under `digest`, which was taken before the reading."""
        for file in self.files:
            if _stamps(file.path) != file.stamps:
                raise UserError(
                    f"{file.name} changed while it was read. Run again once it is whole."
                )


def _format_by_name(name: str) -> Format | None:
    return SUFFIXES.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1])


def _content_digest(file: File) -> str:
    """Hash a file. A large one is hashed again only after the file system saw it change."""
    if file.name.lower().endswith((*IMAGE_ENDINGS, *AUDIO_ENDINGS)):  # there may be millions
        return value_digest(os.path.abspath(file.name), file.stamps[1:3])
    try:
        status = file.path.stat()
        if status.st_size < REMEMBER_DIGESTS_FROM or time.time() - status.st_ctime < 2:
            return file_digest(file.path)
        memo = cache_folder("digests") / value_digest(str(file.path.resolve()), _stamps(file.path))
        if memo.exists():
            return memo.read_text()
        digest = file_digest(file.path)
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}. Check the file.") from None
    write_text(memo, digest)
    return digest


def _is_data(name: str, corpus: Corpus, layout: Layout) -> bool:
    """Say whether a file found in a folder, and not named by the user, is part of the corpus."""
    if _ABOUT_THE_DATA.fullmatch(os.path.basename(name)):
        return False
    if layout in MEDIA and (name.lower().endswith(MEDIA[layout].endings) or ARCHIVE.search(name)):
        return True
    if layout == "tags" and name.lower().endswith(CONLL_ENDINGS):
        return True
    return corpus.format != "auto" or _format_by_name(name) is not None


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check the folder.")

    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        ours = "pretrainer.json" in names or {"run.json", "config.yaml"} <= set(names)
        if (real := os.path.realpath(parent)) in seen or ours:  # `out` may lie in the corpus
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _missing(path: Path, key: str) -> UserError:
    hint = "Check the path; a Hugging Face dataset is written hf://OWNER/NAME."
    if glob.has_magic(str(path)):
        return UserError(f"{key}: no file matches {path}. Check the pattern.")
    if os.access(path.parent, os.R_OK) and path.parent.is_dir():
        hint = suggest(path.name, os.listdir(path.parent)[:1000], hint)
    return UserError(f"{key}: {path} does not exist. {hint}")


def _matches(corpus: Corpus, key: str) -> list[Path]:
    named = user_path(corpus.path)
    matches = [named]
    if not os.path.exists(named):
        matches = sorted(map(Path, glob.glob(str(named), recursive=True)))
    if not matches:
        raise _missing(named, key)
    return matches


def require_present(corpus: Corpus, key: str) -> None:
    if "://" not in corpus.path:
        _matches(corpus, key)


def _local(corpus: Corpus, key: str, layout: Layout) -> Located:
    paths: dict[Path, bool] = {}
    for match in _matches(corpus, key):
        if match.is_dir():
            paths |= {path: _is_data(path.name, corpus, layout) for path in _walk(match)}
        else:
            paths[match] = True
    located = Located(corpus, [], [str(path) for path, wanted in paths.items() if not wanted])
    for path in (path for path, wanted in paths.items() if wanted):
        if not path.is_file():
            raise UserError(f"{key}: {path} is not a regular file. Save the data to a file first.")
        located.files.append(File(path, str(path), _format_by_name(path.name)))
    return located


def _remote(corpus: Corpus, layout: Layout) -> Located:
    ignored = []
    if corpus.path.startswith(("http://", "https://")):
        copies = [download_url(corpus.path)]
    else:
        import fsspec

        system, remote = fsspec.core.url_to_fs(corpus.path)
        system.invalidate_cache()  # one object serves the whole process, and remembers listings
        names = [remote]
        if glob.has_magic(remote) and not system.exists(remote):
            matches = system.glob(remote, detail=True)  # `isfile` says no when a store fails
            names = [n for n in sorted(matches) if matches[n]["type"] == "file"]
            names = [n for n in names if not is_marker(n)]
        elif system.isdir(remote):
            found = [n for n in sorted(system.find(remote)) if "/." not in n.removeprefix(remote)]
            found = [n for n in found if not is_marker(n)]
            names = [name for name in found if _is_data(name, corpus, layout)]
            ignored = [name for name in found if not _is_data(name, corpus, layout)]
        copies = [download_file(system, name) for name in names]
    files = [File(path, name, _format_by_name(name)) for path, name in copies]
    return Located(corpus, files, ignored)


def _dataset(corpus: Corpus, name: str, subset: str | None) -> Located:
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"Reading {corpus.path}", "datasets") from None
    dataset = datasets.load_dataset(name, subset, split=corpus.split or "train")
    paths = [Path(entry["filename"]) for entry in dataset.cache_files]
    return Located(corpus, [File(path, f"{corpus.path} ({path.name})", "arrow") for path in paths])


def _python_docs(corpus: Corpus) -> Located:
    """The help topics that come with Python: a corpus of about 500 kB that needs no download."""
    from pydoc_data.topics import topics

    text = "".join(json.dumps({"text": topics[name]}) + "\n" for name in sorted(topics))
    path = cache_folder("downloads") / value_digest(text)
    if not path.exists():
        write_text(path, text)
    return Located(corpus, [File(path, corpus.path, "jsonl")])


def own_validation(corpus: Corpus) -> Located | None:
    """Return the `validation` split of a Hugging Face dataset whose `train` split is used."""
    if corpus.split != "train" or not (dataset := _DATASET.fullmatch(corpus.path)):
        return None
    whole = corpus.replace(split="validation", weight=None, skip_records=0, max_records=None)
    try:
        return _dataset(whole, dataset[1], dataset[2])
    except ValueError:  # it has no such split
        return None


def locate(corpus: Corpus, key: str, layout: Layout = "documents") -> Located:
    """Find the files of one entry of the config key `key`, in a fixed order."""
    if corpus.path == "builtin://python-docs":
        located = _python_docs(corpus)
    elif "://" not in corpus.path:
        located = _local(corpus, key, layout)
    else:
        try:
            dataset = _DATASET.fullmatch(corpus.path)
            located = (
                _dataset(corpus, dataset[1], dataset[2]) if dataset else _remote(corpus, layout)
            )
        except UserError:
            raise
        except Exception as error:  # every file system and HTTP client has its own kinds
            if isinstance(error, ImportError) and corpus.path.startswith("s3"):
                raise missing_extra(f"Reading {corpus.path}", "s3") from None
            reason = "not found" if isinstance(error, FileNotFoundError) else first_line(error)
            raise UserError(
                f"{key}: cannot fetch {corpus.path}: {reason}. Check the name and your access."
            ) from None
    if not located.files:
        endings = [*(MEDIA[layout].endings if layout in MEDIA else ()), *SUFFIXES]
        raise UserError(
            f"{key}: {corpus.path} holds no data files ({', '.join(endings)}). "
            "For other endings, set data.format or name the files with a glob."
        )
    return located
