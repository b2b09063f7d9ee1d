"""A branch that is killed as it starts from its parent's checkpoint, and afterwards."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from .attempt import Attempt, run_unharmed
from .compare import snapshot, unequal_keys
from .corpora import CORPUS, SECOND_CORPUS
from .training import RUN, Mishap, Training, saved_step
from .workspace import RUNS, partial_files

STARTING = [
    *("copying the parent", "preparing", "planning the branch"),
    *("setting up", "writing run.json", "committing the branch"),
]
PARENT = RUNS / "parent"  # on the branch's disk, where the two could share files by hard links
SHORT_TWIN = Path("short-twin")


class Branch(Training):
    """Kills `pretrainer branch`, which cools down on a new mixture and skips some batches.

    A branch starts only once. So a branch that has got through its start is trained for a few
    steps, compared with a twin that has stopped there too, and deleted.
    """

    first_step = 40
    short_step = 70  # at which those branches stop
    early_share = 0.45

    def command(self, out: Path, last_step: int) -> list[str]:
        mixture = f"[{{path: {CORPUS}, weight: 1}}, {{path: {SECOND_CORPUS}, weight: 3}}]"
        flags = ["--cooldown", str(last_step - self.first_step), "--skip", "44-46"]
        return ["branch", *flags, str(PARENT), str(out), f"data.train={mixture}"]

    def next_command(self) -> list[str]:
        """Now and then resume with `pretrainer train OUT`, which must do the same."""
        if (RUN / "run.json").exists() and self.rng.random() < 0.3:
            return ["train", str(RUN)]
        return super().next_command()

    def prepare(self) -> None:
        super().prepare()
        run_unharmed([*super().command(PARENT, self.first_step), "optim.decay=0"])
        self.parent = snapshot(PARENT)

    def check_parent(self) -> None:
        before, self.parent = self.parent, snapshot(PARENT)
        self.judge("the parent", unequal_keys(before, self.parent))

    def end(self, attempt: Attempt, what: str, statuses: set[int], *said: str) -> None:
        super().end(attempt, what, statuses, *said)
        self.check_parent()

    def compare_and_delete(self) -> None:
        """Check that what the kills have left of a start leads to the right branch."""
        attempt = self.start(None, f"train.stop_at={self.short_step}")
        self.end(attempt, "a branch after its killed starts", {0})
        self.compare(SHORT_TWIN, self.short_step)
        self.faults += [f"{path} is left" for path in partial_files() if RUN in path.parents]
        self.counts["short branches compared"] += 1
        shutil.rmtree(RUN)

    def kill_start(self, phase: str, step: int) -> None:
        if saved_step() or (RUN.exists() and self.rng.random() < 0.2):
            self.compare_and_delete()
        self.kill(phase, step)

    def early_mishaps(self, kills: int) -> Iterable[Mishap]:
        command = self.command(SHORT_TWIN, self.last_step)
        run_unharmed([*command, f"train.stop_at={self.short_step}"])
        yield Mishap(self.fill, "copying the parent")
        for phase in self.spread(STARTING, kills):
            yield Mishap(self.kill_start, phase)

    def soak(self) -> None:
        super().soak()
        self.check_parent()
