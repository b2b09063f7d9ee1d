"""A frozen language model whose predictions another model learns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, SliceReader
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import Kernels
from pretrainer.nn.distillation_loss import LazyLogits
from pretrainer.parallel.device import DTYPES
from pretrainer.parallel.mesh import Mesh


def frozen_arch(arch: Architecture, precision: str) -> Architecture:
    """Return `arch` with nothing to train, and its matrices in the dtype of the run's matmuls."""
    return arch.merged.with_settings(trainable="adapters", frozen_dtype=precision)


class Teacher:
    """One rank's share of a teacher. It is sharded and offloaded if the student is."""

    def __init__(
        self,
        arch: Architecture,
        read: SliceReader,
        classes: int,
        mesh: Mesh,
        precision: str,
        kernels: Kernels,
    ) -> None:
        """`classes` is the size of the vocabulary. Any further rows of the head are padding."""
        self._classes = classes
        self._sharded = mesh.dims.sharded
        self._stands_in = self._has_run = False
        own_mesh = mesh if self._sharded else Mesh(mesh.device)  # DDP has no gradient to reduce
        shards = ParallelModel.allocate(frozen_arch(arch, precision), own_mesh, precision)
        shards.fill(lambda name, spec: read(name, spec.box))
        self.model: Any = shards.model.requires_grad_(False).eval()
        self.model.set_kernels(kernels.replace(compile=False, recompute=False))

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Let one rank call `logits` alone. A sharded teacher then gives zeros."""
        self._stands_in = self._sharded
        try:
            yield
        finally:
            self._stands_in = False

    def _zeros(self, batch: Batch) -> LazyLogits:
        tokens, arch = batch["inputs"], self.model.arch
        zeros = partial(tokens.new_zeros, dtype=DTYPES[arch.frozen_dtype])
        hidden, weight = (zeros(rows, arch.hidden_size) for rows in (tokens.numel(), self._classes))
        return LazyLogits(hidden, weight, None, None)

    def _forward(self, batch: Batch) -> LazyLogits:
        # FSDP lists every forward pass for a backward pass, which never comes here. Only the FSDP
        # of a recent PyTorch can clear that list, and only once it has run.
        if self._has_run and hasattr(self.model, "reset_iter_state"):
            self.model.reset_iter_state()
        self._has_run = True
        return self.model.lazy_logits(batch)

    @torch.no_grad()
    def logits(self, batch: Batch) -> LazyLogits:
        """Return the logits of the batch's scored tokens. They are valid until the next call.

        All ranks that share a sharded teacher must call this together.
        """
        logits = self._zeros(batch) if self._stands_in else self._forward(batch)
        hidden, classes = logits.hidden, self._classes
        if (indices := batch.get("labels.indices")) is not None:
            hidden = hidden.index_select(0, indices)
        bias = None if logits.bias is None else logits.bias.detach()[:classes]
        return replace(logits, hidden=hidden, weight=logits.weight.detach()[:classes], bias=bias)
