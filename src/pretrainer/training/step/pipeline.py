"""Pipeline parallelism: runs a step's micro-batches through the stages on PyTorch's schedules."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from pretrainer.models.base import Batch
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.aux_loss import with_aux_loss
from pretrainer.objectives.base import Objective, mean_loss
from pretrainer.parallel.device import autocast


class _StageModule(nn.Module):
    """The module of a `PipelineStage`. A rank's stages are parts of one model and one FSDP root."""

    def __init__(self, run_stage: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._run_stage = run_stage

    def forward(self, stage_input: Tensor, index: Tensor) -> Tensor:
        return self._run_stage(stage_input, int(index))


class Pipeline:
    """This rank's stages of the pipeline: one on the 1F1B schedule, or several interleaved.

    Every stage loads the same batches, so only hidden states are sent from one stage to the next.
    """

    def __init__(self, parallel_model: ParallelModel, objective: Objective, precision: str) -> None:
        self.parallel_model = parallel_model
        self.objective = objective
        self.precision = precision
        self._schedule: Any = None
        self._shapes: tuple[int, ...] = ()  # what the schedule was built for

    def _run_stage(self, stage: int, stage_input: Tensor, index: int) -> Tensor:
        parallel_model = self.parallel_model
        mesh, model = parallel_model.mesh, parallel_model.model
        batch = dict(self._batches[index])
        if stage:
            batch["hidden"] = stage_input
        parallel_model.select_stage(stage)
        with autocast(mesh.device, self.precision):
            if stage < mesh.dims.num_stages - 1:
                output = model(batch)["hidden"]
            else:
                sums = self.objective.loss(model, batch)
                for name, value in sums.items():
                    self._sums[name] = self._sums[name] + value.detach()
                output = mean_loss(sums, self._counts) * (self._scale / mesh.dims.sequence_shards)
        if model.balancer and torch.is_tensor(aux_loss := model.balancer.take_loss()):
            output = with_aux_loss(output, aux_loss * self._scale / self._counts["tokens"])
        # The schedule runs the backward passes, so a hook announces each one.
        last = index == len(self._batches) - 1
        modules = parallel_model.stage_modules(stage)
        output.register_hook(
            lambda x: parallel_model.gradient_sync.before_backward(x, last, modules)
        )
        return output

    def _build_stage(self, stage: int, batch: Batch) -> PipelineStage:
        """Build a stage. Example tensors spare the stages a pass to infer their shapes."""
        mesh = self.parallel_model.mesh
        num_stages = mesh.dims.num_stages
        shape = self.parallel_model.hidden_shape(batch)
        hidden = torch.empty(shape, device=mesh.device, requires_grad=True)
        inputs = hidden if stage else torch.zeros(1, dtype=torch.int64)
        outputs = hidden.new_zeros((), requires_grad=True) if stage == num_stages - 1 else hidden
        module = _StageModule(partial(self._run_stage, stage))
        return PipelineStage(
            module, stage, num_stages, mesh.device, inputs, outputs, group=mesh.groups["pp"]
        )

    def _build_schedule(self, batches: Sequence[Batch]) -> Any:
        stages: Any = [self._build_stage(x, batches[0]) for x in self.parallel_model.mesh.stages]
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if len(stages) == 1:
            return Schedule1F1B(stages[0], len(batches), **options)
        return ScheduleInterleaved1F1B(stages, len(batches), **options)

    def step(
        self, batches: Sequence[Batch], counts: Mapping[str, int], scale: Tensor
    ) -> dict[str, Tensor]:
        """Accumulate one step's gradient, and return the objective's sums (0 on earlier ranks)."""
        mesh = self.parallel_model.mesh
        indices = torch.arange(len(batches))
        shapes = len(batches), *self.parallel_model.hidden_shape(batches[0])
        if shapes != self._shapes:  # at the first step, or in a stage with another batch or length
            self._schedule, self._shapes = self._build_schedule(batches), shapes
        self._batches, self._counts, self._scale = batches, counts, scale
        self._sums = {x: torch.zeros((), device=mesh.device) for x in counts if x != "tokens"}
        # The schedule needs an input and a target, but `_run_stage` takes both from the batch.
        inputs = [] if mesh.pp_rank else [indices]
        target = indices if mesh.is_last_stage else None
        self._schedule.step(*inputs, index=indices, target=target, return_outputs=False)
        return self._sums
