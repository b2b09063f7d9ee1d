"""The token table of a GGUF file, and what every kind of tokenizer needs to fill it."""

from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType

from pretrainer.core.errors import UserError

Spec = dict[str, Any]  # a parsed tokenizer.json, or a part of one


@dataclass
class Vocabulary:
    """A tokenizer in llama.cpp's terms. `tokens`, `types` and `scores` are indexed by id."""

    tokens: list[str]
    types: list[int]
    model: str = ""  # llama.cpp's name for the algorithm: gpt2, llama, t5 or bert
    pre: str = "default"  # its name for the pattern that splits text into words
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    add_space_prefix: bool = False
    remove_extra_whitespaces: bool = False
    character_map: bytes = b""
    special_ids: dict[str, int] = field(default_factory=dict)  # by role, such as "eos"
    add_bos: bool = False
    add_eos: bool = False
    differences: list[str] = field(default_factory=list)  # where llama.cpp gives other ids


def unsupported(reason: str, fix: str = "") -> UserError:
    """Return the error for a tokenizer that llama.cpp cannot reproduce."""
    fix = fix or "Train with another tokenizer, or serve the model with transformers."
    return UserError(
        f"The model's tokenizer cannot be written to GGUF: {reason}, so llama.cpp would give "
        f"other token ids. {fix}"
    )


def steps_of(step: Spec | None) -> list[Spec]:
    """Return the steps of a normalizer, pre-tokenizer or post-processor as a flat list."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    parts = next(value for value in step.values() if isinstance(value, list))
    return [inner for part in parts for inner in steps_of(part)]


def describe(steps: list[Spec]) -> str:
    """Name the steps of a pipeline for an error message."""
    names = []
    for step in steps:
        pattern = next(iter(step.get("pattern", {}).values()), None)
        names.append(step["type"] if pattern is None else f"{step['type']}({pattern!r})")
    return " + ".join(names) or "none"


def token_table(spec: Spec, rows: int) -> Vocabulary:
    """Return the tokens and their types, with a filler for each of `rows` that has no token."""
    entries = spec["model"]["vocab"]
    if isinstance(entries, list):
        by_id = {token_id: piece for token_id, (piece, _) in enumerate(entries)}
    else:
        by_id = {token_id: token for token, token_id in entries.items()}
    by_id |= {token["id"]: token["content"] for token in spec["added_tokens"]}
    if (size := max(by_id, default=-1) + 1) > rows:
        raise UserError(
            f"The tokenizer has ids up to {size - 1:,}, but the model embeds only {rows:,} "
            "tokens. Put the tokenizer that the model was trained with into its folder."
        )
    tokens = [by_id.get(token_id) or f"[PAD{token_id}]" for token_id in range(rows)]
    types = [int(TokenType.NORMAL if by_id.get(n) else TokenType.UNUSED) for n in range(rows)]
    for token in spec["added_tokens"]:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    return Vocabulary(tokens, types)
