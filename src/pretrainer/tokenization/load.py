"""Loading anyone's tokenizer: a folder, a Hub name, a tokenizer.json or a SentencePiece model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import user_path
from pretrainer.core.hub import fetch_folder
from pretrainer.tokenization.tokenizer import ROLES, Tokenizer

HUB_FILES = ["*.json", "*.model", "*.jinja", "vocab*", "merges.txt", "*.tiktoken"]
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
}


def has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt")
    return any(any(folder.glob(name)) for name in names)


def _from_json(path: Path) -> Tokenizer:
    """A lone tokenizer.json does not say which token ends a text, so go by the usual names."""
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises plain Exceptions
        raise UserError(
            f"{path} is not a tokenizer.json: {first_line(error)}. Name the tokenizer's folder."
        ) from None
    special = {}
    for role in ROLES:
        for name in _USUAL_NAMES.get(role, (f"<{role}>", f"[{role.upper()}]", f"<|{role}|>")):
            if role not in special and backend.token_to_id(name) is not None:
                special[role] = name
    backend.add_special_tokens(list(special.values()))
    return Tokenizer.from_backend(backend, special)


def _from_sentencepiece(path: Path) -> Tokenizer:
    from pretrainer.tokenization.sentencepiece import load_sentencepiece

    return load_sentencepiece(path)


def _is_generic(folder: Path) -> bool:
    """Say whether the files describe the tokenizer fully, so that `transformers` is not needed."""
    try:
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        return (
            settings["tokenizer_class"] == "PreTrainedTokenizerFast"
            and "added_tokens_decoder" not in settings
            and not any(folder.glob("special_tokens_map.json"))
            and not any(folder.glob("*.jinja"))
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _through_transformers(folder: Path, trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with tempfile.TemporaryDirectory() as scratch:
        loaded.save_pretrained(scratch)
        saved = Path(scratch)
        if not (saved / "tokenizer.json").exists():
            raise ValueError(f"{type(loaded).__name__} has no form in the `tokenizers` library")
        # A class of its own would rebuild the pipeline on load, and may need remote code.
        settings = json.loads((saved / "tokenizer_config.json").read_bytes())
        for key in ("auto_map", "is_local", "local_files_only", "name_or_path"):
            settings.pop(key, None)
        settings |= loaded.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        (saved / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
        return Tokenizer.read(saved)


def _from_folder(folder: Path, trust_remote_code: bool) -> Tokenizer:
    if not has_tokenizer(folder):
        raise UserError(f"{folder} holds no tokenizer. Name one with tokenizer.path.")
    if not any(folder.glob("*config.json")):
        if (folder / "tokenizer.json").exists():
            return _from_json(folder / "tokenizer.json")
        for path in sorted(folder.glob("*.model")):
            return _from_sentencepiece(path)
    try:
        if _is_generic(folder) and (folder / "tokenizer.json").exists():
            names = ("tokenizer.json", "tokenizer_config.json")
            return Tokenizer({name: (folder / name).read_bytes() for name in names})
        return _through_transformers(folder, trust_remote_code)
    except Exception as error:  # both libraries raise many kinds for a bad file
        fix = "Check its files."
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, set tokenizer.trust_remote_code=true."
        raise UserError(
            f"Cannot load the tokenizer in {folder}: {first_line(error)}. {fix}"
        ) from None


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Tokenizer:
    path = user_path(name)
    if path.is_file():
        if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
            return _from_folder(path.parent, trust_remote_code)
        return _from_json(path) if path.suffix == ".json" else _from_sentencepiece(path)
    if (path / "tokenizer").is_dir() and not has_tokenizer(path):  # a checkpoint
        return _from_folder(path / "tokenizer", trust_remote_code)
    patterns = HUB_FILES + (["*.py"] if trust_remote_code else [])
    return _from_folder(fetch_folder(name, patterns), trust_remote_code)
