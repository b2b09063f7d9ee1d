"""A model that one rank can run alone, and that has the activations of its part of a split model.

Under tensor or context parallelism, a rank holds a slice of the sequence between modules, and some
heads of the whole sequence inside attention. The proxy reshapes its own values to get those shapes,
so its results mean nothing. `Footprint.beyond_proxy` counts what it lacks.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.models.base import ModelBase
from pretrainer.models.build import build_on_meta
from pretrainer.models.parallel_plan import split_norms
from pretrainer.nn.norm import HeadSplit
from pretrainer.parallel.device import DTYPES
from pretrainer.training.float8 import convert_model
from pretrainer.training.planning.resolved_run import ResolvedRun


def _as_whole_sequence(
    ranks: int, head_dim: int, layer: nn.Module, inputs: Any, projected: Tensor
) -> Tensor:
    """Turn (batch, length / ranks, features) into (batch, length, features / ranks)."""
    copies = ranks // math.gcd(ranks, projected.shape[-1] // head_dim)  # of too few key heads
    batch, length, _ = projected.shape
    return projected.repeat(1, 1, copies).view(batch, length * ranks, -1)


def _as_slice(ranks: int, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Turn (batch, length, features / ranks) into (batch, length / ranks, features)."""
    return inputs[0].unflatten(1, (ranks, -1)).movedim(1, 2).flatten(2)


def _split_sequences(model: Any, tp: int, cp: int) -> None:
    from pretrainer.nn.sequence_parallel import SequenceSplit  # which imports DTensor

    @dataclass(frozen=True)
    class RepeatingSplit(SequenceSplit):
        """Repeats this rank's slice in place of the other ranks' slices."""

        def context_labels(self, labels: Tensor) -> Tensor:
            return self._pad(labels).chunk(cp, 1)[0]

        def gather_context_slice(self, hidden: Tensor) -> Tensor:
            return hidden.repeat(1, tp, 1) if tp > 1 else hidden

        def gather_sequence(self, hidden: Tensor, length: int) -> Tensor:
            return hidden.repeat(1, tp * cp, 1)[:, :length]

        def sum_over_context(self, local: Tensor) -> Tensor:
            return local

    cp_mesh: Any = object() if cp > 1 else None  # the model only asks whether there is one
    model.sequence_split = RepeatingSplit(cp_mesh, None, 0, tp * cp)
    split_norms(model, HeadSplit(0, tp * cp, gather=lambda local: local))
    for block in model.blocks().values():
        attention = block.attention
        scatter = partial(_as_whole_sequence, tp * cp, attention.head_dim)
        for name in attention.column_parallel:
            attention.get_submodule(name).register_forward_hook(scatter)
        for name in attention.row_parallel:
            attention.get_submodule(name).register_forward_pre_hook(partial(_as_slice, tp * cp))


def build_proxy_model(run: ResolvedRun) -> ModelBase:
    """Build the proxy. Its blocks share one set of weights, so it takes little memory.

    It has all the layers, since a pipeline's first stage holds a micro-batch for each stage.
    """
    model, dims = build_on_meta(run.arch), run.dims
    if dims.sequence_shards > 1:
        _split_sequences(model, dims.tp, dims.cp)
    # In the dtype of the matmuls, autocast makes no copy of them for each layer.
    dtype = None if run.arch.hf_model else DTYPES[run.hardware.precision]
    shared: dict[tuple[str, torch.Size], nn.Parameter] = {}
    for block in model.blocks().values():
        for name, weight in list(block.named_parameters()):
            cast = nn.Parameter(weight.to(dtype or weight.dtype), weight.requires_grad)
            owner, _, key = name.rpartition(".")
            setattr(block.get_submodule(owner), key, shared.setdefault((name, weight.shape), cast))
    model.materialize(run.hardware.device)
    for values in model.weights().values():
        values.normal_(0, 0.02)
    if run.config.train.fp8:
        convert_model(model, run)
    model.set_kernels(run.kernels)
    return model.train()
