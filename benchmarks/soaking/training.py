"""A tiny training run that is killed in every phase, and loses its disk and its data."""

import os
import random
import resource
import shutil
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .attempt import Attempt, run_plainly, run_unharmed
from .compare import run_differences
from .corpora import CORPUS, SECOND_CORPUS, write_training_corpus
from .observer import Aim
from .phases import BACKGROUND
from .scenario import MAX_MISSES, SIGNALS, TIMED_SHARE, Hit, Scenario
from .workspace import CACHE, RUNS, forget, has_own_mounts, partial_files

KEYS = [
    *(f"data.train={CORPUS}", "tokenizer.vocab_size=400", "data.seq_len=32", "model.family=gpt2"),
    *("model.layers=2", "model.width=32", "model.heads=2", "model.dropout=0.1", "optim.name=muon"),
    *("train.batch_size=4", "train.precision=fp32", "train.device=cpu", "train.compile=false"),
    *("checkpoint.every=5", "checkpoint.keep_best=true", "checkpoint.keep_weights=true"),
    *("validation.every=7", "validation.tokens=256"),
]
FSDP = ["parallel.processes=2", "parallel.shard=true"]
EARLY = ["tokenizer training", "preparing"]
RESUMING = ["preparing", "setting up", "writing run.json", "cutting the log"]
MIDDLE = ["steps", "saving", BACKGROUND, "pruning", "validation"]
LATE = ["last validation", "export", "report"]
STEPS_PER_KILL = 8
SURVEY_STEPS = 20
RUN, TWIN, TWIN_CACHE = RUNS / "run", Path("twin"), Path("twin-cache")


class Mishap(NamedTuple):
    """An entry of a run's plan, which is carried out as `action(what, step)`."""

    action: Callable[[str, int], None]
    what: str
    step: int = 0


def saved_step() -> int:
    """Return the step of the run's newest checkpoint, or 0."""
    steps = (int(path.name.removeprefix("step-")) for path in RUN.glob("checkpoints/step-*"))
    return max(steps, default=0)


