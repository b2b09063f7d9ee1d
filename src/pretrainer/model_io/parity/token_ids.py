"""Checks that `AutoTokenizer` gives an exported model the token ids that it was trained on."""

import tempfile
from pathlib import Path
from typing import Any

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.models.hf_wrapper.model import quiet_transformers
from pretrainer.tokenization.auto_tokenizer import auto_tokenizer
from pretrainer.tokenization.pipelines import imposed_class
from pretrainer.tokenization.tokenizer import Tokenizer

PROBES = (
    "The harbour's 12 boats weren't back by 1999, or 3.14159 HOURS later!",
    "  def f(x):\n\treturn {'a': x}  \n\n\nend ",
    "Caf\u00e9 cafe\u0301 \ufb01ne \u2460 1999年，滷肉飯 ｶﾞ 한국어 Привет 😀",
)
SAMPLED_TOKENS = 400


def _probes(tokenizer: Tokenizer) -> list[str]:
    """Return the fixed test texts, and text in the corpus's language made from the vocabulary."""
    ids = range(0, tokenizer.size, max(1, tokenizer.size // SAMPLED_TOKENS))
    words = [tokenizer.decode([id_]) for id_ in ids if id_ not in tokenizer.all_special_ids]
    special = [name for name in map(tokenizer.id_to_token, tokenizer.all_special_ids) if name]
    texts = [*PROBES, "".join(words), " ".join(words)]
    return [text for text in texts if not any(name in text for name in special)]


def _differing_text(tokenizer: Tokenizer, hf_tokenizer: Any) -> str | None:
    """Return a test text that the two tokenizers encode differently, or None."""
    for text in _probes(tokenizer):
        try:
            ids = tokenizer.encode(text)
        except UserError:  # it has no token for some of this text
            continue
        if hf_tokenizer(text, add_special_tokens=False)["input_ids"] != ids:
            return text
    return None


def would_be_replaced(tokenizer: Tokenizer, model_type: str) -> bool:
    """Return whether `AutoTokenizer` would impose a class that gives this model type other ids."""
    if (hf_class := imposed_class(model_type)) is None:
        return False
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        tokenizer.save(Path(scratch))
        try:
            return _differing_text(tokenizer, hf_class.from_pretrained(scratch)) is not None
        except Exception:  # the class cannot even take this vocabulary
            return True


def check_tokenizer(
    tokenizer: Tokenizer, folder: Path, config: Any, name: str, embeds: bool = False
) -> None:
    """Raise if `AutoTokenizer`, loaded from `folder`, encodes text differently from `tokenizer`.

    A model that `embeds` texts must also get the same special tokens, since they are pooled.
    """
    hf_tokenizer = auto_tokenizer(folder, False, config=config)
    if text := _differing_text(tokenizer, hf_tokenizer):
        raise PretrainerError(
            f"transformers would give {name} other ids than its own tokenizer does, as for "
            f"{text[:40]!r}"
        )
    before, _, after = tokenizer.special_template
    if embeds and hf_tokenizer("")["input_ids"] != [*before, *tokenizer.encode(""), *after]:
        raise PretrainerError(
            f"transformers would put other special tokens around a text than {name} is trained with"
        )
