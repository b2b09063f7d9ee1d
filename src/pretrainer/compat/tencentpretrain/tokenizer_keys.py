"""Translates TencentPretrain's tokenizer flags into the `tokenizer` config section, and loads it.

A `side` argument is the flags' prefix: empty for the source tokenizer, and "tgt_" for the target's.
"""

from dataclasses import replace

from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path, value_digest
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.load import load_configured_tokenizers, with_special_tokens
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

WITHOUT_TEXT = ("image", "vqgan", "virtual")
WITH_VQ_TOKENS = ("text_image", "multimodal")


def _special_tokens(settings: Settings) -> Keys:
    if not settings.special_tokens_path:
        return {}
    if not (path := user_path(settings.special_tokens_path)).is_file():
        raise UserError(f"--special_tokens_path: {path} does not exist. Check the path.")
    return {role.removesuffix("_token"): token for role, token in read_json(path).items()}


def tokenizer_section(settings: Settings, side: str = "") -> Keys | None:
    """Return the `tokenizer` config section, or None if the flags give no text vocabulary."""
    kind = getattr(settings, f"{side}tokenizer")
    vocab_path = getattr(settings, f"{side}vocab_path")
    spm_path = getattr(settings, f"{side}spm_model_path")
    path = spm_path or vocab_path
    if kind in WITHOUT_TEXT or not path:
        return None
    if kind != "hfpretrained" and not user_path(path).is_file():
        flag = "spm_model_path" if spm_path else "vocab_path"
        raise UserError(f"--{side}{flag}: {path} does not exist. Check the path.")
    # A script's default tokenizer may be `char`, which cannot read a SentencePiece model.
    if kind in WITH_VQ_TOKENS or (spm_path and not settings.is_set(f"{side}tokenizer")):
        kind = "bert"
    if (kind == "xlmroberta") != bool(spm_path) and kind != "bert":
        fix = f"Give it --{side}{'vocab_path instead' if spm_path else 'spm_model_path'}."
        raise settings.unsupported(f"{side}tokenizer", f"{kind} cannot read {path}. {fix}")
    keys: Keys = {"path": path}
    if kind == "bpe":
        keys |= {"kind": kind, "merges": settings.require(f"{side}merges_path")}
    elif kind == "bert" and not spm_path:
        keys |= {"kind": kind, "lowercase": getattr(settings, f"{side}do_lower_case")}
    elif kind not in ("bert", "hfpretrained"):
        keys["kind"] = kind
    if roles := _special_tokens(settings):
        # The file may list tokens that the vocabulary lacks, such as a sentinel.
        known = _load_files(keys | {"special_tokens": roles}).input_tokenizer.vocabulary
        roles |= {"bos": roles.get("cls"), "eos": roles.get("sep")}
        keys["special_tokens"] = {role: token for role, token in roles.items() if token in known}
    return keys


def target_tokenizer_section(settings: Settings) -> Keys | None:
    """Return the `target_tokenizer` config section, or None if targets share the source's."""
    keys = tokenizer_section(settings, "tgt_")
    return None if keys == tokenizer_section(settings) else keys


def _load_files(keys: Keys) -> Processor:
    return load_configured_tokenizers(keys["path"], TokenizerConfig.parse(keys), "tokenizer")


def _load_tokenizers(settings: Settings, side: str = "") -> Processor:
    if (keys := tokenizer_section(settings, side)) is None:
        raise UserError(f"--{side}vocab_path or --{side}spm_model_path is required here. Add one.")
    loaded, config = _load_files(keys), TokenizerConfig.parse(keys)
    return replace(
        loaded, tokenizer=with_special_tokens(loaded.input_tokenizer, config, "tokenizer")
    )


def load_tokenizer(settings: Settings, side: str = "") -> Tokenizer:
    return _load_tokenizers(settings, side).input_tokenizer


def load_dataset_tokenizers(settings: Settings) -> Processor:
    """Load a dataset's tokenizer and target tokenizer, as far as the flags give any."""
    if settings.tokenizer in WITHOUT_TEXT or settings.data_processor in ("vit", "beit"):
        return Processor()
    if target_tokenizer_section(settings):
        return Processor(load_tokenizer(settings), load_tokenizer(settings, "tgt_"))
    return _load_tokenizers(settings)


def tokenizer_digest(tokenizer: Tokenizer | None) -> str:
    """Hash the vocabulary and the ids of a sample text. Neither depends on a library's version."""
    if tokenizer is None:
        return value_digest([], 0)
    probe = tokenizer.encode("The Naïve fox's 12 dens, 山上的茶園.")
    return value_digest(sorted(tokenizer.vocabulary.items()), probe)


def pad_id(tokenizer: Tokenizer | None) -> int:
    """Return TencentPretrain's padding id. LLaMA has no pad token, so its first byte is used."""
    if tokenizer is None:
        return 0
    return tokenizer.special_ids.get("pad", tokenizer.vocabulary.get("<0x00>", 0))
