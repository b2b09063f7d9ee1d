"""Stores a tokenizer object."""

import copy
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, value_digest, write_json
from pretrainer.core.hub import cached_repo_name, public_name
from pretrainer.core.objects import is_instance
from pretrainer.data.objects.store import ObjectWriter

# These keys of tokenizer_config.json only say how the tokenizer was loaded.
_LOADING_KEYS = ("name_or_path", "is_local", "local_files_only")


def readable_name(model_or_tokenizer: Any) -> str:
    """Return the last part of the name that an object was loaded from, or else its class's name."""
    origin = str(getattr(model_or_tokenizer, "name_or_path", None) or "")
    if not origin:
        return type(model_or_tokenizer).__name__
    return public_name(cached_repo_name(Path(origin)) or origin) or "model"


def write_tokenizer(tokenizer: Any, folder: Path, key: str) -> str:
    """Write a tokenizer's files, and return a digest of what decides its token ids."""
    is_bare = is_instance(tokenizer, "tokenizers", "Tokenizer")
    if not (is_bare or is_instance(tokenizer, "transformers", "PreTrainedTokenizerBase")):
        raise UserError(
            f"{key}: expected a name, or a tokenizer of `transformers` or `tokenizers`, not a "
            f"{type(tokenizer).__name__}."
        )
    if not (is_bare or hasattr(tokenizer, "backend_tokenizer")):
        raise UserError(
            f"{key}: {type(tokenizer).__name__} has no form in the `tokenizers` library. Save it "
            "with save_pretrained, and name that folder."
        )
    # A tokenizer remembers the padding and the truncation of its last call, and would save them.
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer if is_bare else tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if is_bare:
        tokenizer.save(str(folder / "tokenizer.json"))
        return value_digest(backend.to_str())
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / "tokenizer_config.json")
    kept = {name: value for name, value in settings.items() if name not in _LOADING_KEYS}
    write_json(folder / "tokenizer_config.json", kept)
    return value_digest(backend.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template)


def store_tokenizer(tokenizer: Any, key: str) -> str:
    """Store a tokenizer of `transformers` or `tokenizers`, and return its reference."""
    with ObjectWriter() as writer:
        identity = write_tokenizer(tokenizer, writer.folder, key)
        return writer.store(readable_name(tokenizer), identity)
