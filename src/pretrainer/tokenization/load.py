"""Loading a tokenizer from a folder, the Hub, a tokenizer.json or a SentencePiece model."""

import json
import tempfile
from functools import partial
from pathlib import Path

import tokenizers

from pretrainer.core.console import warn
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import read_json, user_path
from pretrainer.core.hub import fetch_folder
from pretrainer.core.text_files import read_text, require_no_bom
from pretrainer.tokenization.auto_tokenizer import auto_tokenizer
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.errors import convert_panics
from pretrainer.tokenization.processor import IMAGE_WEIGHTS, TARGET_FOLDER, Processor
from pretrainer.tokenization.tokenizer import Tokenizer, read_tokenizer_folder
from pretrainer.tokenization.vocab_files import guess_special_tokens, load_vocab_file

HUB_FILES = ["*.json", "*.model", "*.jinja", "vocab*", "merges.txt", "*.tiktoken", IMAGE_WEIGHTS]
_TEXT_FILES = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.jinja"]
_SPEECH_TO_TEXT = ("sentencepiece.bpe.model", "vocab.json", "tokenizer_config.json")


def has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt")
    return any(any(folder.glob(name)) for name in names)


def _from_json(path: Path) -> Tokenizer:
    """Load a lone tokenizer.json. It does not give special tokens' roles, so they are guessed."""
    text = read_text(path)
    try:
        with convert_panics():
            backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # `tokenizers` raises plain Exceptions
        raise UserError(
            f"{path} is not a tokenizer.json: {first_line(error)}. Name the tokenizer's folder."
        ) from None
    special = guess_special_tokens(backend.get_vocab())
    backend.add_special_tokens(list(special.values()))
    return Tokenizer.from_backend(backend, special)


def _from_sentencepiece(path: Path, xlm_roberta: bool = False) -> Tokenizer:
    from pretrainer.tokenization.sentencepiece import load_sentencepiece

    return load_sentencepiece(path, xlm_roberta)


def _from_speech_to_text(folder: Path) -> Tokenizer:
    """Load Speech2Text's tokenizer: SentencePiece pieces, with ids from a fairseq vocabulary."""
    from pretrainer.tokenization.sentencepiece import load_sentencepiece

    model, vocabulary, settings = (folder / name for name in _SPEECH_TO_TEXT)
    if json.loads(settings.read_bytes()).get("lang_codes"):
        raise ValueError("it starts each text with a language's code, which is not supported")
    return load_sentencepiece(model, ids=json.loads(vocabulary.read_bytes()))


def is_generic(folder: Path) -> bool:
    """Return whether the files fully describe the tokenizer, so `transformers` is not needed."""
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


