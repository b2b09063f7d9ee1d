"""A run whose stages change the mixture, the batch size and the length, killed at boundaries."""

import json
import random
import signal
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import cycle, pairwise
from pathlib import Path

from .corpora import CORPUS, SECOND_CORPUS
from .observer import Aim
from .training import TWIN, Mishap, Training, saved_step

# The run goes round these. Each boundary changes all three settings, and each corpus pauses once.
STAGES = [
    {"weights": [1, 0], "seq_len": 16, "batch_size": 6},
    {"weights": [3, 1], "seq_len": 32, "batch_size": 4},
    {"weights": [0, 1], "seq_len": 24, "batch_size": 2},
    {"weights": [1, 3], "seq_len": 32, "batch_size": 3},
]
CYCLE = 35  # steps after which the pattern of checkpoints and validations repeats
MARGIN = 30  # steps, which is more than one mishap takes the run beyond its aim


class Stages(Training):
    """Kills `pretrainer train` within its stages, and in the steps around each boundary."""

    def __init__(self, keys: Sequence[str], kills: int, rng: random.Random) -> None:
        super().__init__(keys, kills, rng)
        count = min(max(kills // 15, 2), 8)
        spacing = (self.last_step - 80) // count // CYCLE * CYCLE
        # The last step of each stage. Neither it nor the next step is saved in the usual course.
        self.boundaries = [spacing * (index + 1) + 3 for index in range(count)]

    def command(self, out: Path, last_step: int) -> list[str]:
        ends = [boundary / self.last_step for boundary in self.boundaries]
        if last_step != self.last_step:  # a short run has stages of equal length
            ends = [(index + 1) / (len(ends) + 1) for index in range(len(ends))]
        stages = [stage | {"until": end} for stage, end in zip(cycle(STAGES), [*ends, None])]
        mixture = f"data.train=[{CORPUS}, {SECOND_CORPUS}]"
        return [*super().command(out, last_step), mixture, f"stages={json.dumps(stages)}"]

    def check_boundaries(self) -> None:
        """Check in the twin's log that the stages end where the kills are aimed."""
        records = map(json.loads, (TWIN / "metrics.jsonl").read_text().splitlines())
        steps = [record for record in records if "stage" in record]
        ends = [old["step"] for old, new in pairwise(steps) if old["stage"] != new["stage"]]
        if ends != self.boundaries:
            self.faults.append(f"the stages end at the steps {ends}, not {self.boundaries}")

    def kill_exactly(self, phase: str, step: int, *more: str) -> None:
        """Kill the run in exactly this step, or while it saves this step.

        The signal is SIGKILL, since any other would let the run go on to its next checkpoint.
        """
        if saved_step() >= step:
            raise RuntimeError(f"The run is past step {step}, at which it was to be killed.")
        aim = Aim(phase, step, self.rng.randint(1, self.calls[phase]))
        if self.try_kill(aim, None, *more, signals=[signal.SIGKILL]):
            self.counts["kills at a boundary"] += 1

    def kill_saving_each_step(self, phase: str, step: int) -> None:
        """Kill the run so that it resumes from the step before, or from this one if it is saved."""
        self.kill_exactly(phase, step, "checkpoint.every=1", "checkpoint.background=false")

    def boundary_kills(self, boundary: int) -> list[Mishap]:
        """Return kills after which the run resumes before, exactly at, and after a boundary."""
        return [
            Mishap(self.kill_exactly, "steps", boundary + 1),  # it falls back to the old stage
            Mishap(self.kill_saving_each_step, "steps", boundary),
            Mishap(self.kill_saving_each_step, "saving", boundary),
            Mishap(self.kill_saving_each_step, "steps", boundary + 1),
            Mishap(self.kill_saving_each_step, "saving", boundary + 1),
            Mishap(self.kill_saving_each_step, "steps", boundary + 2),
        ]

    def middle_mishaps(self, kills: int) -> Iterable[Mishap]:
        """Give up to two thirds of the kills to the boundaries, and deal them in good time."""
        self.check_boundaries()
        possible = [kill for step in self.boundaries for kill in self.boundary_kills(step)]
        chosen = self.rng.sample(range(len(possible)), min(len(possible), 2 * kills // 3))
        waiting = deque(possible[index] for index in sorted(chosen))
        for mishap in super().middle_mishaps(kills - len(waiting)):
            while waiting and max(mishap.step, saved_step()) + MARGIN > waiting[0].step:
                yield waiting.popleft()
            yield mishap
        yield from waiting
