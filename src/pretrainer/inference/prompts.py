"""Users' texts as the tokens that a model expects."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from pretrainer.core.console import notice
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer

ANY_MASK = "[MASK]"  # stands for the mask token, whatever a tokenizer calls it


def answers(arch: Architecture, training: Mapping[str, Any]) -> bool:
    """Whether the model writes a text of its own for a prompt, rather than going on with it."""
    name = training.get("objective", {}).get("name")
    on_pairs = name in OBJECTIVES.names() and OBJECTIVES[name].layout == "pairs"
    return on_pairs or arch.decoder_layers > 0 or arch.mask == "causal_with_prefix"


def with_blanks(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a text in which the mask and the sentinels stand for themselves."""
    blanks = list(tokenizer.sentinels)
    if (mask := tokenizer.special.get("mask")) is not None:
        text = text.replace(ANY_MASK, tokenizer.token(mask) or "")
        blanks.append(mask)
    return tokenizer.encode_around(text, blanks)


def framed(tokenizer: Tokenizer, rows: Sequence[list[int]], limit: int | None) -> list[list[int]]:
    """Put the special tokens around each row, and cut it on the right to `limit` with them."""
    before, _, after = tokenizer.frame
    room = limit and limit - len(before) - len(after)
    if room and (long := sum(len(row) > room for row in rows)):
        notice(f"Warning: {long:,} text(s) exceed the model's {limit:,} tokens and are cut there.")
    return [[*before, *row[:room], *after] or [tokenizer.start_id or 0] for row in rows]


def like_lengths(
    rows: Sequence[Sized], most_tokens: int, most_rows: int | None = None
) -> Iterator[list[int]]:
    """Yield the rows' numbers in batches that need little padding, the longest first."""
    order, start = sorted(range(len(rows)), key=lambda number: -len(rows[number])), 0
    while start < len(order):
        count = max(1, min(most_tokens // len(rows[order[start]]), most_rows or len(rows)))
        yield order[start : start + count]
        start += count
