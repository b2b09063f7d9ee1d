"""Loading a tokenizer in little memory, for a caller that reads its vocabulary but encodes nothing.

Importing `transformers` and PyTorch takes 400 MB, and a large vocabulary's encoder as much again.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from pretrainer.core.console import muted
from pretrainer.core.files import user_path
from pretrainer.core.processes import hide_main_script
from pretrainer.core.text_files import read_text
from pretrainer.tokenization.load import is_generic, load_processor
from pretrainer.tokenization.tokenizer import Tokenizer

_FILES = ("tokenizer.json", "tokenizer_config.json", "*.jinja", "*/*.jinja")


def _is_complete(folder: Path) -> bool:
    """Return whether `transformers` would take a folder's tokenizer as it is."""
    if not (folder / "pretrainer.json").is_file():
        return is_generic(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    return (
        settings["tokenizer_class"] == "PreTrainedTokenizerFast"
        and not (folder / "special_tokens_map.json").exists()
    )


def read_lazily(folder: Path) -> Tokenizer:
    """Read a tokenizer that needs no conversion, and leave its encoder unbuilt."""
    paths = (path for pattern in _FILES for path in folder.glob(pattern))
    files = {path.relative_to(folder).as_posix(): read_text(path).encode() for path in paths}
    return Tokenizer(files, lazy=True)


def _converted_files(name: str, trust_remote_code: bool) -> dict[str, bytes]:
    """Load a tokenizer in a new process, where `transformers` can do without PyTorch."""
    if not trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # it would warn of the missing torch
    with muted(True):
        return load_processor(name, trust_remote_code).input_tokenizer.files


def load_light_tokenizer(name: str, trust_remote_code: bool = False) -> Tokenizer:
    """Return the same tokenizer as `load_tokenizers`, without importing `transformers` here."""
    folder = user_path(name)
    with suppress(Exception):  # the full loader explains what is wrong with a file
        if _is_complete(folder):
            return read_lazily(folder)
    if "transformers" in sys.modules:
        return load_processor(name, trust_remote_code).input_tokenizer
    with hide_main_script(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        files = pool.submit(_converted_files, name, trust_remote_code).result()
    return Tokenizer(files, lazy=True)
