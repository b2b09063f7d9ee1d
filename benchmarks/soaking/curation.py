"""A curation job that is killed in every phase, and must end with the same bytes as its twin."""

import gc
import json
import shutil
import signal
from pathlib import Path

from .attempt import Attempt, run_plainly, run_unharmed
from .compare import digests, unequal_keys
from .corpora import write_dirty_corpus
from .observer import Aim
from .phases import CURATION_FUNCTIONS
from .scenario import MAX_MISSES, TIMED_SHARE, Hit, Scenario
from .workspace import CACHE, RUNS

PHASES = list(dict.fromkeys(CURATION_FUNCTIONS.values()))
TASK_PHASES = ["reading", "matching duplicates", "writing", "finding examples"]
KILLS_PER_JOB = 8
INPUT, OUT, TWIN = Path("dirty"), RUNS / "curated", Path("twin")


def is_finished() -> bool:
    manifest = OUT / "curation.json"
    return manifest.exists() and json.loads(manifest.read_text())["finished"]


def finished_tasks() -> dict[Path, int]:
    """Return the files that mark a shard as read or as written, with their times."""
    patterns = ".work/scan-*/[!.]*.json", ".work/write-*/[!.]*.json"
    return {path: path.stat().st_mtime_ns for x in patterns for path in OUT.glob(x)}


class Curation(Scenario):
    """Kills `pretrainer curate`.

    A job goes through each phase only once, so the kills are spread over many jobs. Each job is
    killed a few times, resumed to its end, compared with the twin, and deleted.
    """

    def command(self, out: Path) -> list[str]:
        return ["curate", f"data.train={INPUT}", f"out={out}", *self.keys]

    def survey(self) -> None:
        """Learn from two jobs how many calls and CPU seconds each pass through a phase takes."""
        self.counted = run_unharmed(self.command(OUT), counting=True).spans()
        self.compare_and_delete()
        self.timed = run_unharmed(self.command(OUT)).spans()
        self.compare_and_delete()
        if missing := [phase for phase in PHASES if phase not in self.timed]:
            raise RuntimeError(f"The job does not go through these phases: {missing}")

    def compare(self, complete: bool) -> None:
        """Compare the output with the twin's. Unless it is `complete`, `.work` may be left."""
        different = unequal_keys(digests(OUT), self.twin)
        if not complete:
            different = [name for name in different if not name.startswith(".work")]
        if not is_finished():  # anything may be missing, but a Parquet file is never half written
            different = [x for x in different if x in self.twin and (OUT / x).exists()]
            different = [name for name in different if name.endswith(".parquet")]
        tables = [name for name in different if name.startswith(("kept", "removed"))]
        self.judge("kept and removed Parquet files", tables)
        self.judge("summary, report and all else", [x for x in different if x not in tables])

    def compare_and_delete(self) -> None:
        if not is_finished():
            self.faults.append("the command has ended, and its job is not finished")
        self.compare(complete=True)
        shutil.rmtree(OUT)

    def finish_job(self) -> None:
        self.end(Attempt(self.command(OUT)), "resuming to the end", {0})
        self.counts["jobs compared"] += 1
        self.compare_and_delete()

    def choose_aim(self, phase: str) -> tuple[Aim, float | None]:
        """Return a random call in a random task of the phase, or else its start and a delay."""
        rng = self.rng
        skip = rng.randrange(len(self.timed[phase])) if phase in TASK_PHASES else 0
        if rng.random() < TIMED_SHARE:
            return Aim(phase, skip=skip), rng.random() * self.timed[phase][skip].cpu
        return Aim(phase, calls=rng.randint(1, self.counted[phase][skip].calls), skip=skip), None

    def try_kill(self, phase: str) -> Hit | None:
        """Start or resume the job and signal it. Return None if it is already past the aim."""
        before = finished_tasks()
        aim, delay = self.choose_aim(phase)
        attempt = Attempt(self.command(OUT), aim)
        hit = None
        if attempt.reach_aim():
            workers = attempt.workers
            if attempt.halted.process in workers:
                workers = [attempt.halted.process]
            others = {"a worker": self.rng.choice(workers)} if workers else {}
            hit = self.strike(attempt, others, delay)
        if hit is None or hit.whom == "a worker":  # the command replaces a worker, and goes on
            statuses = {0}
        elif hit.number == signal.SIGINT:  # it may come after the command's last line
            statuses = {130, 0} if is_finished() else {130}
        else:
            statuses = {-hit.number}
        what = str(hit or f"a miss in {phase}")
        self.end(attempt, what, statuses)
        if not is_finished() and not before.items() <= finished_tasks().items():
            self.faults.append(f"{what}: the work of a finished task was lost")
        self.compare(complete=statuses == {0})
        return hit

    def kill(self, phase: str) -> None:
        for _ in range(MAX_MISSES):
            if is_finished():
                self.finish_job()
            if self.try_kill(phase):
                return
        raise RuntimeError(f"No signal in {phase} has hit a live process.")

    def soak(self) -> None:
        from pretrainer.curation.filters.language import _load_default_model

        _load_default_model()  # once, and not in every fork
        gc.freeze()
        write_dirty_corpus(INPUT, self.rng)
        run_plainly(self.command(TWIN), Path("twin-cache"))
        self.twin = digests(TWIN)
        self.survey()
        phases = self.spread(PHASES, self.kills)
        for first in range(0, len(phases), KILLS_PER_JOB):
            if OUT.exists():
                self.finish_job()
            for phase in sorted(phases[first : first + KILLS_PER_JOB], key=PHASES.index):
                self.kill(phase)
        run_plainly(self.command(OUT), CACHE)
        self.counts["jobs compared"] += 1
        self.compare_and_delete()
