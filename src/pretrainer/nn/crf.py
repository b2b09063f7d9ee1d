"""A linear-chain conditional random field over tags (Lafferty et al., 2001).

Logits are (batch, words, tags), with padding at the ends of the rows. `transitions[i, j]` scores
the tag j after the tag i. Its last row scores a first tag, and its last column a last one.
"""

import torch
from torch import Tensor

from pretrainer.nn.config import IGNORE


def _real_part(logits: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the columns that are only padding, unless the host would wait for a GPU to know them."""
    longest = int(real.sum(1).max()) if real.is_cpu else real.shape[1]
    return logits[:, :longest].float(), real[:, :longest]


def path_loss(logits: Tensor, tags: Tensor, transitions: Tensor) -> Tensor:
    """Return the sum over rows of the negative log-probability of their `tags`."""
    logits, real = _real_part(logits, tags != IGNORE)
    tags, edge = tags[:, : real.shape[1]].clamp(min=0), len(transitions) - 1
    before = torch.cat([torch.full_like(tags[:, :1], edge), tags[:, :-1]], dim=1)
    steps = logits.gather(2, tags[..., None])[..., 0] + transitions[before, tags]
    last = tags.gather(1, real.sum(1, keepdim=True) - 1)[:, 0]
    true = (steps * real).sum(1) + transitions[last, edge]
    totals = transitions[edge, :edge] + logits[:, 0]
    for word in range(1, logits.shape[1]):
        further = (totals[..., None] + transitions[:edge, :edge]).logsumexp(1) + logits[:, word]
        totals = torch.where(real[:, word, None], further, totals)
    return ((totals + transitions[:edge, edge]).logsumexp(1) - true).sum()


@torch.no_grad()
def best_paths(logits: Tensor, real: Tensor, transitions: Tensor) -> Tensor:
    """Return each row's likeliest tags, by Viterbi's algorithm."""
    paths, edge = torch.zeros_like(real, dtype=torch.long), len(transitions) - 1
    logits, real = _real_part(logits, real)
    totals, origins = transitions[edge, :edge] + logits[:, 0], []
    unchanged = torch.arange(edge, device=logits.device)
    for word in range(1, logits.shape[1]):
        best, origin = (totals[..., None] + transitions[:edge, :edge]).max(1)
        totals = torch.where(real[:, word, None], best + logits[:, word], totals)
        origins.append(torch.where(real[:, word, None], origin, unchanged))
    paths[:, len(origins)] = (totals + transitions[:edge, edge]).argmax(1)
    for word in reversed(range(len(origins))):
        paths[:, word] = origins[word].gather(1, paths[:, word + 1, None])[:, 0]
    return paths
