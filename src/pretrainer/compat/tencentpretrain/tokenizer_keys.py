"""The flags of a tokenizer as our section `tokenizer`."""

from typing import Any

from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path, value_digest
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.load import configured_tokenizer, with_roles
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.vocab_files import virtual

WITHOUT_TEXT = ("image", "vqgan", "virtual")
WITH_CODES = ("text_image", "multimodal")


def _roles(settings: Settings) -> dict[str, Any]:
    if not settings.special_tokens_path:
        return {}
    if not (path := user_path(settings.special_tokens_path)).is_file():
        raise UserError(f"--special_tokens_path: {path} does not exist. Check the path.")
    return {role.removesuffix("_token"): token for role, token in read_json(path).items()}


def tokenizer_keys(settings: Settings, side: str = "") -> dict[str, Any] | None:
    """`side` is "tgt_" for the target's. Without a vocabulary there are none."""
    kind, listed, pieces = (
        getattr(settings, side + x) for x in ("tokenizer", "vocab_path", "spm_model_path")
    )
    if kind in WITHOUT_TEXT or not (path := pieces or listed):
        return None
    if kind != "hfpretrained" and not user_path(path).is_file():
        raise UserError(
            f"--{side}{'spm_model' if pieces else 'vocab'}_path: {path} does not exist. Check the "
            "path."
        )
    usual = pieces and not settings.given(f"{side}tokenizer")  # a script's own may be char
    kind = "bert" if kind in WITH_CODES or usual else kind
    if (kind == "xlmroberta") != bool(pieces) and kind != "bert":
        fix = f"Give it --{side}{'vocab_path instead' if pieces else 'spm_model_path'}."
        raise settings.refusal(f"{side}tokenizer", f"{kind} cannot read {path}. {fix}")
    keys: dict[str, Any] = {"path": path}
    if kind == "bpe":
        keys |= {"kind": kind, "merges": settings.needed(f"{side}merges_path")}
    elif kind == "bert" and not pieces:
        keys |= {"kind": kind, "lowercase": getattr(settings, f"{side}do_lower_case")}
    elif kind not in ("bert", "hfpretrained"):
        keys["kind"] = kind
    if roles := _roles(settings):
        # A map lists tokens that its vocabulary may lack, such as a sentinel.
        known = _loaded(keys | {"special_tokens": roles}).vocabulary
        roles |= {"bos": roles.get("cls"), "eos": roles.get("sep")}
        keys["special_tokens"] = {role: token for role, token in roles.items() if token in known}
    return keys


def _loaded(keys: dict[str, Any]) -> Tokenizer:
    return configured_tokenizer(keys["path"], TokenizerConfig.parse(keys), "tokenizer")


def load(settings: Settings, side: str = "") -> Tokenizer:
    if (keys := tokenizer_keys(settings, side)) is None:
        raise UserError(f"--{side}vocab_path or --{side}spm_model_path is required here. Add one.")
    return with_roles(_loaded(keys), TokenizerConfig.parse(keys), "tokenizer")


def digest(tokenizer: Tokenizer) -> str:
    """Name the vocabulary and how it splits a text, in a way that no library's version changes."""
    probe = tokenizer.size and tokenizer.encode("The Naïve fox's 12 dens, 山上的茶園.")
    return value_digest(sorted(tokenizer.vocabulary.items()), probe)


def pad_id(tokenizer: Tokenizer) -> int:
    """LLaMA's vocabulary has no token for it, and its map names the first byte."""
    return tokenizer.special.get("pad", tokenizer.vocabulary.get("<0x00>", 0))


def both_sides(settings: Settings) -> Tokenizer:
    """Return the tokenizer of a dataset, with that of its targets if they have their own."""
    if settings.tokenizer in WITHOUT_TEXT or settings.data_processor in ("vit", "beit"):
        return virtual()
    tokenizer = load(settings)
    return tokenizer.with_target(load(settings, "tgt_")) if target_keys(settings) else tokenizer


def target_keys(settings: Settings) -> dict[str, Any] | None:
    keys = tokenizer_keys(settings, "tgt_")
    return None if keys == tokenizer_keys(settings) else keys
