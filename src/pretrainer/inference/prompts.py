"""Encodes users' texts as the token ids that a model expects, and batches them."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from pretrainer.core.console import warn
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer

ANY_MASK = "[MASK]"  # stands for the mask token, whatever a tokenizer calls it


def is_answering_model(arch: Architecture, training: Mapping[str, Any]) -> bool:
    """Return whether the model answers a prompt with a separate text, rather than continuing it."""
    name = training.get("objective", {}).get("name")
    on_pairs = name in OBJECTIVES.names() and OBJECTIVES[name].layout == "pairs"
    return on_pairs or arch.decoder_layers > 0 or arch.mask == "causal_with_prefix"


def encode_with_masks(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a text, and turn any mask or sentinel token written in it into that token's id."""
    special_ids = list(tokenizer.sentinels)
    if (mask := tokenizer.special_ids.get("mask")) is not None:
        text = text.replace(ANY_MASK, tokenizer.id_to_token(mask) or "")
        special_ids.append(mask)
    return tokenizer.encode_with_placeholders(text, special_ids)


def add_special_tokens(
    tokenizer: Tokenizer, rows: Sequence[list[int]], limit: int | None
) -> list[list[int]]:
    """Add the special tokens to each row, truncating it so that the total is at most `limit`."""
    before, _, after = tokenizer.special_template
    room = limit and limit - len(before) - len(after)
    if room and (num_long := sum(len(row) > room for row in rows)):
        warn(f"{num_long:,} text(s) exceed the model's {limit:,} tokens and are cut there.")
    return [[*before, *row[:room], *after] or [tokenizer.start_id or 0] for row in rows]


def batches_by_length(
    rows: Sequence[Sized], max_tokens: int, max_rows: int | None = None
) -> Iterator[list[int]]:
    """Yield batches of row indices, longest rows first, so that they need little padding."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    start = 0
    while start < len(order):
        count = max(1, min(max_tokens // len(rows[order[start]]), max_rows or len(rows)))
        yield order[start : start + count]
        start += count
