"""Decides whether a path names flat token files, and finds those of one split."""

import os
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from pretrainer.core.console import muted, notice, pluralize, warn
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.core.files import user_path
from pretrainer.core.retries import with_retries
from pretrainer.core.run_files import CORPUS_SHARDS
from pretrainer.core.storage import in_parallel, is_remote, locate, translate_errors
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.download import display_name, download_file, download_url
from pretrainer.data.discovery.listing import ListedFile, Listing, list_local, list_remote
from pretrainer.data.discovery.locate import without_excluded
from pretrainer.data.discovery.splits import group_by_split
from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, File, extension_of
from pretrainer.data.saved.flat.corpus import FlatCorpus
from pretrainer.data.saved.flat.formats import holds_text

EXTENSIONS = (".bin", ".npy", ".idx")
# Files that lie beside token files and are neither tokens nor text to train on.
_COMPANIONS = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|.*\.(pkl|pt|pth|safetensors|model|log)|(vocab|merges)\.txt"
    r"|(.*[-_.])?(meta(data)?|manifest|stats|info|config|vocab|tokenizer|tokens_map)\.json"
    r"|(pytorch_model|adapter_model|training_args|optimizer|scheduler).*\.bin"
    r"|.*_indexmap_.*|.*-(GPT|Blended)Dataset-.*",  # Megatron's own sampling indexes
    re.I,
)
_LOSS_MASK = re.compile(r"labels?_mask|loss_mask|_label_document", re.I)
_SPLIT_FILE = re.compile(r"(.*[-_.])?(train|val)([-_.].*)?\.bin")


class _Disk:
    """Lists and opens local files."""

    def __init__(self, corpus: Corpus) -> None:
        self.root = str(user_path(corpus.path))

    def listing(self, key: str, version: int) -> Listing:
        try:
            return list_local(self.root, key, version)
        except UserError:  # `locate` reports this, unless the path is a prefix of Megatron's files
            return Listing([])

    def exists(self, path: str) -> bool:
        return os.path.isfile(path)

    def name(self, path: str) -> str:
        return path

    def fetch(self, paths: Collection[str]) -> dict[str, Path]:
        for path in paths:
            if not self.exists(path):
                raise UserError(f"{path} is not a regular file. Save the tokens to a file first.")
        return {path: Path(path) for path in paths}


class _Store:
    """Lists the files of an object store, and downloads them into the cache."""

    def __init__(self, corpus: Corpus) -> None:
        import fsspec

        self._url = corpus.path
        self._filesystem, self.root = fsspec.core.url_to_fs(corpus.path)
        self._paths_in = cache(self._list_folder)

    def listing(self, key: str, version: int) -> Listing:
        try:
            return with_retries(
                self._url, partial(list_remote, self._filesystem, self.root, version)
            )
        except FileNotFoundError:
            return Listing([])

    def _list_folder(self, folder: str) -> set[str]:
        with suppress(FileNotFoundError):
            return set(with_retries(self._url, partial(self._filesystem.ls, folder, detail=False)))
        return set()

    def exists(self, path: str) -> bool:
        folder = posixpath.dirname(path)
        return bool(folder) and path in self._paths_in(folder)

    def name(self, path: str) -> str:
        return display_name(self._filesystem.unstrip_protocol(path))

    def fetch(self, paths: Collection[str]) -> dict[str, Path]:
        notice(
            f"Fetching {pluralize(len(paths), 'file')} of {self._url}, unless the cache has them"
        )
        with muted(True), translate_errors(locate(self._url)):  # no progress bar for each thread
            copies = in_parallel(partial(download_file, self._filesystem), paths)
        return dict(zip(paths, copies, strict=True))


def _stem(path: str) -> str:
    return path.rpartition(".")[0]


def _token_entries(entries: list[ListedFile], corpus: Corpus) -> list[ListedFile]:
    """Return the token files among `entries`, or none if there is text to read instead."""
    if len(entries) == 1 and entries[0].matched:
        return entries if entries[0].path.endswith(EXTENSIONS) else []
    entries = [x for x in entries if not _COMPANIONS.fullmatch(os.path.basename(x.path))]
    tokens = [x for x in entries if x.path.endswith(EXTENSIONS)]
    paths = {x.path for x in tokens}
    texts = [
        x
        for x in entries
        if x.path not in paths
        and (x.matched or extension_of(x.path) in FORMAT_BY_EXTENSION)
        and f"{x.path.removesuffix('.csv.gz')}.npy" not in paths  # Dolma's list of documents
    ]
    if not texts:
        return tokens
    for path in sorted(paths):
        if f"{_stem(path)}.idx" in paths or _SPLIT_FILE.fullmatch(os.path.basename(path)):
            warn(
                f"{corpus.path} holds both text, such as {texts[0].relative}, and token files. "
                f"The text is read. To read the tokens, name '{os.path.dirname(path)}/*.bin'."
            )
            break
    return []


