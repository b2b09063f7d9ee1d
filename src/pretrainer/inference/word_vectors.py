"""Exports token embeddings, and finds a word's nearest tokens by cosine similarity."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pretrainer.core.console import Progress, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic
from pretrainer.inference.prompts import add_special_tokens
from pretrainer.inference.text_encoder import BATCH_TOKENS
from pretrainer.models.base import ModelBase
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.tokenization.tokenizer import Tokenizer

Neighbours = list[dict[str, Any]]


def _escape_whitespace(token: str) -> str:
    """Replace whitespace with its hex code, since spaces separate the fields of a line."""
    return re.sub(r"\s", lambda match: f"<0x{ord(match[0]):02X}>", token)


def write_vectors(embeddings: Tensor, tokenizer: Tokenizer, path: Path) -> int:
    """Write word2vec's text format, and return the number of tokens."""
    tokens = sorted(tokenizer.vocabulary.items(), key=lambda entry: entry[1])
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f"{len(tokens)} {embeddings.shape[1]}\n")
        for token, token_id in tokens:
            values = " ".join(f"{value:.9g}" for value in embeddings[token_id].tolist())
            file.write(f"{_escape_whitespace(token)} {values}\n")
    return len(tokens)


def _word_ids(tokenizer: Tokenizer, word: str) -> list[int]:
    """Return a word's shortest encoding without an unknown token, or [] if there is none."""
    spellings = [tokenizer.encode(f" {word}"), tokenizer.encode(word)]
    if word in tokenizer.vocabulary:
        spellings.append([tokenizer.vocabulary[word]])
    known = [ids for ids in spellings if ids and tokenizer.unknown_id not in ids]
    return min(known, key=len, default=[])


def candidate_ids(tokenizer: Tokenizer, words: Sequence[str] | None) -> list[int]:
    """Return the ids of the `words` that are one token, or else of all ordinary tokens."""
    if words is None:
        return sorted(set(tokenizer.vocabulary.values()) - tokenizer.all_special_ids)
    encodings = [_word_ids(tokenizer, word) for word in words]
    if multi_token := [word for word, ids in zip(words, encodings, strict=True) if len(ids) != 1]:
        warn(
            f"leaving out {len(multi_token):,} candidate(s) that are not one token: "
            f"{multi_token[0]!r}"
        )
    return sorted({ids[0] for ids in encodings if len(ids) == 1})


def _top_neighbours(tokenizer: Tokenizer, ids: list[int], scores: Tensor, top_k: int) -> Neighbours:
    best, positions = scores.topk(min(top_k, len(ids)))
    return [
        {"token": tokenizer.readable_token(ids[position]), "score": score}
        for position, score in zip(positions.tolist(), best.tolist(), strict=True)
    ]


def nearest_by_embedding(
    embeddings: Tensor,
    tokenizer: Tokenizer,
    words: Sequence[str],
    candidates: list[int],
    top_k: int,
) -> Iterator[Neighbours]:
    """Yield each word's nearest tokens by embedding. A word of several tokens uses their mean."""
    units = normalize(embeddings[: tokenizer.size].float())
    for word in words:
        if not (ids := _word_ids(tokenizer, word)):
            warn(f"{word!r} is not in the vocabulary, so it has no neighbours.")
        others = [token_id for token_id in candidates if [token_id] != ids and ids]
        scores = units @ normalize(embeddings[ids].float().mean(0), dim=0)
        yield _top_neighbours(tokenizer, others, scores[others], top_k)


@torch.no_grad()
def nearest_in_context(
    model: ModelBase, tokenizer: Tokenizer, word: str, text: str, candidates: list[int], top_k: int
) -> Neighbours:
    """Return the nearest tokens to `word` in `text`, by the encoder's hidden states.

    Each candidate in turn replaces the first occurrence of the word.
    """
    (row,) = add_special_tokens(tokenizer, [tokenizer.encode(text)], model.arch.max_positions)
    spellings = [tokenizer.encode(x) for x in (word, f" {word}")]
    word_ids = {ids[0] for ids in spellings if len(ids) == 1} - {tokenizer.unknown_id}
    position = next((i for i, token_id in enumerate(row) if token_id in word_ids), None)
    if position is None:
        raise UserError(f"{word!r} is not one token of {text[:60]!r}. Name a word that is.")
    others = [token_id for token_id in candidates if token_id != row[position]]
    states = []
    with Progress("Comparing", len(others)) as progress:
        for batch in torch.tensor([row[position], *others]).split(max(1, BATCH_TOKENS // len(row))):
            rows = torch.tensor(row).repeat(len(batch), 1)
            rows[:, position] = batch
            hidden = model.encode(SequenceBatch(rows.to(model.device)))
            states.append(normalize(hidden[:, position]).cpu())
            progress.update(min(len(others), len(states) * len(states[0])))
    vectors = torch.cat(states)
    return _top_neighbours(tokenizer, others, vectors[1:] @ vectors[0], top_k)
