"""The files in a corpus's folder that tools have left there, Pretrainer among them."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.core.run_files import is_run_file, is_run_folder
from pretrainer.data.discovery.corpus_files import SUFFIXES, suffix_of

TOOL_FOLDERS = ("__MACOSX", "__pycache__", "node_modules", "_temporary", "_delta_log")
_ANYWHERE = re.compile(
    r"~\$.*|cache-[0-9a-f]{16}.*\.arrow|dataset_(dict|infos?)\.json"
    r"|_(SUCCESS|(common_)?metadata|(started|committed)_\w+)"
)
_MARKS_OF_A_MODEL = {"pretrainer.json", "tokenizer_config.json", "adapter_config.json"}
_OF_A_MODEL = re.compile(
    r"(\w+_)?config\w*\.json|(image_)?tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt"
    r"|(special_tokens_map|added_tokens|pretrainer|modules|optimizer|scheduler)\.json"
    r"|train(er_state|ing_args)\.json|chat_template\.(jinja|json)|README\.md"
    r"|.*\.(safetensors|index\.json)"
)


class Folder(NamedTuple):
    """What the names in a folder say about it."""

    is_run: bool
    is_model: bool
    is_cache: bool
    own_files: Collection[str]  # those that describe the folder
    dataset_files: Collection[str] | None  # as `datasets` lists them in state.json


class Leftovers:
    """Tells leftovers from data below one folder, on a disk or on a store. Paths start there."""

    def __init__(
        self, name: str, names_in: Callable[[str], Collection[str]], read: Callable[[str], bytes]
    ) -> None:
        self._name, self._names_in, self._read = name, names_in, read
        self._folder = cache(self._describe)

    def _object(self, folder: str, name: str) -> dict[str, object]:
        with suppress(ValueError, OSError, RecursionError):
            if isinstance(content := json.loads(self._read(posixpath.join(folder, name))), dict):
                return content
        return {}

    def _refuse_history(self, folder: str) -> None:
        log = self._names_in(posixpath.join(folder, "_delta_log"))
        if sum(bool(re.fullmatch(r"\d+\.json", name)) for name in log) > 1:
            raise UserError(
                f"{posixpath.join(self._name, folder)} is a Delta table, which keeps the files of "
                "its earlier versions too. Write its current rows to Parquet, and name that."
            )

    def _describe(self, folder: str) -> Folder:
        names, own_files, dataset_files = set(self._names_in(folder)), [], None
        if "_delta_log" in names:
            self._refuse_history(folder)
        if "state.json" in names:
            match self._object(folder, "state.json"):
                case {"_data_files": list(entries)}:
                    own_files.append("state.json")
                    dataset_files = {x.get("filename", "") for x in entries if isinstance(x, dict)}
        search = self._object(folder, "search.json") if "search.json" in names else {}
        if search.get("format") == "pretrainer-search":
            own_files += ["search.json", "train_features.npy"]
        has_weights = "config.json" in names and any(x.endswith(".safetensors") for x in names)
        is_model = has_weights or bool(names & _MARKS_OF_A_MODEL)
        is_cache = bool(folder) and "CACHEDIR.TAG" in names
        return Folder(is_run_folder(names), is_model, is_cache, own_files, dataset_files)

    def __contains__(self, path: str) -> bool:
        *folders, name = parts = path.split("/")
        if _ANYWHERE.fullmatch(name) or any(part in TOOL_FOLDERS for part in folders):
            return True
        # Spark and pyarrow pass over tables with such names. Pages and photos often have them.
        is_table = SUFFIXES.get(suffix_of(name), "text") != "text"
        if is_table and any(part.startswith("_") for part in parts):
            return True
        for depth in range(len(parts)):
            folder = self._folder("/".join(parts[:depth]))
            if folder.is_cache or (folder.is_run and is_run_file("/".join(parts[depth:]))):
                return True
        if folder.dataset_files is not None and name.endswith(".arrow"):
            return name not in folder.dataset_files
        return name in folder.own_files or (folder.is_model and bool(_OF_A_MODEL.fullmatch(name)))
