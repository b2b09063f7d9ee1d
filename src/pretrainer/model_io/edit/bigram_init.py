"""Gives the embeddings of new tokens what a text's bigram counts say about them.

The mean of a token's subwords says little if those are bytes, as they are for a script that the
model hardly knows. A short run then spends its tokens on learning which token follows which, and
counting finds that out from the whole sample in seconds.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.models.base import ModelBase
from pretrainer.nn.distillation_loss import LazyLogits
from pretrainer.nn.loss import cap_logits

FEATURE_SHARE = 0.7  # of the hidden size
# As a share of an old row's distance from the mean. Longer features make a model forget more.
FEATURE_NORM = 0.55
MAX_RANK = 256
PROBE_WINDOWS = 8
PROBE_LENGTH = 128
CALIBRATION_ROUNDS = 15


def bigram_features(ids: Tensor, vocab_size: int, rank: int) -> Tensor:
    """Return a unit vector of `2 * rank` features for each token, or zeros if it does not occur.

    The first half describes what follows the token, and the second what precedes it. They are the
    singular vectors of the logarithms of the bigram counts.
    """
    used, dense_ids = ids.unique(return_inverse=True)
    pairs, counts = (dense_ids[:-1] * len(used) + dense_ids[1:]).unique(return_counts=True)
    indices = torch.stack([pairs // len(used), pairs % len(used)])
    matrix = torch.sparse_coo_tensor(
        indices, counts.float().log1p(), (len(used), len(used)), check_invariants=False
    )
    left, values, right = torch.svd_lowrank(matrix, q=min(rank, len(used)))
    halves = [F.normalize((side - side.mean(0)) * values.sqrt(), dim=1) for side in (left, right)]
    features = torch.zeros(vocab_size, 2 * rank)
    features[used] = torch.cat([F.pad(half, (0, rank - len(values))) for half in halves], 1)
    return features / 2**0.5


def _probe(model: ModelBase, ids: Tensor) -> LazyLogits:
    """Run the model on evenly spaced windows of the text."""
    length = min(PROBE_LENGTH, model.arch.max_positions, len(ids))
    starts = np.linspace(0, len(ids) - length, PROBE_WINDOWS, dtype=int)
    return model.lazy_logits({"inputs": torch.stack([ids[x : x + length] for x in starts])})


def _match_frequencies(logits: LazyLogits, frequencies: Tensor, new: slice) -> None:
    """Shift the new tokens' output rows until their mean probabilities are their frequencies.

    Most heads have no bias. But hidden states share a large mean, so there is a direction whose
    product with each of them is near 1, and moving a row along it acts as a bias.
    """
    hidden = logits.hidden
    moments = hidden.T @ hidden / len(hidden)
    ridge = 0.01 * moments.diag().mean() * torch.eye(len(moments))
    direction = torch.linalg.solve(moments + ridge, hidden.mean(0))
    scores = F.linear(hidden, logits.weight, logits.bias)
    old_total = cap_logits(scores[:, : new.start], logits.cap).logsumexp(1, keepdim=True)
    gains = (hidden @ direction)[:, None]
    shifts = torch.zeros(new.stop - new.start)
    for _ in range(CALIBRATION_ROUNDS):
        shifted = cap_logits(scores[:, new] + gains * shifts, logits.cap)
        log_probs = shifted - torch.logaddexp(old_total, shifted.logsumexp(1, keepdim=True))
        shifts += (frequencies[new] * len(hidden)).log() - log_probs.logsumexp(0)
    logits.weight[new] += shifts[:, None] * direction


@torch.no_grad()
def add_bigram_features(model: ModelBase, ids: Tensor, new: slice) -> None:
    """Change the rows `new` of a causal model's embeddings and output head, in place.

    `ids` is the text. The features go in the directions in which the last hidden states are
    smallest, so they hardly change any logit until training teaches the blocks to use them.
    """
    hidden = _probe(model, ids).hidden
    width = hidden.shape[1]
    rank = min(MAX_RANK, round(FEATURE_SHARE * width / 2))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        features = bigram_features(ids, new.stop, rank)[new]
        rotation = torch.linalg.qr(torch.randn(2 * rank, 2 * rank)).Q
    quietest = torch.linalg.eigh(hidden.T @ hidden).eigenvectors[:, : 2 * rank]
    offsets = features @ rotation @ quietest.T
    for name in model.vocab_parameters():
        weight = model.get_parameter(name)
        if weight.shape[1:] == (width,):
            old = weight[: new.start]
            weight[new] += offsets * FEATURE_NORM * (old - old.mean(0)).norm(dim=1).median()
    counts = ids.bincount(minlength=new.stop) + 0.1
    _match_frequencies(_probe(model, ids), counts / counts.sum(), new)
