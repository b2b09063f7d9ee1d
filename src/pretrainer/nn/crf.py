"""A linear-chain conditional random field over tags (Lafferty et al., 2001).

Logits are (batch, words, tags), padded on the right. `transitions[i, j]` is the score of tag j
after tag i. Its last row scores the first tag of a sequence, and its last column the last tag.
"""

import torch
from torch import Tensor

from pretrainer.nn.config import IGNORE


def _trim_padding(logits: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the columns that hold only padding. On a GPU that would need a sync, so keep them."""
    longest = int(real.sum(1).max()) if real.is_cpu else real.shape[1]
    return logits[:, :longest].float(), real[:, :longest]


def path_loss(logits: Tensor, tags: Tensor, transitions: Tensor) -> Tensor:
    """Return the negative log-likelihood of `tags`, summed over the batch."""
    logits, real = _trim_padding(logits, tags != IGNORE)
    tags = tags[:, : real.shape[1]].clamp(min=0)
    edge = len(transitions) - 1
    previous = torch.cat([torch.full_like(tags[:, :1], edge), tags[:, :-1]], dim=1)
    steps = logits.gather(2, tags[..., None])[..., 0] + transitions[previous, tags]
    last = tags.gather(1, real.sum(1, keepdim=True) - 1)[:, 0]
    true_score = (steps * real).sum(1) + transitions[last, edge]
    totals = transitions[edge, :edge] + logits[:, 0]
    for word in range(1, logits.shape[1]):
        extended = (totals[..., None] + transitions[:edge, :edge]).logsumexp(1) + logits[:, word]
        totals = torch.where(real[:, word, None], extended, totals)
    return ((totals + transitions[:edge, edge]).logsumexp(1) - true_score).sum()


@torch.no_grad()
def best_paths(logits: Tensor, real: Tensor, transitions: Tensor) -> Tensor:
    """Return each row's likeliest tags, by Viterbi's algorithm."""
    paths = torch.zeros_like(real, dtype=torch.long)
    edge = len(transitions) - 1
    logits, real = _trim_padding(logits, real)
    totals = transitions[edge, :edge] + logits[:, 0]
    backpointers = []
    unchanged = torch.arange(edge, device=logits.device)
    for word in range(1, logits.shape[1]):
        best, backpointer = (totals[..., None] + transitions[:edge, :edge]).max(1)
        totals = torch.where(real[:, word, None], best + logits[:, word], totals)
        backpointers.append(torch.where(real[:, word, None], backpointer, unchanged))
    paths[:, len(backpointers)] = (totals + transitions[:edge, edge]).argmax(1)
    for word in reversed(range(len(backpointers))):
        paths[:, word] = backpointers[word].gather(1, paths[:, word + 1, None])[:, 0]
    return paths
