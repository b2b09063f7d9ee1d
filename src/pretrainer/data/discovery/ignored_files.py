"""Recognizes the files in a corpus's folder that tools, including Pretrainer, have left there."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.core.run_files import (
    CORPUS_MANIFEST,
    CORPUS_SHARDS,
    TRIAL_LOGS,
    is_run_file,
    is_run_folder,
)
from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, extension_of

TOOL_FOLDERS = (
    "__MACOSX",
    "__pycache__",
    "node_modules",
    "_temporary",
    "_delta_log",
    CORPUS_SHARDS,
)
_TOOL_FILES = re.compile(
    r"~\$.*|cache-[0-9a-f]{16}.*\.arrow|dataset_(dict|infos?)\.json"
    r"|_(SUCCESS|(common_)?metadata|(started|committed)_\w+)"
    rf"|{re.escape(CORPUS_MANIFEST)}"
)
_MODEL_MARKERS = {"pretrainer.json", "tokenizer_config.json", "adapter_config.json"}
_MODEL_FILES = re.compile(
    r"(\w+_)?config\w*\.json|(image_)?tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt"
    r"|(special_tokens_map|added_tokens|pretrainer|modules|optimizer|scheduler)\.json"
    r"|train(er_state|ing_args)\.json|chat_template\.(jinja|json)|README\.md"
    r"|.*\.(safetensors|index\.json)"
)


class FolderInfo(NamedTuple):
    """What kind of folder this is, judging by the names of its files."""

    is_run: bool
    is_model: bool
    is_cache: bool
    metadata_files: Collection[str]  # files that describe the folder and are not data
    dataset_files: Collection[str] | None  # the Arrow files that `datasets` lists in state.json

    @property
    def is_sweep(self) -> bool:
        return "search.json" in self.metadata_files


class _Lineage(NamedTuple):
    """What a folder and the folders above it say about its files."""

    is_tool_folder: bool = False  # or it lies in one, or in a cache
    runs: tuple[str, ...] = ()  # those that are the folders of runs


class IgnoredFiles:
    """Tests with `path in ...` whether a file is a tool's leftover and not data.

    Paths are relative to one root folder, on a disk or an object store. `names_in` lists a folder,
    and `read` returns a file's bytes.
    """

    def __init__(
        self, name: str, names_in: Callable[[str], Collection[str]], read: Callable[[str], bytes]
    ) -> None:
        self._name, self._names_in, self._read = name, names_in, read
        self._folder = cache(self._describe)
        self._lineage = cache(self._trace)

    def _read_json_object(self, folder: str, name: str) -> dict[str, object]:
        with suppress(ValueError, OSError, RecursionError):
            if isinstance(content := json.loads(self._read(posixpath.join(folder, name))), dict):
                return content
        return {}

    def _refuse_delta_history(self, folder: str) -> None:
        log = self._names_in(posixpath.join(folder, "_delta_log"))
        if sum(bool(re.fullmatch(r"\d+\.json", name)) for name in log) > 1:
            raise UserError(
                f"{posixpath.join(self._name, folder)} is a Delta table, which keeps the files of "
                "its earlier versions too. Write its current rows to Parquet, and name that."
            )

    def _describe(self, folder: str) -> FolderInfo:
        names = set(self._names_in(folder))
        metadata_files = []
        dataset_files = None
        if "_delta_log" in names:
            self._refuse_delta_history(folder)
        if "state.json" in names:
            match self._read_json_object(folder, "state.json"):
                case {"_data_files": list(entries)}:
                    metadata_files.append("state.json")
                    dataset_files = {x.get("filename", "") for x in entries if isinstance(x, dict)}
        search = self._read_json_object(folder, "search.json") if "search.json" in names else {}
        if search.get("format") == "pretrainer-search":
            metadata_files += ["search.json", "train_features.npy"]
        has_weights = "config.json" in names and any(x.endswith(".safetensors") for x in names)
        is_model = has_weights or bool(names & _MODEL_MARKERS)
        is_cache = bool(folder) and "CACHEDIR.TAG" in names
        return FolderInfo(is_run_folder(names), is_model, is_cache, metadata_files, dataset_files)

    def _trace(self, path: str) -> _Lineage:
        parent, _, name = path.rpartition("/")
        above = self._lineage(parent) if path else _Lineage()
        if above.is_tool_folder or name in TOOL_FOLDERS or self._folder(path).is_cache:
            return _Lineage(is_tool_folder=True)
        runs = (*above.runs, path) if self._folder(path).is_run else above.runs
        return _Lineage(runs=runs)

    def __contains__(self, path: str) -> bool:
        parent, _, name = path.rpartition("/")
        if _TOOL_FILES.fullmatch(name):
            return True
        # Spark and pyarrow skip tables named `_*`. Web pages and photos with such names are data.
        if "/_" in f"/{path}" and FORMAT_BY_EXTENSION.get(extension_of(name), "text") != "text":
            return True
        if (lineage := self._lineage(parent)).is_tool_folder:
            return True
        if any(is_run_file(path.removeprefix(run).lstrip("/")) for run in lineage.runs):
            return True
        above, _, parent_name = parent.rpartition("/")
        if parent_name == TRIAL_LOGS and name.endswith(".log") and self._folder(above).is_sweep:
            return True
        folder = self._folder(parent)
        if folder.dataset_files is not None and name.endswith(".arrow"):
            return name not in folder.dataset_files
        return name in folder.metadata_files or (
            folder.is_model and bool(_MODEL_FILES.fullmatch(name))
        )
