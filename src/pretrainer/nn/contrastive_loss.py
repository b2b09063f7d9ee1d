"""The contrastive loss (Radford et al., 2021), with negatives from every rank and micro-batch.

An update takes two passes, as in Gao et al. (2021). The first finds all the vectors, and from them
each one's gradient. The second, a micro-batch at a time, takes those back through the model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pretrainer.parallel.device import random_state, set_random_state

LARGEST_SCALE = 100.0
RECALLS = (5, 10)


def _both_ways(own: Tensor, everyone: Tensor, scale: Tensor) -> list[Tensor]:
    """Vectors are (examples, 2, width). Return the texts' logits, and the images'."""
    return [scale * own[:, side] @ everyone[:, 1 - side].T for side in (0, 1)]


def _loss(logits: Sequence[Tensor], truth: Tensor) -> Tensor:
    return torch.stack([F.cross_entropy(x, truth, reduction="sum") for x in logits]).mean()


def _ranks(logits: Tensor, seekers: Tensor, sought: Tensor) -> Tensor:
    """Count the distinct wrong answers that score as well as the best true one, or better."""
    true = torch.zeros(int(seekers.max()) + 1, int(sought.max()) + 1, dtype=torch.bool)
    true[seekers, sought] = True
    one_each = sought.new_zeros(true.shape[1]).scatter_reduce(
        0, sought, torch.arange(len(sought)), "amax"
    )
    logits, true = logits[:, one_each], true[seekers]
    best = logits.masked_fill(~true, -torch.inf).amax(1, keepdim=True)
    return (~true & ~(logits < best)).sum(1)


def retrieval_sums(vectors: Tensor, scale: Tensor, marks: Tensor) -> dict[str, float]:
    """Let each text seek its image among all of these, and each image its text.

    `marks` is (examples, 2, any), and is equal for equal texts, and for equal images.
    """
    logits = _both_ways(vectors, vectors, scale.clamp(max=LARGEST_SCALE))
    texts, images = (side.unique(dim=0, return_inverse=True)[1] for side in marks.unbind(1))
    of_texts, of_images = _ranks(logits[0], texts, images), _ranks(logits[1], images, texts)
    sums = {"loss": _loss(logits, torch.arange(len(vectors))), "acc": (of_texts < 1).sum()}
    sums |= {f"recall_at_{k}": (of_texts < k).sum() for k in RECALLS}
    sums["acc_image_to_text"] = (of_images < 1).sum()
    sums["candidates"] = (images.max() + 1) * len(vectors)
    return {name: float(value) for name, value in sums.items()}


def _slopes(
    own: Tensor, scale: Tensor, total: int, ways: int
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the gradient of the update's mean loss for `own` and for the scale, and our sums.

    A rank holds every n-th example, and forms only the logits of those.
    """
    shared = len(own) < total
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
    everyone = own.new_zeros(total, *own.shape[1:])
    everyone[rank::ranks] = own
    if shared:
        dist.all_reduce(everyone)
    leaves = everyone.requires_grad_(), scale.clamp(max=LARGEST_SCALE).requires_grad_()
    truth = torch.arange(rank, total, ranks, device=own.device)
    loss = _loss(logits := _both_ways(everyone[rank::ranks], *leaves)[:ways], truth)
    of_vectors, of_scale = torch.autograd.grad(loss / total, leaves)
    for slope in (of_vectors, of_scale) if shared else ():
        dist.all_reduce(slope)
    of_scale = of_scale * ((scale < LARGEST_SCALE) | (of_scale > 0)) / ranks  # it may only fall
    hits = (logits[0].argmax(1) == truth).sum().float()
    return of_vectors[rank::ranks], of_scale, {"loss": loss.detach(), "acc": hits}


def contrastive_step(
    encode: Callable[[Any], tuple[Tensor, Tensor]],
    batches: Sequence[Any],
    total: int,
    backward: Callable[[Tensor], None],
    both_ways: bool = True,
) -> dict[str, Tensor]:
    """Accumulate the gradient of an update of `total` examples. An `idle` batch adds nothing."""
    states, found, device = [], [], batches[0]["inputs"].device
    for batch in batches:
        states.append(random_state(device))
        with torch.set_grad_enabled(batch is batches[-1]):  # the last needs no second pass
            vectors, scale = encode(batch)
        found.append(vectors.detach()[: 0 if "idle" in batch else None])
    with torch.autocast(device.type, enabled=False):
        of_vectors, of_scale, sums = _slopes(torch.cat(found), scale.detach(), total, 1 + both_ways)
    slopes = of_vectors.split(list(map(len, found)))
    for number in reversed(range(len(batches))):
        if number < len(batches) - 1:
            set_random_state(device, states[number])  # so that dropout drops the same units
            (vectors, scale), of_scale = encode(batches[number]), of_scale * 0
        slope = slopes[number]
        backward((vectors[: len(slope)] * slope).sum() + (scale * of_scale).sum())
    return sums
