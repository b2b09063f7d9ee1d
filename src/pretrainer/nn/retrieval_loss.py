"""The InfoNCE loss of queries against the passages of a whole global batch.

Texts are told apart by integer ids, on the device and in tensors whose shapes the host knows, so
that a step never waits for a GPU.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.contrastive_loss import GlobalBatch

EMPTY = 0  # the id of an unused place, in an example with fewer negatives than others


def _false_negatives(
    ids: Tensor, local_ids: Tensor, candidates: Tensor, known: Tensor, labels: Tensor
) -> Tensor:
    """Return a (local queries, candidates) mask of the passages that are no negatives of a query.

    Those are the later copies of a passage, and all that are relevant to the query but its own.
    """
    count = len(candidates)
    # The extra column takes the marks of passages that are not in the batch.
    mask = labels.new_zeros(len(labels), count + 1, dtype=torch.bool)
    same_query = local_ids[:, :1] == ids[:, 0]
    all_labels = torch.searchsorted(candidates, ids[:, 1].contiguous())
    mask.scatter_(1, torch.where(same_query, all_labels, count), True)
    rows, passages = known[:, 0], known[:, 1].contiguous()
    columns = torch.searchsorted(candidates, passages).clamp(max=count - 1)
    columns = torch.where(candidates[columns] == passages, columns, count)
    mask.view(-1).scatter_(0, rows * (count + 1) + columns, True)
    mask.scatter_(1, labels[:, None], False)
    is_copy = F.pad(candidates[1:] == candidates[:-1], (1, 0))
    return mask[:, :count] | is_copy | (candidates == EMPTY)


def retrieval_gradients(
    local: Tensor,
    scale: Tensor,
    total: int,
    ids: Sequence[Tensor],
    positives: Sequence[Tensor],
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the gradients of the step's mean loss for `local` and `scale`, and this rank's sums.

    `local` is (examples, 2 + negatives, size): each example's query, positive and hard negatives.
    For each micro-batch, `ids` has the (examples, 2 + negatives) ids of those texts, and
    `positives` has a row (example, passage id) for each relevant passage in the dataset.
    """
    batch = GlobalBatch(len(local), total)
    local_ids = torch.cat(list(ids))
    known, start = [], 0
    for batch_ids, entries in zip(ids, positives, strict=True):
        known.append(torch.stack([entries[:, 0] + start, entries[:, 1]], 1))
        start += len(batch_ids)
    vectors, all_ids = batch.gather(local).requires_grad_(), batch.gather(local_ids)
    # Sorting puts the copies of a passage side by side. The first one stands for them all.
    candidates, order = all_ids[:, 1:].flatten().sort(stable=True)
    labels = torch.searchsorted(candidates, local_ids[:, 1].contiguous())
    passages = vectors[:, 1:].flatten(0, 1).index_select(0, order)
    logits = scale * vectors[batch.own, 0] @ passages.T
    mask = _false_negatives(all_ids, local_ids, candidates, torch.cat(known), labels)
    logits = logits.masked_fill(mask, -torch.inf)
    loss = F.cross_entropy(logits, labels, reduction="sum")
    (grads,) = torch.autograd.grad(loss / total, vectors)
    sums = {"loss": loss.detach(), "acc": (logits.argmax(1) == labels).sum().float()}
    return batch.all_reduce(grads)[batch.own], torch.zeros_like(scale), sums
