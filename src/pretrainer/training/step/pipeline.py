"""An update's micro-batches through the stages of a pipeline, one forward and one backward."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from pretrainer.models.base import Batch
from pretrainer.models.parallelize import Placed
from pretrainer.objectives.base import Objective, mean_loss
from pretrainer.parallel.device import autocast


class Pipeline(nn.Module):
    """Every stage makes the same batches, so only hidden states travel, and a batch's number."""

    def __init__(self, placed: Placed, objective: Objective, precision: str) -> None:
        super().__init__()
        self.placed, self.objective, self.precision = placed, objective, precision
        self._schedule: Any = None

    def forward(self, carried: Tensor, number: Tensor) -> Tensor:
        grid, model = self.placed.grid, self.placed.model
        batch = {**self._batches[int(number)], **({"hidden": carried} if grid.stage else {})}
        with autocast(grid.device, self.precision):
            if not grid.last:
                return model(batch)["hidden"]
            sums = self.objective.loss(model, batch)
        for name, value in sums.items():
            self._sums[name] = self._sums[name] + value.detach()
        return mean_loss(sums, self._counts) * self._scale

    def _build(self, batches: Sequence[Batch]) -> Any:
        """Given the shapes, the stages need no trial pass."""
        grid, size = self.placed.grid, (*batches[0]["inputs"].shape, self.placed.shape.width)
        hidden = torch.empty(size, device=grid.device, requires_grad=True)
        given = hidden if grid.stage else torch.zeros(1, dtype=torch.int64)
        made = hidden.new_zeros((), requires_grad=True) if grid.last else hidden
        place = grid.stage, grid.layout.pipeline, grid.device
        stage = PipelineStage(self, *place, given, made, group=grid.groups["pipeline"])
        return Schedule1F1B(stage, len(batches), lambda loss, _: loss, scale_grads=False)

    def step(
        self, batches: Sequence[Batch], counts: Mapping[str, int], scale: Tensor
    ) -> dict[str, Tensor]:
        """Accumulate the gradient of one update. Its sums are zero but on the last stage."""
        grid, numbers = self.placed.grid, torch.arange(len(batches))
        self._schedule = self._schedule or self._build(batches)
        self._batches, self._counts, self._scale = batches, counts, scale
        self._sums = {x: torch.zeros((), device=grid.device) for x in counts if x != "tokens"}
        given, target = [numbers] * (not grid.stage), numbers if grid.last else None
        self._schedule.step(*given, number=numbers, target=target, return_outputs=False)
        return self._sums
