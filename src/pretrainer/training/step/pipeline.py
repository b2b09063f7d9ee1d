"""An update's micro-batches through the stages of a pipeline, one forward and one backward."""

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
    """Every stage makes the same batches, so only hidden states travel, and a batch's number."""

    def __init__(self, parallel_model: ParallelModel, objective: Objective, precision: str) -> None:
        super().__init__()
        self.parallel_model, self.objective, self.precision = parallel_model, objective, precision
        self._schedule: Any = None

    def forward(self, carried: Tensor, number: Tensor) -> Tensor:
        mesh, model = self.parallel_model.mesh, self.parallel_model.model
        batch = {**self._batches[int(number)], **({"hidden": carried} if mesh.pp_rank else {})}
        with autocast(mesh.device, self.precision):
            if not mesh.is_last_stage:
                return model(batch)["hidden"]
            sums = self.objective.loss(model, batch)
        for name, value in sums.items():
            self._sums[name] = self._sums[name] + value.detach()
        return mean_loss(sums, self._counts) * self._scale

    def _build(self, batches: Sequence[Batch]) -> Any:
        """Given the shapes, the stages need no trial pass."""
        mesh, size = (
            self.parallel_model.mesh,
            (*batches[0]["inputs"].shape, self.parallel_model.arch.hidden_size),
        )
        hidden = torch.empty(size, device=mesh.device, requires_grad=True)
        given = hidden if mesh.pp_rank else torch.zeros(1, dtype=torch.int64)
        made = hidden.new_zeros((), requires_grad=True) if mesh.is_last_stage else hidden
        place = mesh.pp_rank, mesh.dims.pp, mesh.device
        stage = PipelineStage(self, *place, given, made, group=mesh.groups["pp"])
        return Schedule1F1B(stage, len(batches), lambda loss, _: loss, scale_grads=False)

    def step(
        self, batches: Sequence[Batch], counts: Mapping[str, int], scale: Tensor
    ) -> dict[str, Tensor]:
        """Accumulate the gradient of one update. Its sums are zero but on the last stage."""
        mesh, numbers = self.parallel_model.mesh, torch.arange(len(batches))
        self._schedule = self._schedule or self._build(batches)
        self._batches, self._counts, self._scale = batches, counts, scale
        self._sums = {x: torch.zeros((), device=mesh.device) for x in counts if x != "tokens"}
        given, target = [numbers] * (not mesh.pp_rank), numbers if mesh.is_last_stage else None
        self._schedule.step(*given, number=numbers, target=target, return_outputs=False)
        return self._sums
