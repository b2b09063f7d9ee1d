"""Pipeline parallelism: runs a step's micro-batches through the stages on the 1F1B schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from pretrainer.models.base import Batch
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective, mean_loss
from pretrainer.parallel.device import autocast


class Pipeline(nn.Module):
    """This rank's stage of the pipeline.

    Every stage loads the same batches, so only hidden states are sent from one stage to the next.
    """

    def __init__(self, parallel_model: ParallelModel, objective: Objective, precision: str) -> None:
        super().__init__()
        self.parallel_model = parallel_model
        self.objective = objective
        self.precision = precision
        self._schedule: Any = None

    def forward(self, stage_input: Tensor, index: Tensor) -> Tensor:
        mesh, model = self.parallel_model.mesh, self.parallel_model.model
        batch = dict(self._batches[int(index)])
        if mesh.pp_rank:
            batch["hidden"] = stage_input
        with autocast(mesh.device, self.precision):
            if not mesh.is_last_stage:
                return model(batch)["hidden"]
            sums = self.objective.loss(model, batch)
        for name, value in sums.items():
            self._sums[name] = self._sums[name] + value.detach()
        return mean_loss(sums, self._counts) * self._scale

    def _build_schedule(self, batches: Sequence[Batch]) -> Any:
        """Build the schedule. Example tensors spare the stages a pass to infer their shapes."""
        mesh = self.parallel_model.mesh
        shape = (*batches[0]["inputs"].shape, self.parallel_model.arch.hidden_size)
        hidden = torch.empty(shape, device=mesh.device, requires_grad=True)
        inputs = hidden if mesh.pp_rank else torch.zeros(1, dtype=torch.int64)
        outputs = hidden.new_zeros((), requires_grad=True) if mesh.is_last_stage else hidden
        stage = PipelineStage(
            self, mesh.pp_rank, mesh.dims.pp, mesh.device, inputs, outputs, group=mesh.groups["pp"]
        )
        return Schedule1F1B(stage, len(batches), lambda loss, _: loss, scale_grads=False)

    def step(
        self, batches: Sequence[Batch], counts: Mapping[str, int], scale: Tensor
    ) -> dict[str, Tensor]:
        """Accumulate one step's gradient, and return the objective's sums (0 on earlier stages)."""
        mesh = self.parallel_model.mesh
        indices = torch.arange(len(batches))
        self._schedule = self._schedule or self._build_schedule(batches)
        self._batches, self._counts, self._scale = batches, counts, scale
        self._sums = {x: torch.zeros((), device=mesh.device) for x in counts if x != "tokens"}
        # The schedule needs an input and a target, but `forward` takes both from the batch.
        inputs = [] if mesh.pp_rank else [indices]
        target = indices if mesh.is_last_stage else None
        self._schedule.step(*inputs, index=indices, target=target, return_outputs=False)
        return self._sums
