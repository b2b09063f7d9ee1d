"""Replays each micro-batch's forward and backward pass from one CUDA graph.

A graph repeats the same kernels on the same addresses. So all that changes between micro-batches
is copied into tensors that stay in place: the batch, the step's counts and the loss scale. The
gradients accumulate in one such buffer too. Attention masks are built inside the graph, and a
replay takes its dropout seed from the device's generator, as any kernel does.

DDP needs a hook to run for each gradient, and a replay runs no Python. So the replicas all-reduce
the whole buffer after the last micro-batch instead.
"""

import gc
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError, first_line
from pretrainer.data.sampling.collate import TOKEN_LABELS, Arrays
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective, mean_loss
from pretrainer.parallel.device import (
    autocast,
    pinned_tensors,
    random_state,
    release_cached_memory,
    set_random_state,
    synchronize,
    to_device,
)
from pretrainer.training.planning.resolved_run import ResolvedRun

MAX_GRAPHS = 8
WARMUP_PASSES = 2  # which compile, autotune and allocate workspaces, as a capture must not
LABEL_FRACTIONS = (1 / 4, 1 / 2)  # of a batch's positions, on which the output head may run
# A graph has room for this many documents, or for documents of this many tokens, so that one
# graph serves most batches of a packed corpus.
MIN_DOCUMENTS, SHORT_DOCUMENT = 32, 256
GRADIENT_ALIGNMENT = 16  # elements, so that the optimizer's kernels can use vector loads

Shapes = tuple[tuple[str, tuple[int, ...], np.dtype[Any]], ...]


class _Result(NamedTuple):
    """What a micro-batch gives besides its gradient. Any graph's replay may overwrite a graph's."""

    sums: dict[str, Tensor]
    with_gradient: frozenset[int]  # the `id` of each parameter that got one


def uses_cuda_graphs(run: ResolvedRun) -> bool:
    """Return whether the config or `auto` wants CUDA graphs, on a device that has them."""
    wanted = run.config.train.cuda_graphs is True or run.backends.cuda_graphs
    return wanted and hasattr(torch.get_device_module(run.hardware.device), "CUDAGraph")


