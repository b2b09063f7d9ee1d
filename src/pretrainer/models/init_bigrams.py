"""Initial embeddings and an output head with which a causal model starts as a bigram model.

A short run spends most of its tokens on learning which token follows which. Counting finds that
out from far more text in a fraction of a second. The blocks start at zero, so the logits are the
product of the normalised embeddings and the head, which is fitted to the counts here.

With Witten-Bell smoothing, the log-probability of `b` after `a` is `log p(b) + S[a, b]`, up to a
constant for each `a`. `S` is zero for the pairs that never occur, so it is a sparse matrix. The
embeddings are its leading left singular vectors, and the head follows by least squares.
"""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.models import init_local_attention
from pretrainer.models.architecture import Architecture

EMBEDDINGS, HEAD = "embedding.tokens.weight", "heads.lm.weight"
SMOOTHING = 1.5  # pseudo-counts for each distinct token that follows a token
# The fit weighs a token by a power of its frequency: as the first of a pair, and as the second.
ROW_POWER, COLUMN_POWER = 0.7, 0.3
WHITENING = 0.8  # 1 would give every direction of the embeddings the same variance
POWER_ITERATIONS = 2
SHARPENING = 1.2  # least squares underestimates the likeliest tokens
CONSTANT_SHARE = 0.3  # of an embedding's squared norm


def applies(arch: Architecture) -> bool:
    """Return whether the logits of a new model are those of its embeddings and its head alone."""
    embedding = arch.embedding
    return (
        arch.is_causal_lm
        and not arch.hf_model
        and init_local_attention.applies(arch)
        and arch.positions.kinds == ("rotary",)
        and (arch.norm.kind, arch.norm.position) == ("rms", "pre")
        and not (embedding.size or embedding.segments or embedding.scaled)
        and not arch.head.logit_cap
    )


def _count_pairs(windows: np.ndarray, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each distinct pair's first token, second token and count, sorted by the first."""
    ids = windows.astype(np.min_scalar_type(vocab_size**2))
    pairs, counts = np.unique(ids[:, :-1] * vocab_size + ids[:, 1:], return_counts=True)
    first, second = map(torch.from_numpy, np.divmod(pairs.astype(np.int64), vocab_size))
    return first, second, torch.from_numpy(counts).float()


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Tensor:
    """Return a CSR matrix, which multiplies several times as fast as a COO matrix."""
    order = rows.argsort(stable=True)
    starts = F.pad(torch.bincount(rows, minlength=size).cumsum(0), (1, 0))
    with warnings.catch_warnings(action="ignore"):  # that CSR tensors are in beta
        return torch.sparse_csr_tensor(starts, columns[order], values[order], (size, size))


def _power(matrix: Tensor, exponent: float) -> Tensor:
    """Raise a covariance matrix to a negative power, though it may be singular."""
    values, vectors = torch.linalg.eigh(matrix.double())
    values = values.clamp(min=0) + 1e-6 * values[-1] + 1e-12
    return (vectors * values**exponent @ vectors.T).float()


def fit(arch: Architecture, windows: np.ndarray, seed: int) -> dict[str, Tensor]:
    """Return the embeddings and the head by name. Each row of `windows` is a piece of the text.

    No step picks a singular vector's sign or order, so rounding changes the result only slightly.
    """
    size, width = arch.vocab_size, arch.hidden_size
    first, second, counts = _count_pairs(windows, size)
    occurrences = torch.bincount(second, counts, size)
    frequencies = F.normalize(occurrences + 0.5, p=1, dim=0)
    pseudo_counts = SMOOTHING * torch.bincount(first, minlength=size)[first] * frequencies[second]
    values = torch.log1p(counts / pseudo_counts)
    scores, transposed = _sparse(first, second, values, size), _sparse(second, first, values, size)
    weights = F.normalize(frequencies[:, None] ** ROW_POWER, p=1, dim=0)
    column_weights = frequencies[:, None] ** COLUMN_POWER

    # The first columns hold the constant that local attention reads. It is also the head's bias.
    constant = torch.tensor(init_local_attention.CONSTANT)
    constant *= (CONSTANT_SHARE * width / len(constant)) ** 0.5
    shape, generator = (size, width - len(constant)), torch.Generator().manual_seed(seed)

    def project(directions: Tensor) -> Tensor:
        features = scores @ (column_weights * directions)
        return features - weights.T @ features

    directions = torch.randn(shape, generator=generator)
    for _ in range(POWER_ITERATIONS):
        directions = column_weights * (transposed @ (weights * project(directions)))
        directions = directions @ _power(directions.double().T @ directions.double(), -0.5)
    features = project(directions)
    features = F.normalize(features @ _power(features.T @ (weights * features), -WHITENING / 2))
    # Noise keeps apart the tokens of which the counts say little.
    features += F.normalize(torch.randn(shape, generator=generator)) / (1 + occurrences[:, None])
    features = F.normalize(features) * ((1 - CONSTANT_SHARE) * width) ** 0.5

    mean = (weights.T @ features)[0]
    weighted = weights * (features - mean)
    head = SHARPENING * (transposed @ weighted) @ _power((features - mean).T @ weighted, -1)
    bias = frequencies.log() + SHARPENING * (transposed @ weights)[:, 0] - head @ mean
    bias_columns = torch.outer(bias - bias.mean(), constant / constant.square().sum())
    return {
        EMBEDDINGS: arch.embedding_std * torch.cat([constant.expand(size, -1), features], dim=1),
        HEAD: torch.cat([bias_columns, head], dim=1),
    }
