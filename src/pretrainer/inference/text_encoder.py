"""What encoders are asked: the words behind masks, and a vector for each text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.core.config import value_or
from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.inference.config import Embedding
from pretrainer.inference.decode_state import padded
from pretrainer.inference.prompts import ANY_MASK, framed, like_lengths, with_blanks
from pretrainer.models.base import ModelBase
from pretrainer.nn.heads import pool
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.tokenization.tokenizer import Tokenizer

BATCH_TOKENS = 4096


def _batches(
    model: ModelBase, rows: Sequence[list[int]]
) -> Iterator[tuple[list[int], SequenceBatch]]:
    for numbers in like_lengths(rows, BATCH_TOKENS):
        yield numbers, padded([rows[number] for number in numbers], model.device)


def _masked_rows(tokenizer: Tokenizer, texts: Sequence[str], limit: int) -> list[list[int]]:
    mask = tokenizer.special["mask"]
    whole = [with_blanks(tokenizer, text) for text in texts]
    rows = framed(tokenizer, whole, limit)
    for text, ids, row in zip(texts, whole, rows, strict=True):
        if mask not in ids:
            raise UserError(f"{text[:60]!r} has no mask. Write {ANY_MASK} for each hidden token.")
        if row.count(mask) < ids.count(mask):
            raise UserError(f"{text[:60]!r} has a mask beyond {limit:,} tokens. Shorten the text.")
    return rows


def _logits_at(model: Any, rows: SequenceBatch, places: Tensor) -> Tensor:
    if model.arch.hf_model:  # whose head cannot be run apart
        batch = {"inputs": rows.tokens, "inputs.lengths": rows.lengths}
        return model(batch, returns="logits")["mlm"][places]
    return model.heads["mlm"](model.encode(rows)[places], model.active_kernels)


@torch.no_grad()
def fill_masks(
    model: ModelBase, tokenizer: Tokenizer, texts: Sequence[str], top_k: int
) -> dict[str, Any]:
    """Return the likeliest tokens at each mask, and the texts with the first of them put in."""
    rows = _masked_rows(tokenizer, texts, model.arch.max_positions)
    guesses: list[list[Any]] = [[] for _ in rows]
    for numbers, batch in _batches(model, rows):
        real: Any = batch.real
        masks = (batch.tokens == tokenizer.special["mask"]) & real
        chances = _logits_at(model, batch, masks).softmax(-1)
        scores, ids = chances[:, : tokenizer.size].topk(min(top_k, tokenizer.size))
        for (row, place), best, top in zip(masks.nonzero().tolist(), ids, scores, strict=True):
            rows[numbers[row]][place] = int(best[0])
            guesses[numbers[row]].append(
                [
                    {"token": tokenizer.decode([number]).strip(), "id": number, "score": score}
                    for number, score in zip(best.tolist(), top.tolist(), strict=True)
                ]
            )
    before, _, after = tokenizer.frame
    filled = [tokenizer.decode(row[len(before) : len(row) - len(after)]).strip() for row in rows]
    return {"text": filled[0], "texts": filled, "masks": guesses}


def finished_vectors(pooled: Tensor, options: Embedding) -> np.ndarray:
    return (F.normalize(pooled) if options.normalize else pooled).cpu().numpy()


@torch.no_grad()
def embed_texts(
    model: ModelBase, tokenizer: Tokenizer, texts: Sequence[str], options: Embedding, limit: int
) -> np.ndarray:
    """A text is cut at `limit` tokens."""
    arch, heads = model.arch, getattr(model, "heads", {})
    pooling = value_or(
        options.pooling, arch.head.pooling if arch.head.labels or "clr" in heads else "mean"
    )
    encoded = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    rows, done = framed(tokenizer, encoded, limit), 0
    vectors = np.empty((len(rows), arch.head.feature_size or arch.hidden_size), np.float32)
    with Progress("Embedding", len(rows)) as progress:
        for numbers, batch in _batches(model, rows):
            pooled = pool(model.encode(batch), batch, pooling)
            pooled = heads["clr"].project(pooled, False) if "clr" in heads else pooled
            vectors[numbers] = finished_vectors(pooled, options)
            progress.update(done := done + len(numbers))
    return vectors


def whitened(vectors: np.ndarray, size: int) -> np.ndarray:
    """Keep the `size` main directions at equal variance, at the length 1 (Su et al., 2021)."""
    centred = vectors - vectors.mean(0, dtype=np.float64)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    if size > (rank := int((variances > 1e-10 * variances[-1]).sum())):
        raise UserError(f"--whiten: these vectors span {rank} directions. Lower it, or give more.")
    white = centred @ (directions[:, -size:] / np.sqrt(variances[-size:]))[:, ::-1]
    return (white / np.linalg.norm(white, axis=1, keepdims=True).clip(1e-30)).astype(np.float32)