def with_few_shapes(batch: Arrays) -> Arrays:
    """Round the shapes that still vary in a batch of padded examples.

    A list of labelled positions gets one of a few lengths, or is dropped if it is long. Its padding
    repeats a position that has no label, so it adds nothing to the loss.
    """
    if "documents.limits" in batch:  # its shape bounds the documents' number and their length
        usual = max(MIN_DOCUMENTS, batch["documents"].size // SHORT_DOCUMENT)
        count = 1 << (max(len(batch["documents.limits"]), usual) - 1).bit_length()
        shape = count, batch["documents"].shape[1], 0
        batch = batch | {"documents.limits": np.empty(shape, np.int64)}
    for name in TOKEN_LABELS:
        indices = batch.get(key := f"{name}.indices")
        if indices is None:
            continue
        labels = batch[name].ravel()
        lengths = [int(fraction * len(labels)) for fraction in LABEL_FRACTIONS]
        length = next((length for length in lengths if length >= len(indices)), None)
        if length is None:
            batch = {other: array for other, array in batch.items() if other != key}
        elif length > len(indices):
            padding = np.full(length - len(indices), np.argmax(labels == IGNORE))
            batch = batch | {key: np.concatenate([indices, padding])}
    return batch


def _shapes(batch: Arrays) -> Shapes:
    return tuple((name, array.shape, array.dtype) for name, array in batch.items())


def _count_hooks(model: nn.Module) -> int:
    hooks: list[Any] = []
    for module in model.modules():
        hooks += [module._forward_pre_hooks, module._forward_hooks]
        hooks += [module._backward_pre_hooks, module._backward_hooks]
    for weight in model.parameters():
        hooks += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    return sum(len(x) for x in hooks if x)


def _add(totals: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        totals[name] = value + totals.get(name, 0.0)


class CudaGraphs:
    """Computes a step's gradient with one graph for each shape of micro-batch.

    Warm-up passes are thrown away. So a step's result does not depend on when its graphs were
    captured, and resuming stays exact.
    """

    def __init__(self, parallel_model: ParallelModel, objective: Objective, precision: str) -> None:
        assert not parallel_model.mesh.dims.splits_model, "see `check_cuda_graphs`"
        self._model = parallel_model.model
        self._mesh = parallel_model.mesh
        self._objective = objective
        self._precision = precision
        self._device = self._mesh.device
        self._cuda: Any = torch.get_device_module(self._device)
        self._stream = self._cuda.Stream()  # the default stream cannot be captured
        self._weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._with_gradient = with_gradient = set[int]()
        for weight in self._weights:
            weight.register_post_accumulate_grad_hook(lambda x: with_gradient.add(id(x)))
        self._own_hooks = _count_hooks(self._model)
        self._notices: set[str] = set()

        self._graphs: dict[Shapes, tuple[Any, _Result]] = {}
        self._inputs: dict[Shapes, dict[str, Tensor]] = {}
        self._weight_states: list[tuple[int, bool]] = []
        self._counts: dict[str, Tensor] = {}
        self._loss_scale = torch.ones((), device=self._device)
        self._buffer: Tensor | None = None
        self._gradients: list[Tensor] = []  # views of the buffer

    def accumulate(
        self, batches: Sequence[Arrays], counts: Mapping[str, int], loss_scale: Tensor
    ) -> dict[str, Tensor]:
        """Give the parameters this rank's gradient of a step, and return the objective's sums.

        The `batches` should come from `with_few_shapes`.
        """
        self._release_if_stale()
        self._set_scalars(counts, loss_scale)
        buffer = self._attach_gradients()
        has_hooks = _count_hooks(self._model) > self._own_hooks
        if has_hooks:
            self._notice_once("the model has hooks, which a graph would not call, so none is used")
        else:
            self._capture_new_shapes(batches)
        buffer.zero_()

        sums: dict[str, Tensor] = {}
        with_gradient: set[int] = set()
        for batch in batches:
            if has_hooks or _shapes(batch) not in self._graphs:
                result = self._forward_backward(to_device(batch, self._device))
            else:
                result = self._replay(batch)
            _add(sums, result.sums)
            with_gradient |= result.with_gradient
        for weight in self._weights:
            if id(weight) not in with_gradient:  # or the optimizer would decay it
                weight.grad = None
        return sums

    def all_reduce(self) -> None:
        """Sum the gradients over the data-parallel ranks."""
        if self._mesh.dims.uses_ddp:
            dist.all_reduce(self._buffer, group=self._mesh.groups["dp_replicate"])

    def release(self) -> None:
        """Free the graphs and their memory. The next step captures new ones."""
        self._drop_graphs()
        self._inputs = {}
        self._buffer, self._gradients = None, []

    def _drop_graphs(self) -> None:
        if self._graphs:
            synchronize(self._device)  # a replay may still be using their memory
            self._graphs = {}
            release_cached_memory(self._device)

    def _release_if_stale(self) -> None:
        """Release the graphs if a callback has moved, frozen or unfrozen a parameter."""
        states = [(weight.data_ptr(), weight.requires_grad) for weight in self._model.parameters()]
        if states != self._weight_states:
            self.release()
            self._weight_states = states

    def _notice_once(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            notice(f"train.cuda_graphs: {message}.")

    def _set_scalars(self, counts: Mapping[str, int], loss_scale: Tensor) -> None:
        for name, count in counts.items():
            if name not in self._counts:
                self._counts[name] = torch.ones((), device=self._device)
            self._counts[name].fill_(max(count, 1))
        self._loss_scale.copy_(loss_scale)

    def _attach_gradients(self) -> Tensor:
        """Make each parameter's gradient a view of one buffer, and return that buffer."""
        if self._buffer is None:
            sizes = [x.numel() + -x.numel() % GRADIENT_ALIGNMENT for x in self._weights]
            self._buffer = self._weights[0].new_zeros(sum(sizes))
            parts = zip(self._buffer.split(sizes), self._weights, strict=True)
            self._gradients = [part[: weight.numel()].view_as(weight) for part, weight in parts]
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        return self._buffer

    def _forward_backward(self, batch: dict[str, Tensor]) -> _Result:
        """Add one micro-batch's gradient to the buffer. This is what a graph holds."""
        self._with_gradient.clear()
        with autocast(self._device, self._precision):
            sums = self._objective.loss(self._model, dict(batch))
            means = {name: value / self._counts.get(name, 1) for name, value in sums.items()}
            loss = mean_loss(means, Counter())  # it would read the counts on the host
        (loss * self._loss_scale).backward()
        detached = {name: value.detach() for name, value in sums.items()}
        return _Result(detached, frozenset(self._with_gradient))

    def _replay(self, batch: Arrays) -> _Result:
        shapes = _shapes(batch)
        for name, values in pinned_tensors(batch).items():
            self._inputs[shapes][name].copy_(values, non_blocking=True)
        graph, result = self._graphs[shapes]
        graph.replay()
        return result

    def _capture_new_shapes(self, batches: Sequence[Arrays]) -> None:
        """If a batch has new shapes, capture all the graphs again.

        They share one pool of memory, which nothing else can use. A warm-up beside the old graphs
        would therefore need room for the activations twice.
        """
        for batch in batches:
            if _shapes(batch) in self._inputs:
                continue
            if len(self._inputs) < MAX_GRAPHS:
                inputs = to_device(batch, self._device)
                self._inputs[_shapes(batch)] = {name: x.clone() for name, x in inputs.items()}
            else:
                self._notice_once(f"only the first {MAX_GRAPHS} shapes of batch get a graph")
        if len(self._graphs) == len(self._inputs):
            return
        self._drop_graphs()
        gc.collect()  # an old autograd graph would tie the gradients to the default stream
        release_cached_memory(self._device)  # the other stream cannot reuse it
        generator_state = random_state(self._device)
        synchronize(self._device)
        with self._cuda.stream(self._stream):
            for inputs in [*self._inputs.values()] * WARMUP_PASSES:
                self._forward_backward(inputs)
            pool = self._cuda.graph_pool_handle()
            self._graphs = {shapes: self._capture(x, pool) for shapes, x in self._inputs.items()}
        synchronize(self._device)
        set_random_state(self._device, generator_state)

    def _capture(self, inputs: dict[str, Tensor], pool: Any) -> tuple[Any, _Result]:
        graph = self._cuda.CUDAGraph()
        try:
            # Other threads pin batches, save checkpoints and poll events meanwhile.
            with self._cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result = self._forward_backward(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a failed capture raises a second error
            raise UserError(
                f"train.cuda_graphs: the step cannot be captured ({first_line(cause)}). A graph "
                "cannot copy values to or from the host, as `.item()` does. Set it to false."
            ) from error
        return graph, result