def _from_transformers(folder: Path, trust_remote_code: bool) -> Tokenizer:
    """Load a tokenizer with `AutoTokenizer`, and convert it to a `PreTrainedTokenizerFast`."""
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
        require_no_bom(path)
        if path.name.endswith(("config.json", "map.json")):
            read_json(path)  # unlike transformers, this names the file if it is invalid
    loaded = auto_tokenizer(folder, trust_remote_code)
    with tempfile.TemporaryDirectory() as scratch:
        loaded.save_pretrained(scratch)
        resaved = Path(scratch)
        if not (resaved / "tokenizer.json").exists():
            raise ValueError(f"{type(loaded).__name__} has no form in the `tokenizers` library")
        # A model-specific class would rebuild the pipeline on load, and may need remote code.
        settings = json.loads((resaved / "tokenizer_config.json").read_bytes())
        for key in ("auto_map", "is_local", "local_files_only", "name_or_path"):
            settings.pop(key, None)
        settings |= loaded.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
        if isinstance(settings.get("extra_special_tokens"), list):  # a list breaks transformers 4
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        (resaved / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
        del loaded  # a large vocabulary takes hundreds of megabytes
        return read_tokenizer_folder(resaved, partial(Tokenizer, lazy=True))


def _from_folder(folder: Path, trust_remote_code: bool) -> Processor:
    if not has_tokenizer(folder):
        raise UserError(f"{folder} holds no tokenizer. Name one with tokenizer.path.")
    if not any(folder.glob("*config.json")):
        if (folder / "tokenizer.json").exists():
            return Processor(_from_json(folder / "tokenizer.json"))
        if models := sorted(folder.glob("*.model")):
            return Processor(_from_sentencepiece(models[0]))
    try:
        if all((folder / name).exists() for name in _SPEECH_TO_TEXT):
            return Processor(_from_speech_to_text(folder))
        if is_generic(folder) and (folder / "tokenizer.json").exists():
            names = ["tokenizer.json", "tokenizer_config.json"]
            tokenizer = Tokenizer({name: read_text(folder / name).encode() for name in names})
        else:
            tokenizer = _from_transformers(folder, trust_remote_code)
        if (folder / TARGET_FOLDER / "tokenizer.json").exists():
            return Processor(tokenizer, Tokenizer.read(folder / TARGET_FOLDER))
        return Processor(tokenizer)
    except UserError:
        raise
    except Exception as error:  # both libraries raise many exception types for a bad file
        fix = "Check its files."
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, set tokenizer.trust_remote_code=true."
        raise UserError(
            f"Cannot load the tokenizer in {folder}: {first_line(error)}. {fix}"
        ) from None


def load_processor(name: str, trust_remote_code: bool) -> Processor:
    """Like `load_tokenizers`, without the check for dropped characters."""
    path = user_path(name)
    if path.is_file():
        if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
            return _from_folder(path.parent, trust_remote_code)
        is_json = path.suffix.lower() == ".json"
        return Processor(_from_json(path) if is_json else _from_sentencepiece(path))
    if (path / "tokenizer").is_dir() and not has_tokenizer(path):  # a checkpoint
        return _from_folder(path / "tokenizer", trust_remote_code)
    patterns = HUB_FILES + (["*.py"] if trust_remote_code else [])
    return _from_folder(fetch_folder(name, patterns), trust_remote_code)


def load_tokenizers(name: str, trust_remote_code: bool = False) -> Processor:
    """Load the tokenizer at a path or Hub name, with the target tokenizer if it has one.

    Warn if the tokenizer silently drops characters. Image and audio settings are not read.
    """
    processor = load_processor(name, trust_remote_code)
    if processor.input_tokenizer.drops_text:
        warn(
            f"the tokenizer {name} has no unknown token, so it leaves out any character "
            "that it lacks."
        )
    return processor


def load_tokenizer(name: str) -> Tokenizer:
    return load_tokenizers(name).input_tokenizer


def _is_vocab_file(path: Path, config: TokenizerConfig) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return bool(config.merges) or "vocab" in path.stem.lower()
    return suffix in (".txt", ".tsv", ".vocab") or (
        suffix != ".model" and (config.kind in ("char", "space", "bert") or bool(config.merges))
    )


def with_special_tokens(tokenizer: Tokenizer, config: TokenizerConfig, key: str) -> Tokenizer:
    """Return the tokenizer with the special tokens that `config.special_tokens` assigns."""
    for role, token in (config.special_tokens or {}).items():
        if token not in tokenizer.vocabulary:
            raise UserError(
                f"{key}.special_tokens.{role}: {token!r} is not in the vocabulary. "
                "Name a token that is."
            )
    roles = {f"{role}_token": token for role, token in (config.special_tokens or {}).items()}
    return tokenizer.with_settings(**roles) if roles else tokenizer


def load_configured_tokenizers(name: str, config: TokenizerConfig, key: str) -> Processor:
    """Like `load_tokenizers`, with the options of `config`, the config section named `key`."""
    path = user_path(name)
    try:
        if path.is_file() and _is_vocab_file(path, config):
            return Processor(load_vocab_file(path, config))
        if config.lowercase != "auto":
            raise UserError(f"{name} has its own casing. Remove {key}.lowercase.")
        if path.is_file() and config.kind == "xlmroberta":
            return Processor(_from_sentencepiece(path, xlm_roberta=True))
        if config.kind != "auto" and not path.is_file():
            warn(f"{key}.kind is unused, since {name} says how it splits text.")
        return load_tokenizers(name, config.trust_remote_code)
    except UserError as error:
        raise UserError(f"{key}.path: {error}") from None
