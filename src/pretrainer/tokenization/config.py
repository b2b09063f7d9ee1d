"""The `tokenizer` config section, and the options of the vocabulary commands."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from pretrainer.core.config import Auto, Count, Location, Section

TokenizerKind = Literal[
    "bpe", "wordpiece", "unigram", "bert", "char", "space", "xlmroberta", "virtual"
]
SpecialRole = Literal["bos", "eos", "unk", "pad", "cls", "sep", "mask", "sentinel"]
_KIND_ALIASES = {"image": "virtual", "text_image": "bert"}


def _strip_token_suffix(value: Any) -> Any:
    """Accept keys such as `mask_token`, as in special_tokens_map.json, for roles such as `mask`."""
    if isinstance(value, dict):
        return {str(role).removesuffix("_token"): token for role, token in value.items()}
    return value


SpecialTokens = Annotated[dict[SpecialRole, str], BeforeValidator(_strip_token_suffix)]


class TokenizerConfig(Section):
    path: Location | None = None
    """The tokenizer to load: a folder, run, Hub name, `tokenizer.json`, SentencePiece `.model` or
    vocabulary file. By default the model's own tokenizer is used, or else one is trained. In
    Python, it may be a tokenizer object."""
    kind: TokenizerKind | Auto = "auto"
    """The kind of tokenizer to train (`auto` is `bpe`), or to build from a vocabulary file. `image`
    is an alias of `virtual`, and `text_image` of `bert`."""
    vocab_size: Count | Auto = "auto"
    """The vocabulary size of a trained tokenizer, including its special tokens."""
    merges: Location | None = None
    """The merges file for a `bpe` vocabulary file. The default is `merges.txt` in its folder."""
    lowercase: bool | Auto = "auto"
    """Whether a `bert` tokenizer lower-cases text (`do_lower_case`). `auto` is true, unless over 5%
    of the vocabulary file's words are capitalised."""
    special_tokens: SpecialTokens | None = None
    """The special tokens for the roles `bos`, `eos`, `unk`, `pad`, `cls`, `sep`, `mask` and
    `sentinel`, as in `{mask: <gap>}`."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with the tokenizer."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_kind_alias(cls, values: Any) -> Any:
        """Map TencentPretrain's two image tokenizer names to the text tokenizer that each implies.

        The image half needs no setting: an objective that needs an image tokenizer always gets one.
        """
        kind = isinstance(values, dict) and _KIND_ALIASES.get(str(values.get("kind")))
        return values | {"kind": kind} if kind else values

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.merges and not (self.path and self.kind in ("auto", "bpe")):
            raise ValueError("merges goes with a bpe vocabulary. Name that with path.")
        if self.kind == "xlmroberta" and not self.path:
            raise ValueError("kind xlmroberta reads a SentencePiece model. Name it with path.")
        if self.kind == "virtual" and self.path:
            raise ValueError("kind virtual has no vocabulary. Remove path.")
        may_be_bert = self.kind == "bert" or (self.kind == "auto" and self.path)
        if self.lowercase is True and not may_be_bert:
            raise ValueError("only kind bert lower-cases. Set that kind, or remove lowercase.")
        return self


class ExtendOptions(Section):
    """The options of `pretrainer tokenizer extend`."""

    add: Count
    init: Literal["mean", "bigrams"] = "mean"


class CountOptions(Section):
    """The options for building a vocabulary by counting characters or words."""

    kind: Literal["char", "space"]
    min_count: Count
