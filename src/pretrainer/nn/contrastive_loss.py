"""The contrastive loss (Radford et al., 2021), with negatives from every rank and micro-batch.

An optimizer step takes two passes, as in GradCache (Gao et al., 2021). The first computes all the
vectors and the loss's gradient for each. The second backpropagates those gradients through the
model, one micro-batch at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pretrainer.parallel.device import random_state, set_random_state

MAX_LOGIT_SCALE = 100.0
RECALL_CUTOFFS = (5, 10)


def _similarity_logits(local: Tensor, gathered: Tensor, scale: Tensor) -> list[Tensor]:
    """Return the text-to-image and the image-to-text logits of (examples, 2, size) vectors."""
    return [scale * local[:, side] @ gathered[:, 1 - side].T for side in (0, 1)]


def _loss(logits: Sequence[Tensor], labels: Tensor) -> Tensor:
    return torch.stack([F.cross_entropy(x, labels, reduction="sum") for x in logits]).mean()


def _retrieval_ranks(logits: Tensor, query_ids: Tensor, candidate_ids: Tensor) -> Tensor:
    """For each query, count the distinct wrong candidates that tie or beat its best true one."""
    true = torch.zeros(int(query_ids.max()) + 1, int(candidate_ids.max()) + 1, dtype=torch.bool)
    true[query_ids, candidate_ids] = True
    representatives = candidate_ids.new_zeros(true.shape[1]).scatter_reduce(
        0, candidate_ids, torch.arange(len(candidate_ids)), "amax"
    )
    logits = logits[:, representatives]
    true = true[query_ids]
    best = logits.masked_fill(~true, -torch.inf).amax(1, keepdim=True)
    return (~true & ~(logits < best)).sum(1)


def retrieval_sums(vectors: Tensor, scale: Tensor, fingerprints: Tensor) -> dict[str, float]:
    """Return the sums of the retrieval metrics, from text to image and back, among these examples.

    `fingerprints` is (examples, 2, any). It identifies texts and images, so that a duplicate
    counts once.
    """
    logits = _similarity_logits(vectors, vectors, scale.clamp(max=MAX_LOGIT_SCALE))
    texts, images = (side.unique(dim=0, return_inverse=True)[1] for side in fingerprints.unbind(1))
    text_ranks = _retrieval_ranks(logits[0], texts, images)
    image_ranks = _retrieval_ranks(logits[1], images, texts)
    sums = {"loss": _loss(logits, torch.arange(len(vectors))), "acc": (text_ranks < 1).sum()}
    sums |= {f"recall_at_{k}": (text_ranks < k).sum() for k in RECALL_CUTOFFS}
    sums["acc_image_to_text"] = (image_ranks < 1).sum()
    sums["candidates"] = (images.max() + 1) * len(vectors)
    return {name: float(value) for name, value in sums.items()}


class GlobalBatch:
    """Joins the ranks' shares of a step's examples. Each of n ranks holds every n-th example."""

    def __init__(self, local: int, total: int) -> None:
        self.total = total
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if local < total else (0, 1)
        )
        self.own = slice(self.rank, total, self.ranks)

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(values)
        return values

    def gather(self, local: Tensor) -> Tensor:
        """Return a value for every example, given those of this rank's examples."""
        gathered = local.new_zeros(self.total, *local.shape[1:])
        gathered[self.own] = local
        return self.all_reduce(gathered)


def _loss_gradients(
    local: Tensor, scale: Tensor, total: int, directions: int
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the gradients of the step's mean loss for `local` and `scale`, and this rank's sums.

    Each rank computes only the logits of its own examples.
    """
    batch = GlobalBatch(len(local), total)
    gathered = batch.gather(local)
    leaves = gathered.requires_grad_(), scale.clamp(max=MAX_LOGIT_SCALE).requires_grad_()
    labels = torch.arange(batch.rank, total, batch.ranks, device=local.device)
    logits = _similarity_logits(gathered[batch.own], *leaves)[:directions]
    loss = _loss(logits, labels)
    vector_grads, scale_grad = map(batch.all_reduce, torch.autograd.grad(loss / total, leaves))
    # At its limit, the scale may only fall.
    may_change = (scale < MAX_LOGIT_SCALE) | (scale_grad > 0)
    scale_grad = scale_grad * may_change / batch.ranks
    hits = (logits[0].argmax(1) == labels).sum().float()
    return vector_grads[batch.own], scale_grad, {"loss": loss.detach(), "acc": hits}


def contrastive_step(
    encode: Callable[[Any], tuple[Tensor, Tensor]],
    batches: Sequence[Any],
    total: int,
    backward: Callable[[Tensor], None],
    both_ways: bool = True,
) -> dict[str, Tensor]:
    """Accumulate the gradient of a step of `total` pairs, each a negative for all the others."""
    gradients = partial(_loss_gradients, total=total, directions=2 if both_ways else 1)
    return grad_cache_step(encode, batches, gradients, backward)


def grad_cache_step(
    encode: Callable[[Any], tuple[Tensor, Tensor]],
    batches: Sequence[Any],
    loss_gradients: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, dict[str, Tensor]]],
    backward: Callable[[Tensor], None],
) -> dict[str, Tensor]:
    """Accumulate the gradient of a loss on all of a step's vectors. An `idle` batch adds nothing.

    `encode` returns a batch's vectors and the logit scale. Given all of this rank's vectors and the
    scale, `loss_gradients` returns the gradients of both, and the sums to log.
    """
    device = batches[0]["inputs"].device
    rng_states, outputs = [], []
    for batch in batches:
        rng_states.append(random_state(device))
        with torch.set_grad_enabled(batch is batches[-1]):  # the last needs no second pass
            vectors, scale = encode(batch)
        outputs.append(vectors.detach()[: 0 if "idle" in batch else None])
    with torch.autocast(device.type, enabled=False):
        vector_grads, scale_grad, sums = loss_gradients(torch.cat(outputs), scale.detach())
    batch_grads = vector_grads.split(list(map(len, outputs)))
    for index in reversed(range(len(batches))):
        if index < len(batches) - 1:
            set_random_state(device, rng_states[index])  # so that dropout drops the same units
            vectors, scale = encode(batches[index])
            scale_grad = scale_grad * 0  # the last micro-batch has applied it
        grad = batch_grads[index]
        backward((vectors[: len(grad)] * grad).sum() + (scale * scale_grad).sum())
    return sums