class Training(Scenario):
    """Kills `pretrainer train`."""

    first_step = 0  # at which the run starts
    early_share = 0.12  # of the kills, which come before the run's first checkpoint

    def __init__(self, keys: Sequence[str], kills: int, rng: random.Random) -> None:
        super().__init__(keys, kills, rng)
        self.last_step = self.first_step + STEPS_PER_KILL * kills + 150
        self._saved_before = 0

    def command(self, out: Path, last_step: int) -> list[str]:
        return ["train", f"out={out}", *KEYS, *self.keys, f"train.steps={last_step}"]

    def next_command(self) -> list[str]:
        """Return the command with which the next attempt starts or resumes the run."""
        return self.command(RUN, self.last_step)

    def prepare(self) -> None:
        """Make what the command needs."""
        for path in (CORPUS, SECOND_CORPUS):
            write_training_corpus(path, self.rng)

    def survey(self) -> None:
        """Learn from two short runs how many calls and CPU seconds each phase usually takes."""
        command = self.command(Path("survey"), self.first_step + SURVEY_STEPS)
        self.calls: dict[str, int] = {}
        self.seconds: dict[str, float] = {}
        for counting in (True, False):  # counting slows a run down
            forget("token*")
            spans = run_unharmed([*command, "checkpoint.background=true"], counting).spans()
            shutil.rmtree("survey")
            for phase, passes in spans.items():
                usual = max if phase in LATE else median
                if counting:
                    self.calls[phase] = int(usual(span.calls for span in passes))
                else:
                    self.seconds[phase] = usual(span.cpu for span in passes)
        self.corpus_count = len(spans["preparing"])

    def start(self, aim: Aim | None, *more: str) -> Attempt:
        """Start the run with a random choice of harmless settings, and wait until it halts."""
        phase = aim.phase if aim else None
        self._saved_before = saved_step()
        if phase in EARLY:
            forget("tokens" if phase == "preparing" else "token*")
        if phase == "export" and (RUN / "model").exists():  # the last kill came too late
            self.judge("weights", run_differences(RUN, TWIN, "model/*.safetensors"))
            shutil.rmtree(RUN / "model")
        background = phase == BACKGROUND or (phase != "saving" and self.rng.random() < 0.5)
        harmless = f"checkpoint.background={background}", f"data.workers={self.rng.randrange(2)}"
        attempt = Attempt([*self.next_command(), *harmless, *more], aim)
        if aim and not attempt.reach_aim():
            raise RuntimeError(f"{aim} was never reached:\n{attempt.text}")
        return attempt

    def end(self, attempt: Attempt, what: str, statuses: set[int], *said: str) -> None:
        """Also check that no checkpoint is lost, and that temporary files do not pile up."""
        super().end(attempt, what, statuses, *said)
        if saved_step() < self._saved_before or "damaged" in attempt.text:
            self.faults.append(f"{what}: a checkpoint was lost")
        # A kill leaves one, and another phase's may still wait for its turn.
        if len(partial := partial_files()) > 4:
            self.faults.append(f"{what}: temporary files pile up: {partial}")

    def try_kill(
        self, aim: Aim, delay: float | None, *more: str, signals: Sequence[signal.Signals] = SIGNALS
    ) -> Hit | None:
        """Start the run, signal it at `aim` or `delay` seconds later, and check how it ends."""
        attempt = self.start(aim, *more)
        ranks = {f"rank {rank}": process for rank, process in sorted(attempt.ranks.items())}
        hit = self.strike(attempt, ranks, delay, signals)
        if hit is None:
            self.end(attempt, f"a miss in {aim.phase}", {0})
            return None
        statuses = {1} if hit.whom in ranks else {-hit.number, 130}
        # The run may stop in good order, or a rank may have delivered its result already.
        if hit.number != signal.SIGKILL or (hit.whom in ranks and aim.phase in LATE):
            statuses.add(0)
        self.end(attempt, f"{hit}, at step {attempt.halted.step}", statuses)
        return hit

    def kill(self, phase: str, step: int) -> None:
        """Kill the run at a random call of the phase, or at a random time in it."""
        rng = self.rng
        step = step if phase in MIDDLE else 0
        skip = rng.randrange(self.corpus_count) if phase == "preparing" else 0
        for _ in range(MAX_MISSES):
            if rng.random() < TIMED_SHARE:
                calls, delay = 1, rng.random() * self.seconds[phase]
            else:
                calls, delay = rng.randint(1, self.calls[phase]), None
            if self.try_kill(Aim(phase, step, calls, skip), delay):
                return
        raise RuntimeError(f"No signal in {phase} has hit a live process.")

    def fill(self, phase: str, step: int) -> None:
        """Fill the disk as the phase begins, and start once more before there is room again."""
        disk = CACHE if phase in EARLY else RUNS
        attempt = self.start(Aim(phase, step if phase in MIDDLE else 0))
        self.counts[f"full disks: {disk}"] += 1
        if not has_own_mounts():
            for process in attempt.ranks.values() or [attempt.process]:
                resource.prlimit(process, resource.RLIMIT_FSIZE, (4096, 4096))
            self.end(attempt, f"size limit in {phase}", {1}, "too large", str(disk))
            return
        ballast = disk / "ballast"
        with suppress(OSError), ballast.open("wb") as file:
            while True:
                file.write(bytes(2**20))
        if disk == RUNS:  # leave room for up to two pages
            os.truncate(ballast, ballast.stat().st_size - self.rng.randrange(3) * 4096)
        self.end(attempt, f"full {disk} in {phase}", {1}, "No space left", str(disk))
        self.end(self.start(None), f"{disk} still full", {1, 2}, "space", str(disk))
        ballast.unlink()

    def vanish(self, what: str, step: int) -> None:
        """Take a file away under a run, which must not notice, and then start without it."""
        stop = max(step, saved_step()) + 8
        attempt = self.start(Aim("steps", step), f"train.stop_at={stop}")
        if what == "source":
            CORPUS.rename("away")
        elif what == "shard":
            next(CACHE.glob("tokens/[!.]*/main/tokens-*.bin")).unlink()
        else:
            forget("*")
        self.end(attempt, f"the {what} vanishes", {0})
        if what == "source":
            self.end(self.start(None), "the source is gone", {2}, str(CORPUS), "does not exist")
            Path("away").rename(CORPUS)
        else:
            self.end(self.start(None, f"train.stop_at={stop + 2}"), f"the {what} is gone", {0})
        self.counts["vanished files"] += 1

    def early_mishaps(self, kills: int) -> Iterable[Mishap]:
        yield Mishap(self.fill, "tokenizer training")
        for phase in self.spread(EARLY, kills):
            yield Mishap(self.kill, phase)

    def middle_mishaps(self, kills: int) -> Iterable[Mishap]:
        resuming = round(kills / 6)
        phases = self.spread(MIDDLE, kills - resuming) + self.spread(RESUMING, resuming)
        actions = [(self.kill, phase) for phase in phases]
        actions += [(self.fill, phase) for phase in ("preparing", "steps", "saving", BACKGROUND)]
        actions += [(self.vanish, what) for what in ("source", "shard", "cache")]
        self.rng.shuffle(actions)
        # The last steps stay free, since a mishap may take the run beyond its own step.
        steps = self.rng.choices(range(self.first_step + 10, self.last_step - 100), k=len(actions))
        for (action, what), step in zip(actions, sorted(steps), strict=True):
            yield Mishap(action, what, step)

    def late_mishaps(self, kills: int) -> Iterable[Mishap]:
        yield Mishap(self.fill, "export")
        for phase in self.spread(LATE, kills):
            yield Mishap(self.kill, phase)

    def plan(self) -> Iterable[Mishap]:
        early, late = round(self.kills * self.early_share), round(self.kills * 0.15)
        yield from self.early_mishaps(early)
        yield from self.middle_mishaps(self.kills - early - late)
        yield from self.late_mishaps(late)

    def compare(self, twin: Path, step: int) -> None:
        """Compare the run with a twin, when both have stopped at `step`."""
        state = f"checkpoints/step-{step}/*.safetensors", f"checkpoints/step-{step}/state.json"
        self.judge("weights", run_differences(RUN, twin, "weights/*/model*"))
        self.judge("optimizer and state", run_differences(RUN, twin, *state))
        self.judge("metrics.jsonl", run_differences(RUN, twin, "metrics.jsonl"))

    def soak(self) -> None:
        self.counts["steps in the run"] = self.last_step - self.first_step
        self.prepare()
        self.survey()
        shutil.copytree(CACHE / "machines", TWIN_CACHE / "machines")
        run_plainly(self.command(TWIN, self.last_step), TWIN_CACHE)
        for action, what, step in self.plan():
            action(what, step)
        run_plainly(self.command(RUN, self.last_step), CACHE)
        self.compare(TWIN, self.last_step)
        self.judge("weights", run_differences(RUN, TWIN, "model/*.safetensors"))
