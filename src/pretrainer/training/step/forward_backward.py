"""Computes the gradient of one optimizer step, under any parallel layout."""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from pretrainer.core.console import notice
from pretrainer.core.seeds import derive_seed
from pretrainer.data.sampling.collate import Arrays
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.optim.optimizer import Optimizer
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import autocast, seed_device, to_device
from pretrainer.parallel.hangs import mark_blocks
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.step.adversarial import Adversary
from pretrainer.training.step.cuda_graphs import CudaGraphs, uses_cuda_graphs

Backward = Callable[[Tensor], None]


@dataclass(frozen=True)
class StepInput:
    """This rank's micro-batches for one step, and what the ranks tell each other before it."""

    step: int
    micro_batches: list[Arrays]
    max_micro_batches: int  # the most that any rank has
    counts: Counter[str]  # the objective's counts, such as tokens, summed over all ranks
    data_wait_seconds: float  # on the rank that waited longest
    stop: bool  # whether any rank has been asked to stop


class ForwardBackward:
    """Accumulates a step's gradient over its micro-batches, and all-reduces it."""

    def __init__(
        self,
        run: ResolvedRun,
        parallel_model: ParallelModel,
        objective: Objective,
        optimizer: Optimizer,
        comm: Comm,
    ) -> None:
        self.parallel_model = parallel_model
        self._objective = objective
        self._optimizer = optimizer
        self._comm = comm
        self._precision = run.hardware.precision
        self._seed = run.config.train.seed
        adversarial = run.config.train.adversarial
        self._adversary = Adversary(parallel_model, adversarial) if adversarial else None
        self._graphs = None
        if uses_cuda_graphs(run):
            self._graphs = CudaGraphs(parallel_model, objective, self._precision)
        elif run.config.train.cuda_graphs is True:
            notice(f"train.cuda_graphs has no effect on the {run.hardware.device.type} device.")
        self._pipeline = None
        if run.dims.pp > 1:
            from pretrainer.training.step.pipeline import Pipeline

            self._pipeline = Pipeline(parallel_model, objective, self._precision)
        # The ranks wait for each other in every block, so a hang can be there.
        elif run.dims.splits_model:
            mark_blocks(parallel_model.model.blocks().values(), comm.mark_device)

    def __call__(self, step_input: StepInput) -> dict[str, Tensor]:
        """Compute the gradient, and return the objective's sums, such as the loss, of all ranks."""
        mesh = self.parallel_model.mesh
        coordinates = [mesh.dp_rank, mesh.pp_rank] if mesh.dp_rank or mesh.pp_rank else []
        if mesh.cp_rank or mesh.tp_rank:  # each slice of a sequence gets its own dropout masks
            coordinates = [mesh.dp_rank, mesh.pp_rank, mesh.cp_rank, mesh.tp_rank]
        seed_device(mesh.device, derive_seed(self._seed, "dropout", step_input.step, *coordinates))
        sums = self._compute_gradient(step_input)
        if self._adversary:
            self._adversary.add_gradient(lambda: self._compute_gradient(step_input))
        totals = mesh.global_sum(torch.stack(list(sums.values())), mesh.is_loss_rank)
        return dict(zip(sums, totals, strict=True))

    def release_graphs(self) -> None:
        """Free any CUDA graphs. The next step captures the model as it is then."""
        if self._graphs:
            self._graphs.release()

    def _replay_gradient(self, graphs: CudaGraphs, step_input: StepInput) -> dict[str, Tensor]:
        with record_function("forward and backward"):
            scale = self._optimizer.loss_scale
            sums = graphs.accumulate(step_input.micro_batches, step_input.counts, scale)
        self._comm.mark_device()
        with record_function("all-reduce gradients"):
            graphs.all_reduce()
            self.parallel_model.collect_gradients()
        return sums

    def _compute_gradient(self, step_input: StepInput) -> dict[str, Tensor]:
        if self._graphs:
            return self._replay_gradient(self._graphs, step_input)
        gradient_sync = self.parallel_model.gradient_sync
        gradient_sync.start_step()
        balancer = self.parallel_model.model.balancer
        measuring = balancer.measuring() if balancer else nullcontext()
        with record_function("forward and backward"), measuring:
            sums = self._accumulate(step_input)
        self._comm.mark_device()
        with record_function("all-reduce gradients"):
            gradient_sync.finish_step()
            self.parallel_model.collect_gradients()
        return sums

    def _synced_backward(self, num_micro_batches: int) -> Backward:
        """Return a `backward` that tells DDP or FSDP which of its calls is the step's last."""
        objective = self._objective
        # An objective's own `step` may make any number of calls.
        once_each = type(objective).step is Objective.step or objective.requirements.is_contrastive
        calls = itertools.count(1)

        def backward(loss: Tensor) -> None:
            last = next(calls) == num_micro_batches if once_each else None
            self._optimizer.backward(self.parallel_model.gradient_sync.before_backward(loss, last))

        return backward

    def _backward_fn(self, num_micro_batches: int, tokens: int) -> Backward:
        """Return the `backward` that the objective calls, which adds any auxiliary losses."""
        synced_backward = self._synced_backward(num_micro_batches)
        balancer = self.parallel_model.model.balancer
        shards = self.parallel_model.mesh.dims.sequence_shards

        def backward(loss: Tensor) -> None:
            # See nn/sequence_parallel.py. An auxiliary loss covers only this rank's tokens.
            if shards > 1:
                loss = loss / shards
            synced_backward(loss + balancer.take_loss() / tokens if balancer else loss)

        return backward

    def _accumulate(self, step_input: StepInput) -> dict[str, Tensor]:
        model, objective = self.parallel_model.model, self._objective
        micro_batches, counts = step_input.micro_batches, step_input.counts
        device, dims = model.device, self.parallel_model.mesh.dims
        batches = (to_device(batch, device) for batch in micro_batches)
        if self._pipeline:
            return self._pipeline.step(list(batches), counts, self._optimizer.loss_scale)
        # FSDP's collectives need every rank, so a rank that is one micro-batch short runs a dummy.
        dummies = []
        if dims.uses_fsdp and len(micro_batches) < step_input.max_micro_batches:
            dummies.append(to_device(micro_batches[-1] | {"idle": np.ones(1, bool)}, device))
        backward = self._backward_fn(len(micro_batches) + len(dummies), counts["tokens"])
        with autocast(device, self._precision):
            if objective.requirements.is_contrastive:  # it needs all examples in a single call
                return objective.step(model, [*batches, *dummies], counts, backward)
            sums = objective.step(model, batches, counts, backward)
            if dummies:
                with model.balancer.paused() if model.balancer else nullcontext():
                    objective.step(model, dummies, counts, lambda loss: backward(loss * 0))
        return sums
