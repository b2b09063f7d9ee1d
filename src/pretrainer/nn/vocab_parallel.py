"""The token embedding and the output head, with the vocabulary split among tensor-parallel ranks.

The loss needs only four numbers per token from each rank, so the whole logits never exist.
PyTorch's `loss_parallel` would do neither label smoothing nor accuracy, and its embedding would
give each rank a gradient for the whole vocabulary.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from pretrainer.nn.config import IGNORE
from pretrainer.nn.heads import VocabularyHead
from pretrainer.nn.kernels import KernelModule
from pretrainer.nn.linear import linear
from pretrainer.nn.loss import ClassSample, Score, cap_logits, chunk_rows
from pretrainer.nn.sequence_parallel import all_gather

MASKED_LOGIT = -1e4  # finite, since a rank may hold none of a sample's classes


def split_rows(weight: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """Return a meta parameter as a DTensor whose rows are divided among the ranks."""
    sharded = distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)
    return nn.Parameter(sharded, weight.requires_grad)


def _rows_per_rank(weight: Tensor, mesh: DeviceMesh) -> int:
    """Return the number of tokens on each rank. The last rank may have fewer."""
    return -(-len(weight) // mesh.size())


class VocabParallelEmbedding(nn.Embedding):
    """Embeds the rank's slice of a sequence, from the rows that all ranks hold."""

    weight: Any

    def __init__(self, weight: nn.Parameter, mesh: DeviceMesh) -> None:
        super().__init__(weight.shape[0], weight.shape[1], device="meta")
        self.weight = weight
        self.mesh = mesh

    def forward(self, tokens: Tensor) -> Tensor:
        mesh, rows = self.mesh, self.weight.to_local()
        ids = all_gather(tokens, 1, mesh) - mesh.get_local_rank() * _rows_per_rank(
            self.weight, mesh
        )
        local_ids = ids.clamp(0, len(rows) - 1)
        embedded = F.embedding(local_ids, rows) * (ids == local_ids)[..., None]
        partial = DTensor.from_local(embedded, mesh, [Partial()], run_check=False)
        # FSDP warns of a unit that returns a view, as `to_local` gives.
        return partial.redistribute(placements=[Shard(1)]).to_local().clone()


def _local_statistics(logits: Tensor, targets: Tensor, cap: float | None) -> Tensor:
    """Return each row's log-sum-exp, true logit, best wrong logit and sum, over local columns."""
    scores = cap_logits(logits.float(), cap)
    is_true = torch.arange(scores.shape[1], device=scores.device) == targets[:, None]
    true = torch.where(is_true, scores, 0).sum(1)
    rival = torch.where(is_true, -torch.inf, scores.detach()).amax(1)
    return torch.stack([scores.logsumexp(1), true, rival, scores.sum(1)], 1)


@cache
def _compiled_statistics() -> Callable[..., Tensor]:
    return torch.compile(_local_statistics, dynamic=False)


class VocabParallelHead(VocabularyHead):
    """A `VocabularyHead` that gets the same states on every rank, and computes some logits."""

    weight: Any
    bias: Any

    def __init__(self, head: VocabularyHead, weight: nn.Parameter, mesh: DeviceMesh) -> None:
        KernelModule.__init__(self)
        self.logit_cap = head.logit_cap
        self.scale = head.scale
        self.transform = head.transform
        self.param_specs = head.param_specs
        self.weight = weight
        self.bias = None if head.bias is None else split_rows(head.bias, mesh)
        self.mesh = mesh

    def _local_logits(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to_local()
        return linear(hidden, self.weight.to_local(), bias, self.kernels.matmul)

    def _logits(self, hidden: Tensor) -> Tensor:
        local = self._local_logits(hidden)
        padded = F.pad(local, (0, _rows_per_rank(self.weight, self.mesh) - local.shape[-1]))
        logits = all_gather(padded, padded.ndim - 1, self.mesh)[..., : len(self.weight)]
        return cap_logits(logits.to(torch.float32, copy=True), self.logit_cap)

    def _statistics(
        self, hidden: Tensor, labels: Tensor, fixed_rows: bool, shifts: Tensor | None = None
    ) -> list[Tensor]:
        """Return `_local_statistics` over the whole vocabulary, whose logits get any `shifts`."""
        logits, cap = self._local_logits(hidden), self.logit_cap
        first = self.mesh.get_local_rank() * _rows_per_rank(self.weight, self.mesh)
        targets = labels - first
        if shifts is not None:
            logits = logits + shifts[first : first + logits.shape[1]]
        if self.kernels.compile and fixed_rows:
            local = _compiled_statistics()(logits, targets, cap)
        else:  # recomputed by chunk, so that no fp32 copy of the logits is kept
            size = chunk_rows(self.weight.to_local())
            chunks = zip(logits.split(size), targets.split(size), strict=True)
            parts = [checkpoint(_local_statistics, *x, cap, use_reentrant=False) for x in chunks]
            local = torch.cat(parts)
        log_total, true, rival, total = all_gather(local[None], 0, self.mesh).unbind(2)
        return [log_total.logsumexp(0), true.sum(0), rival.amax(0), total.sum(0)]

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        log_total, true, _, _ = self._statistics(self._prepare(hidden), labels, fixed_rows=False)
        return torch.where(labels != IGNORE, true - log_total, 0)

    def _score_sample(self, hidden: Tensor, labels: Tensor, sample: ClassSample) -> Score:
        """Mask the other classes. That saves no time, but gives the loss of any other layout."""
        shifts = sample.bias.new_full((len(self.weight),), MASKED_LOGIT)
        shifts.index_copy_(0, sample.ids, sample.bias)
        return self._score(hidden, labels, 0.0, False, shifts)

    def _score(
        self,
        hidden: Tensor,
        labels: Tensor,
        smoothing: float,
        fixed_rows: bool,
        shifts: Tensor | None = None,
    ) -> Score:
        log_total, true, rival, total = self._statistics(hidden, labels, fixed_rows, shifts)
        expected = true
        if smoothing:
            expected = (1 - smoothing) * true + smoothing * (total - true) / (len(self.weight) - 1)
        scored = labels != IGNORE
        loss = torch.where(scored, log_total - expected, 0).sum()
        return Score(loss, (scored & (true > rival)).sum().float())
