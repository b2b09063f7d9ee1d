"""The vectors of single tokens: as a file, and as neighbours by cosine, with or without context."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic
from pretrainer.inference.prompts import framed
from pretrainer.inference.text_encoder import BATCH_TOKENS
from pretrainer.models.base import ModelBase
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.tokenization.tokenizer import Tokenizer

Neighbours = list[dict[str, Any]]


def _spelt(token: str) -> str:
    """A blank would part a token in a line, so it is written as its code."""
    return re.sub(r"\s", lambda blank: f"<0x{ord(blank[0]):02X}>", token)


def write_vectors(table: Tensor, tokenizer: Tokenizer, path: Path) -> int:
    """Write word2vec's text format, and return the number of tokens."""
    tokens = sorted(tokenizer.vocabulary.items(), key=lambda entry: entry[1])
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f"{len(tokens)} {table.shape[1]}\n")
        for token, number in tokens:
            values = " ".join(f"{value:.9g}" for value in table[number].tolist())
            file.write(f"{_spelt(token)} {values}\n")
    return len(tokens)


def _ids(tokenizer: Tokenizer, word: str) -> list[int]:
    """Return the word as it stands inside a text. That is nothing, if some of it is unknown."""
    spellings = [tokenizer.encode(f" {word}"), tokenizer.encode(word)]
    spellings += [[tokenizer.vocabulary[word]]] if word in tokenizer.vocabulary else []
    known = [ids for ids in spellings if ids and tokenizer.unknown_id not in ids]
    return min(known, key=len, default=[])


def candidate_ids(tokenizer: Tokenizer, words: Sequence[str] | None) -> list[int]:
    if words is None:
        return sorted(set(tokenizer.vocabulary.values()) - tokenizer.reserved)
    found = [_ids(tokenizer, word) for word in words]
    if odd := [word for word, ids in zip(words, found, strict=True) if len(ids) != 1]:
        notice(f"Warning: leaving out {len(odd):,} candidate(s) that are not one token: {odd[0]!r}")
    return sorted({ids[0] for ids in found if len(ids) == 1})


def _best(tokenizer: Tokenizer, ids: list[int], scores: Tensor, top_k: int) -> Neighbours:
    best, places = scores.topk(min(top_k, len(ids)))
    return [
        {"token": tokenizer.readable_token(ids[place]), "score": score}
        for place, score in zip(places.tolist(), best.tolist(), strict=True)
    ]


def nearest_rows(
    table: Tensor, tokenizer: Tokenizer, words: Sequence[str], among: list[int], top_k: int
) -> Iterator[Neighbours]:
    """A word of several tokens is their mean."""
    units = normalize(table[: tokenizer.size].float())
    for word in words:
        if not (ids := _ids(tokenizer, word)):
            notice(f"Warning: {word!r} is not in the vocabulary, so it has no neighbours.")
        others = [number for number in among if [number] != ids and ids]
        scores = units @ normalize(table[ids].float().mean(0), dim=0)
        yield _best(tokenizer, others, scores[others], top_k)


@torch.no_grad()
def nearest_in_context(
    model: ModelBase, tokenizer: Tokenizer, word: str, text: str, among: list[int], top_k: int
) -> Neighbours:
    """Put each candidate in the word's first place, and compare the encoder's states there."""
    (row,) = framed(tokenizer, [tokenizer.encode(text)], model.arch.max_positions)
    spellings = [tokenizer.encode(x) for x in (word, f" {word}")]
    own = {ids[0] for ids in spellings if len(ids) == 1} - {tokenizer.unknown_id}
    if (place := next((n for n, number in enumerate(row) if number in own), None)) is None:
        raise UserError(f"{word!r} is not one token of {text[:60]!r}. Name a word that is.")
    others, states = [number for number in among if number != row[place]], []
    with Progress("Comparing", len(others)) as progress:
        for some in torch.tensor([row[place], *others]).split(max(1, BATCH_TOKENS // len(row))):
            rows = torch.tensor(row).repeat(len(some), 1)
            rows[:, place] = some
            states.append(
                normalize(model.encode(SequenceBatch(rows.to(model.device)))[:, place]).cpu()
            )
            progress.update(min(len(others), len(states) * len(states[0])))
    vectors = torch.cat(states)
    return _best(tokenizer, others, vectors[1:] @ vectors[0], top_k)
