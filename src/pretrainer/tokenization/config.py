"""The `tokenizer` section."""

from typing import Literal

from pretrainer.core.config import Auto, Count, Location, Section

Kind = Literal["bpe", "wordpiece", "unigram"]


class TokenizerConfig(Section):
    path: Location | None = None
    kind: Kind = "bpe"
    vocab_size: Count | Auto = "auto"
    trust_remote_code: bool = False
