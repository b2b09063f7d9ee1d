"""Inference with text encoders: filling masks, and embedding texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.inference.decode_state import pad_prompts
from pretrainer.inference.prompts import (
    ANY_MASK,
    add_special_tokens,
    batches_by_length,
    encode_with_masks,
)
from pretrainer.model_io.sentence_settings import SentenceSettings
from pretrainer.models.base import ModelBase
from pretrainer.nn.heads import pool
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.tokenization.tokenizer import Tokenizer

BATCH_TOKENS = 4096


def _batches(
    model: ModelBase, rows: Sequence[list[int]]
) -> Iterator[tuple[list[int], SequenceBatch]]:
    for indices in batches_by_length(rows, BATCH_TOKENS):
        yield indices, pad_prompts([rows[index] for index in indices], model.device)


def _masked_rows(tokenizer: Tokenizer, texts: Sequence[str], limit: int) -> list[list[int]]:
    """Encode the texts, and require that each has a mask and loses none to truncation."""
    mask = tokenizer.special_ids["mask"]
    untruncated = [encode_with_masks(tokenizer, text) for text in texts]
    rows = add_special_tokens(tokenizer, untruncated, limit)
    for text, ids, row in zip(texts, untruncated, rows, strict=True):
        if mask not in ids:
            raise UserError(f"{text[:60]!r} has no mask. Write {ANY_MASK} for each hidden token.")
        if row.count(mask) < ids.count(mask):
            raise UserError(f"{text[:60]!r} has a mask beyond {limit:,} tokens. Shorten the text.")
    return rows


@torch.no_grad()
def fill_masks(
    model: ModelBase, tokenizer: Tokenizer, texts: Sequence[str], top_k: int
) -> dict[str, Any]:
    """Return the likeliest tokens at each mask, and the texts filled in with the best ones."""
    rows = _masked_rows(tokenizer, texts, model.arch.max_positions)
    guesses: list[list[Any]] = [[] for _ in rows]
    for indices, batch in _batches(model, rows):
        real: Any = batch.token_mask
        masks = (batch.tokens == tokenizer.special_ids["mask"]) & real
        probs = model.masked_logits(batch, masks).softmax(-1)
        scores, ids = probs[:, : tokenizer.size].topk(min(top_k, tokenizer.size))
        for (row, position), best, top in zip(masks.nonzero().tolist(), ids, scores, strict=True):
            rows[indices[row]][position] = int(best[0])
            guesses[indices[row]].append(
                [
                    {"token": tokenizer.decode([token]).strip(), "id": token, "score": score}
                    for token, score in zip(best.tolist(), top.tolist(), strict=True)
                ]
            )
    before, _, after = tokenizer.special_template
    filled = [tokenizer.decode(row[len(before) : len(row) - len(after)]).strip() for row in rows]
    return {"text": filled[0], "texts": filled, "masks": guesses}


def to_output_vectors(pooled: Tensor, normalize: bool) -> np.ndarray:
    """Return pooled vectors as an array, scaled to unit length if `normalize` is set."""
    return (F.normalize(pooled) if normalize else pooled).cpu().numpy()


@torch.no_grad()
def embed_texts(
    model: ModelBase,
    tokenizer: Tokenizer,
    texts: Sequence[str],
    settings: SentenceSettings,
    prompt: str = "",
) -> np.ndarray:
    """Return a vector for each text, with `prompt` put before it."""
    arch = model.arch
    heads = getattr(model, "heads", {})
    if prompt and settings.parses_special_tokens:
        parsing = tokenizer.with_special_token_parsing()
        if parsing.encode(prompt) != tokenizer.encode(prompt):  # the prompt holds a special token
            tokenizer = parsing
    encoded = [encoding.ids for encoding in tokenizer.encode_batch([prompt + x for x in texts])]
    limit = min(arch.max_positions, settings.max_length or arch.max_positions)
    rows = add_special_tokens(tokenizer, encoded, limit)
    done = 0
    width = arch.head.feature_size or arch.hidden_size
    vectors = np.empty((len(rows), min(width, settings.truncate_dim or width)), np.float32)
    with Progress("Embedding", len(rows)) as progress:
        for indices, batch in _batches(model, rows):
            pooled = pool(model.encode(batch), batch, settings.pooling)
            if "clr" in heads:
                pooled = heads["clr"].project(pooled, second=False)
            vectors[indices] = to_output_vectors(pooled, settings.normalize)[:, : vectors.shape[1]]
            done += len(indices)
            progress.update(done)
    return vectors


def whiten_vectors(vectors: np.ndarray, size: int) -> np.ndarray:
    """Whiten vectors to their `size` principal components, and normalise them (Su et al., 2021)."""
    centred = vectors - vectors.mean(0, dtype=np.float64)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    rank = int((variances > 1e-10 * variances[-1]).sum())
    if size > rank:
        raise UserError(f"--whiten: these vectors span {rank} directions. Lower it, or give more.")
    white = centred @ (directions[:, -size:] / np.sqrt(variances[-size:]))[:, ::-1]
    return (white / np.linalg.norm(white, axis=1, keepdims=True).clip(1e-30)).astype(np.float32)