def _data_paths(entries: list[ListedFile], place: _Disk | _Store) -> dict[str, str]:
    """Return the paths of the files that hold ids, by relative path. An `.idx` names its `.bin`."""
    paths = {}
    for path, relative, _ in entries:
        saved, is_saved, _ = place.name(path).partition(f"{CORPUS_SHARDS}/")
        if is_saved:
            raise UserError(
                f"{place.name(path)} is part of a saved corpus. Name the whole corpus by its "
                f"folder, {saved or './'}."
            )
        if _LOSS_MASK.search(os.path.basename(path)):
            raise UserError(
                f"{place.name(path)} says which tokens to train on, which Pretrainer cannot apply "
                "to flat files. Use objective=sft on the text, or leave it out with data.exclude."
            )
        if path.endswith(".idx"):
            path, relative = f"{_stem(path)}.bin", f"{_stem(relative)}.bin"
            if not place.exists(path):
                raise UserError(f"{place.name(path)} is missing beside its .idx file. Copy it too.")
        paths[relative] = path
    return dict(sorted(paths.items()))


def _group_by_split(paths: dict[str, str]) -> dict[str, list[str]]:
    """Group files by the split in their names, as for text. Unmarked ones are for training."""
    as_text = {f"{relative}.txt": path for relative, path in paths.items()}
    splits: dict[str, list[str]] = {}
    for split, names in group_by_split(list(as_text)).items():
        splits.setdefault(split or "train", []).extend(as_text[name] for name in names)
    return {split: sorted(members) for split, members in splits.items()}


def _corpus_of(corpus: Corpus, paths: list[str], place: _Disk | _Store) -> FlatCorpus:
    indexes = {x: f"{_stem(x)}.idx" for x in paths if x.endswith(".bin")}
    indexes = {path: index for path, index in indexes.items() if place.exists(index)}
    local = place.fetch([*paths, *indexes.values()])
    found = FlatCorpus(corpus, [File(local[x], place.name(x), None) for x in paths])
    found.indexes = {place.name(path): local[index] for path, index in indexes.items()}
    found.has_own_vocabulary = place.exists(os.path.join(os.path.dirname(paths[0]), "meta.pkl"))
    return found


def _select_split(
    corpus: Corpus, paths: dict[str, str], place: _Disk | _Store, key: str
) -> FlatCorpus:
    splits = _group_by_split(paths)
    if corpus.split == "all" or len(splits) == 1:
        return _corpus_of(corpus, list(paths.values()), place)
    if corpus.split == "train" and "train" not in splits:
        raise UserError(
            f"{key}: {corpus.path} has validation and test files, and none to train on. Name the "
            f"files, or take them all with '{key}=[{{path: {corpus.path}, split: all}}]'."
        )
    name = next(x for x in (corpus.split, "validation", "test") if x and x in splits)
    found = _corpus_of(corpus, splits.pop(name), place)
    found.other_splits = {split: list(map(place.name, x)) for split, x in splits.items()}
    if name == "train" and "validation" in splits:
        validation = corpus.replace(split="validation")
        found.own_validation = [_corpus_of(validation, splits["validation"], place)]
    if name == "train" and "test" in splits:
        found.test = _corpus_of(corpus.replace(split="test"), splits["test"], place)
    return found


def is_megatron_prefix(path: str) -> bool:
    """Return whether `path` is what Megatron calls a dataset's prefix, on a disk."""
    return all(os.path.isfile(f"{user_path(path)}{extension}") for extension in (".bin", ".idx"))


def find_flat_corpus(corpus: Corpus, key: str) -> tuple[FlatCorpus | None, Listing | None]:
    """Return the flat token files that `corpus` names, or None if it names something else.

    Also return the listing that was searched, if it has any files, so that `locate` can reuse it.
    """
    if corpus.path.startswith(("http://", "https://")):
        name = display_name(corpus.path)
        if not name.endswith((".bin", ".npy")):
            return None, None
        path = download_url(corpus.path, allow_page=False)
        return _unless_text(FlatCorpus(corpus, [File(path, name, None)])), None
    try:
        place = _Store(corpus) if is_remote(corpus.path) else _Disk(corpus)
        listing = place.listing(key, corpus.version)
    except Exception as error:
        if isinstance(error, PretrainerError) or not is_remote(corpus.path):
            raise
        return None, None  # each store's client has its own exceptions, which `locate` explains
    return _find_in_listing(corpus, key, place, listing), listing if listing.entries else None


def _unless_text(found: FlatCorpus) -> FlatCorpus | None:
    """Return `found`, or None if its files are text that is only named like token files."""
    is_stated = found.indexes or found.corpus.token_dtype != "auto"
    return found if is_stated or not all(map(holds_text, found.files)) else None


def _find_in_listing(
    corpus: Corpus, key: str, place: _Disk | _Store, listing: Listing
) -> FlatCorpus | None:
    notes, listed = CorpusFiles(corpus, []), listing.entries
    kept, entries = [], []
    if any(entry.path.endswith(EXTENSIONS) for entry in listed):
        kept = listed
        if (ignored := listing.ignored_files) is not None:  # the user named more than one file
            kept = without_excluded([x for x in listed if x.relative not in ignored], notes)
        entries = _token_entries(kept, corpus)
    # Megatron keeps its sampling indexes in a folder that is named after the prefix.
    if all(_COMPANIONS.fullmatch(os.path.basename(x.path)) for x in listed) and not entries:
        prefixed = [x for x in (f"{place.root}.bin", f"{place.root}.idx") if place.exists(x)]
        entries = [ListedFile(x, os.path.basename(x), True) for x in prefixed]
    if not entries:
        return None
    found = _select_split(corpus, _data_paths(entries, place), place, key)
    found.excluded, used = notes.excluded, set(entries)
    found.ignored = [place.name(entry.path) for entry in kept if entry not in used]
    return _unless_text(found)
