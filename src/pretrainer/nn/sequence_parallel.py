"""Splits the sequences of a batch among tensor-parallel and context-parallel ranks.

All ranks that share a sequence load the whole batch, and compute the same loss. Each takes the
gradient of that loss divided by their number, and the backward pass of every collective here is
its exact adjoint. So the gradient of a weight that several ranks hold is always the sum of theirs.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from pretrainer.nn.config import IGNORE
from pretrainer.nn.sequence_batch import SequenceBatch


def all_gather(local: Tensor, axis: int, mesh: DeviceMesh | None) -> Tensor:
    """Concatenate the ranks' equally large tensors. The backward pass is a reduce-scatter."""
    if mesh is None:
        return local
    sharded = DTensor.from_local(local, mesh, [Shard(axis)], run_check=False)
    return sharded.full_tensor(grad_placements=[Partial()])


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose result gets the same gradient on every rank, so backward sends none."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.num_ranks = group.size()
        total = local.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.num_ranks, None


@dataclass(frozen=True)
class SequenceSplit:
    """Cuts a sequence into context-parallel slices, and each of those into tensor-parallel ones."""

    cp_mesh: DeviceMesh | None
    tp_mesh: DeviceMesh | None
    index: int  # this rank's slice
    count: int  # the number of slices

    def local_length(self, length: int) -> int:
        return -(-length // self.count)

    def _pad(self, values: Tensor, fill: int = 0) -> Tensor:
        return F.pad(values, (0, -values.shape[1] % self.count), value=fill)

    def padded(self, sequences: SequenceBatch) -> SequenceBatch:
        """Pad the rows so that they divide evenly, and turn unpadding off."""
        sequences = replace(sequences, indices=None)
        rows, length = sequences.tokens.shape
        if length % self.count == 0:
            return sequences
        lengths = sequences.lengths
        if lengths is None:
            lengths = sequences.tokens.new_full((rows,), length)
        limits = sequences.document_limits
        return replace(
            sequences,
            tokens=self._pad(sequences.tokens),
            lengths=lengths,
            segments=None if sequences.segments is None else self._pad(sequences.segments),
            positions=self._pad(sequences.position_ids),
            documents=None if sequences.documents is None else self._pad(sequences.documents),
            document_limits=limits and limits.after_padding(rows, -length % self.count),
        )

    def local(self, padded: SequenceBatch) -> SequenceBatch:
        """Return what the embeddings need of this rank's slice, with the global positions."""
        tokens, positions, segments = (
            None if values is None else values.chunk(self.count, 1)[self.index]
            for values in (padded.tokens, padded.position_ids, padded.segments)
        )
        assert tokens is not None
        return SequenceBatch(tokens, segments=segments, positions=positions)

    def context_labels(self, labels: Tensor) -> Tensor:
        """Return the labels of this context-parallel rank's slice."""
        assert self.cp_mesh is not None
        slices = self._pad(labels, IGNORE).chunk(self.cp_mesh.size(), 1)
        return slices[self.cp_mesh.get_local_rank()]

    def gather_context_slice(self, hidden: Tensor) -> Tensor:
        """Join the states of the tensor-parallel ranks into their context-parallel slice."""
        return all_gather(hidden, 1, self.tp_mesh)

    def gather_sequence(self, hidden: Tensor, length: int) -> Tensor:
        """Join all states of the sequence, without the padding that `padded` added."""
        return all_gather(self.gather_context_slice(hidden), 1, self.cp_mesh)[:, :length]

    def gather_features(self, local: Tensor) -> Tensor:
        """Concatenate the tensors of all ranks that split the sequence, along the last axis."""
        last = local.ndim - 1
        return all_gather(all_gather(local, last, self.tp_mesh), last, self.cp_mesh)

    def sum_over_context(self, local: Tensor) -> Tensor:
        assert self.cp_mesh is not None
        return _SumOverRanks.apply(local, self.cp_mesh.get_group())
