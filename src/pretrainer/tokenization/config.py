"""The `tokenizer` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from pretrainer.core.config import Auto, Count, Location, Section

Kind = Literal["bpe", "wordpiece", "unigram", "bert", "char", "space", "xlmroberta", "virtual"]
SpecialRole = Literal["bos", "eos", "unk", "pad", "cls", "sep", "mask", "sentinel"]
_WITH_IMAGES = {"image": "virtual", "text_image": "bert"}


def _roles(value: Any) -> Any:
    """Take `mask_token`, as special-tokens maps spell it, for `mask`."""
    if isinstance(value, dict):
        return {str(role).removesuffix("_token"): token for role, token in value.items()}
    return value


class TokenizerConfig(Section):
    path: Location | None = None
    """A folder, run, Hub name, `tokenizer.json`, SentencePiece `.model` or vocabulary file. The
    default is the model's own, or else one is trained."""
    kind: Kind | Auto = "auto"
    """What to train (`auto` is `bpe`), or how to read the file. `image` and `text_image` mean
    `virtual` and `bert`."""
    vocab_size: Count | Auto = "auto"
    """Tokens to learn, special ones included."""
    merges: Location | None = None
    """The merges of a `bpe` vocabulary file. The default is `merges.txt` beside it."""
    lowercase: bool | Auto = "auto"
    """For `bert`. `auto` is true, unless over 5% of the vocabulary file's words have capitals."""
    special_tokens: Annotated[dict[SpecialRole, str], BeforeValidator(_roles)] | None = None
    """Tokens for the roles `bos`, `eos`, `unk`, `pad`, `cls`, `sep`, `mask` and `sentinel`, as in
    `{mask: <gap>}`."""
    trust_remote_code: bool = False
    """Let a tokenizer's own Python code run."""

    @model_validator(mode="before")
    @classmethod
    def _kinds_with_images(cls, values: Any) -> Any:
        """TencentPretrain's names. An objective that needs an image tokenizer gets one anyway."""
        kind = isinstance(values, dict) and _WITH_IMAGES.get(str(values.get("kind")))
        return values | {"kind": kind} if kind else values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.merges and not (self.path and self.kind in ("auto", "bpe")):
            raise ValueError("merges goes with a bpe vocabulary. Name that with path.")
        if self.kind == "xlmroberta" and not self.path:
            raise ValueError("kind xlmroberta reads a SentencePiece model. Name it with path.")
        if self.kind == "virtual" and self.path:
            raise ValueError("kind virtual has no vocabulary. Remove path.")
        if (
            self.lowercase is True
            and self.kind != "bert"
            and (self.kind != "auto" or not self.path)
        ):
            raise ValueError("only kind bert lower-cases. Set that kind, or remove lowercase.")
        return self


class Extension(Section):
    add: Count


class Counting(Section):
    kind: Literal["char", "space"]
    min_count: Count
