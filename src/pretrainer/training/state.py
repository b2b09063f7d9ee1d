"""The trainer's counters, which each checkpoint stores as state.json."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pretrainer.checkpoint import store
from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import read_versioned, write_versioned
from pretrainer.evaluation.config import lower_is_better
from pretrainer.training.planning.resolved_run import ResolvedRun, ValidationSettings

GO_BACK = (
    "To go back to a checkpoint from before that, with a lower learning rate, run: "
    "pretrainer branch CHECKPOINT NEW_OUT optim.lr=LR"
)


@dataclass
class TrainerState:
    """Everything that a resume needs, apart from the weights and the optimizer's state."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skips_in_a_row: int = 0  # consecutive steps whose loss or gradient was not finite
    first_step: int = 0  # the step at which a `transformers` Trainer run was taken over
    judged_by: str = ""  # the metric and the amount of data that the next five fields refer to
    best_step: int = 0
    best_tokens: int = 0
    best_value: float | None = None
    best_loss: float = 0.0  # breaks a tie in `best_value`
    stale: int = 0  # validations since the last improvement
    skipped_steps: int = 0  # for a spike, or for values that are not finite
    spike_window: dict[str, Any] = field(default_factory=dict)  # as of the last checkpoint

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        return cls(**read_versioned(checkpoint / store.STATE, "state", store.VERSION))

    def write(self, checkpoint: Path) -> None:
        write_versioned(checkpoint / store.STATE, "state", store.VERSION, asdict(self))

    def forget_best(self) -> None:
        """Start the search for the best step, and the count towards `patience`, afresh."""
        self.best_step = self.best_tokens = self.stale = 0
        self.best_value = None

    def track_best(self, settings: ValidationSettings) -> None:
        """Forget the best value if it was measured with another metric or amount of data."""
        judged_by = f"{settings.metric} on {settings.tokens} tokens"
        if settings.tracks_best and self.judged_by != judged_by:
            self.judged_by = judged_by
            self.best_value = None
            self.stale = 0

    def record_validation(self, value: float, loss: float, settings: ValidationSettings) -> None:
        """Update the best step and the patience counter with the current step's metric."""
        if self.best_value is None:
            gain = math.inf
        elif lower_is_better(settings.metric):
            gain = self.best_value - value
        else:
            gain = value - self.best_value
        self.stale = 0 if gain > settings.min_delta else self.stale + 1
        if gain > 0 or (gain == 0 and loss < self.best_loss):
            self.best_step = self.step
            self.best_tokens = self.tokens
            self.best_value = value
            self.best_loss = loss

    def stops_early(self, run: ResolvedRun) -> bool:
        """Return whether early stopping ends the run before its budget does."""
        settings = run.validation
        if settings.patience is None or self.step == run.steps:
            return False
        perfect = settings.metric.startswith("acc") and self.best_value == 1
        return perfect or self.stale >= settings.patience

    def divergence_error(self) -> PretrainerError:
        return PretrainerError(
            f"Training diverged: the loss or its gradient is not finite at step {self.step}. "
            "Earlier checkpoints are kept. Train again with a lower optim.lr, or with "
            f"train.precision=fp32. {GO_BACK}"
        )
