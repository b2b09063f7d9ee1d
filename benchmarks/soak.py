"""Runs that are killed, and lose their disk and data, beside unbroken ones; and long runs' cost.

Linux only. It exits with 1 if any check fails.
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

from attempt import BACKGROUND, PHASES, Aim, Attempt, warm_up
from common import table

KEYS = [
    *("data.train=corpus.txt", "tokenizer.vocab_size=400", "data.seq_len=32", "model.family=gpt2"),
    *("model.layers=2", "model.width=32", "model.heads=2", "model.dropout=0.1", "optim.name=muon"),
    *("train.batch_size=4", "train.precision=fp32", "train.device=cpu", "train.compile=false"),
    *("checkpoint.every=5", "checkpoint.keep_best=true", "checkpoint.keep_weights=true"),
    *("validation.every=7", "validation.tokens=256"),
]
LAYOUTS = {"1 process": [], "2 ranks": ["parallel.processes=2", "parallel.shard=true"]}
EARLY, LATE = ["tokenizer training", "preparing"], ["last validation", "export", "report"]
MIDDLE = ["steps", "saving", BACKGROUND, "pruning", "validation"]
RESUMING = ["setting up", "cutting the log", "preparing"]
SIGNALS = [signal.SIGKILL] * 8 + [signal.SIGTERM, signal.SIGINT]
STEPS_PER_KILL = 8
RUNS, CACHE, CORPUS, TEMPORARY = map(Path, ("runs", "cache", "corpus.txt", "temporary"))
OWN_MOUNTS = "SOAK_OWN_MOUNTS"


def write_corpus(rng: random.Random) -> None:
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(3000)]
    often = [1 / rank for rank in range(1, len(words) + 1)]
    lines = (" ".join(rng.choices(words, often, k=rng.randint(10, 80))) for _ in range(400))
    CORPUS.write_text("\n".join(lines) + "\n")


def with_own_mounts() -> None:
    """Start again in a mount namespace, where the system allows one."""
    if OWN_MOUNTS not in os.environ and shutil.which("unshare"):
        unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
        trial = [*unshare, "mount", "-t", "tmpfs", "soak", tempfile.gettempdir()]
        if not subprocess.run(trial, capture_output=True).returncode:
            os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {OWN_MOUNTS: "1"})


@contextmanager
def small_disk(folder: Path, megabytes: int) -> Iterator[None]:
    folder.mkdir()
    if mounts := OWN_MOUNTS in os.environ:
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "soak", folder])
    try:
        yield
    finally:
        if mounts:
            subprocess.check_call(["umount", "--lazy", folder])


def forget(kind: str) -> None:
    """Delete what is whole in the cache. What a kill has left there is the product's to delete."""
    for entry in CACHE.glob(f"{kind}/[!.]*"):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def content(path: Path) -> Any:
    """Return all of a file that must be equal: not times, nor the order of a header's keys."""
    if path.suffix == ".safetensors":
        from safetensors import deserialize

        return dict(deserialize(path.read_bytes()))
    text = path.read_text()
    records = map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text])
    measured = ("seconds", "tokens_per_second", "mfu", "peak_memory_bytes", "data_wait_seconds")
    return [record | dict.fromkeys(measured) for record in records]


def differences(run: Path, twin: Path, *patterns: str) -> list[str]:
    names = [path.relative_to(twin) for pattern in patterns for path in twin.glob(pattern)]
    assert names, patterns
    return [
        str(x) for x in names if not (run / x).exists() or content(run / x) != content(twin / x)
    ]


def unharmed(words: list[str], counting: bool = False) -> Attempt:
    if (attempt := Attempt(words, counting=counting)).finish():
        sys.exit(attempt.text)
    return attempt


class Soak:
    def __init__(self, layout: str, kills: int, rng: random.Random) -> None:
        self.layout, self.kills, self.rng = layout, kills, rng
        self.steps = STEPS_PER_KILL * kills + 150
        self.run, self.twin = RUNS / "run", Path(f"twin-{layout[0]}")
        self.hits: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.most_partial = self._before = 0

    def words(self, out: Path, *more: str) -> list[str]:
        keys = [*KEYS, *LAYOUTS[self.layout], f"train.steps={self.steps}", *more]
        return ["train", f"out={out}", *keys]

    def plainly(self, out: Path, cache: Path) -> None:
        """Run the command as a user does, neither forked nor observed."""
        line = [sys.executable, "-m", "pretrainer", *self.words(out)]
        env = os.environ | {"PRETRAINER_CACHE": str(cache)}
        if (done := subprocess.run(line, env=env, capture_output=True, text=True)).returncode:
            sys.exit(f"{line} failed:\n{done.stderr}")

    def survey(self, counting: bool) -> dict[str, float]:
        """Return each phase's usual calls, or else its CPU seconds, by a short run."""
        forget("token*")
        words = self.words(Path("survey"), "train.steps=20", "checkpoint.background=true")
        attempt = unharmed(words, counting)
        shutil.rmtree("survey")
        spans = {name: [x[not counting] for x in found] for name, found in attempt.spans().items()}
        return {name: (max if name in LATE else median)(found) for name, found in spans.items()}

    def saved(self) -> int:
        return max((int(x.name[5:]) for x in self.run.glob("checkpoints/step-*")), default=0)

    def partial(self) -> list[Path]:
        found = (path for disk in (RUNS, CACHE, TEMPORARY) for path in disk.rglob(".partial-*"))
        return [path for path in found if ".partial-" not in str(path.parent)]

    def start(self, aim: Aim | None, *more: str) -> Attempt:
        phase, self._before = aim and aim.phase, self.saved()
        if phase in EARLY:
            forget("tokens" if phase == "preparing" else "token*")
        if phase == "export" and (self.run / "model").exists():  # the last kill came too late
            self.faults += differences(self.run, self.twin, "model/*.safetensors")
            shutil.rmtree(self.run / "model")
        background = phase == BACKGROUND or (phase != "saving" and self.rng.random() < 0.5)
        free = f"checkpoint.background={background}", f"data.workers={self.rng.randrange(2)}"
        attempt = Attempt(self.words(self.run, *free, *more), aim)
        if aim and not attempt.reach_aim():
            sys.exit(f"{aim} was never reached:\n{attempt.text}")
        return attempt

    def end(self, attempt: Attempt, what: str, statuses: set[int], *said: str) -> None:
        """Whatever happened, there is at most one message, and no checkpoint is lost."""
        status, text = attempt.finish(), attempt.text
        message = text.partition("Error: ")[2]
        clear = text.count("Error: ") == (status > 0) and "Traceback" not in text
        if status not in statuses or not clear or not all(word in message for word in said):
            self.faults.append(f"{what}: status {status}, after\n{text[-1500:]}")
        if self.saved() < self._before or "damaged" in text:
            self.faults.append(f"{what}: a checkpoint was lost")
        self.most_partial = max(self.most_partial, len(partial := self.partial()))
        if len(partial) > 4:  # a kill leaves one, and another phase's may still wait for its turn
            self.faults.append(f"{what}: temporary files pile up: {partial}")

    def aim(self, phase: str, step: int) -> Aim:
        return Aim(phase, step * (phase in MIDDLE), self.rng.randint(1, int(self.calls[phase])))

    def kill(self, phase: str, step: int) -> None:
        """Strike at a random call of the phase or, to land within calls, at a random time."""
        rng = self.rng
        number, timed, delay = rng.choice(SIGNALS), rng.random() < 0.4, rng.random()
        whom = rng.choice(
            ["the command", "all"] + ["rank 0", "rank 1"] * bool(LAYOUTS[self.layout])
        )
        whom = "all" if number == signal.SIGINT else whom  # as a terminal sends it
        aim = self.aim(phase, step)
        attempt = self.start(Aim(phase, aim.step, 1) if timed else aim)
        victims = {f"rank {rank}": process for rank, process in attempt.ranks.items()}
        victims |= {"the command": attempt.process, "all": -attempt.process}
        if timed:
            attempt.release()
            time.sleep(delay * self.seconds[phase])
        hit = attempt.phase()
        with suppress(ProcessLookupError):
            os.kill(victims[whom], number)
        statuses = {1} if "rank" in whom else {-number, 130}
        statuses |= {0} if number != signal.SIGKILL or phase in LATE else set()
        self.end(attempt, f"{number.name} to {whom} in {hit}", statuses)
        self.hits[hit] += 1
        self.counts.update([number.name, f"sent to {whom}"])

    def fill(self, phase: str, step: int) -> None:
        """Fill the disk as the phase begins, and start once more before there is room again."""
        disk, room = CACHE if phase in EARLY else RUNS, self.rng.randrange(3) * 4096
        attempt = self.start(Aim(phase, step * (phase in MIDDLE), 1))
        self.counts[f"full disks: {disk}"] += 1
        if OWN_MOUNTS not in os.environ:
            for process in attempt.ranks.values():
                resource.prlimit(process, resource.RLIMIT_FSIZE, (4096, 4096))
            return self.end(attempt, f"size limit in {phase}", {1}, "too large", str(disk))
        with suppress(OSError), (ballast := disk / "ballast").open("wb") as file:
            while True:
                file.write(bytes(2**20))
        os.truncate(ballast, ballast.stat().st_size - room * (disk == RUNS))
        self.end(attempt, f"full {disk} in {phase}", {1}, "No space left", str(disk))
        self.end(self.start(None), f"{disk} still full", {1, 2}, "space", str(disk))
        ballast.unlink()

    def vanish(self, what: str, step: int) -> None:
        """Take it away under a run, which must not notice, and then start without it."""
        stop = max(step, self.saved()) + 8
        attempt = self.start(Aim("steps", step, 1), f"train.stop_at={stop}")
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

    def plan(self) -> list[tuple[Callable[[str, int], None], str, int]]:
        def spread(phases: list[str], count: int) -> list[Any]:
            order = self.rng.sample(phases, len(phases))
            return [(self.kill, order[n % len(order)]) for n in range(count)]

        early, resuming, late = (round(self.kills * share) for share in (0.12, 0.12, 0.15))
        middle = spread(MIDDLE, self.kills - early - resuming - late) + spread(RESUMING, resuming)
        middle += [(self.fill, phase) for phase in ("preparing", "steps", "saving", BACKGROUND)]
        middle += [(self.vanish, what) for what in ("source", "shard", "cache")]
        self.rng.shuffle(middle)
        steps = sorted(self.rng.randrange(10, self.steps - 100) for _ in middle)
        return [
            *((*x, 0) for x in [(self.fill, EARLY[0]), *spread(EARLY, early)]),
            *((*x, step) for x, step in zip(middle, steps, strict=True)),
            *((*x, 0) for x in [(self.fill, "export"), *spread(LATE, late)]),
        ]

    def __call__(self) -> dict[str, object]:
        self.calls, self.seconds = self.survey(True), self.survey(False)
        shutil.copytree(CACHE / "machines", "twin-cache/machines", dirs_exist_ok=True)
        self.plainly(self.twin, Path("twin-cache"))
        for mishap, what, step in self.plan():
            mishap(what, step)
        self.plainly(self.run, CACHE)
        last = f"checkpoints/step-{self.steps}"
        compared = {
            "weights, at the end and at each save": ["model/*.safetensors", "weights/*/model*"],
            "optimizer and state": [f"{last}/*.safetensors", f"{last}/state.json"],
            "metrics.jsonl": ["metrics.jsonl"],
        }
        unequal = {name: differences(self.run, self.twin, *x) for name, x in compared.items()}
        self.faults += [f"{name} differs" for names in unequal.values() for name in names]
        self.faults += [f"{path} is left" for path in self.partial()]
        column = {"steps in the run": self.steps, "kills": self.hits.total()}
        column |= {f"- {x}": self.hits[x] for x in [*PHASES, BACKGROUND, "between phases"]}
        column |= dict(sorted(self.counts.items()))
        column |= {name: "DIFFER" if found else "identical" for name, found in unequal.items()}
        column["temporary files: most, last"] = f"{self.most_partial}, {len(self.partial())}"
        left = [path for path in TEMPORARY.rglob("*") if not path.is_dir()]
        self.faults += [f"{path} is left" for path in left if not path.is_socket()]
        column["empty sockets left by multiprocessing"] = len(left)
        shutil.rmtree(self.run)
        return column | {"faults": len(self.faults)}


def side_by_side(title: str, columns: dict[str, dict[str, object]]) -> None:
    names = dict.fromkeys(name for column in reversed(columns.values()) for name in column)
    table(title, [{"": x} | {k: v.get(x, 0) for k, v in columns.items()} for x in names])


def kills(args: argparse.Namespace) -> list[str]:
    shares = [args.kills - (on_two := round(0.3 * args.kills)), on_two]
    soaks = [
        Soak(layout, count, random.Random(f"{args.seed} {layout}"))
        for layout, count in zip(LAYOUTS, shares, strict=True)
    ]
    full = "ENOSPC on a tmpfs" if OWN_MOUNTS in os.environ else "a limit on the size of files"
    side_by_side(f"Seed {args.seed}; a full disk is {full}", {x.layout: x() for x in soaks})
    return [f"{soak.layout}: {fault}" for soak in soaks for fault in soak.faults]


def cost(layout: str, steps: int) -> dict[str, float]:
    """Return rank 0's CPU seconds and any rank's memory, in an unbroken run and in a resume."""
    words = ["train", "out=long", *KEYS, *LAYOUTS[layout], f"train.steps={steps}"]
    words += ["checkpoint.every=25", "validation.every=25", "checkpoint.background=true"]
    whole, again = unharmed(words), unharmed(words)
    spans = whole.spans()
    seconds = {name: sum(cpu for _, cpu in each) for name, each in spans.items()}
    found = {"steps, s": seconds["steps"], "saving, s": seconds["saving"] + seconds[BACKGROUND]}
    found |= {f"{name}, s": seconds[name] for name in ("validation", "report")}
    found["a resume, s"] = next(x.cpu for x in again.events if x.phase == LATE[0] and not x.rank)
    found["report.html, kB"] = Path("long/report.html").stat().st_size / 1e3
    for tenth in (2, 5, 10):
        within = range((tenth - 1) * steps // 10, tenth * steps // 10)
        times = [spans["steps"][index][1] for index in within]
        found[f"fastest step in tenth {tenth}, ms"] = 1e3 * min(times)
        taken = (x.memory for x in whole.events if x.phase == "steps" and x.step - 1 in within)
        found[f"memory in tenth {tenth}, MB"] = max(taken) / 1e6
    found["memory at the end, MB"] = max(x.memory for x in whole.events if x.step == steps) / 1e6
    shutil.rmtree("long")
    return found


def length(args: argparse.Namespace) -> list[str]:
    columns, faults = {}, []
    cost("1 process", 50)  # which fills the cache
    for layout, steps in zip(LAYOUTS, (args.steps, args.steps // 3), strict=True):
        for count in (steps, 10 * steps):
            found = cost(layout, count)
            columns[f"{layout}, {count:,} steps"] = {k: f"{v:.4g}" for k, v in found.items()}
        if found["memory in tenth 10, MB"] > found["memory in tenth 5, MB"] + 2:
            faults.append(f"{layout}: memory grows")
    side_by_side("Ten times the length", columns)
    return faults


def main() -> None:
    parts = {"kills": kills, "length": length}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200, help="of which 30%% are on two ranks")
    parser.add_argument("--steps", type=int, default=600, help="of the shorter run in one process")
    args = parser.parse_args()
    with_own_mounts()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        TEMPORARY.mkdir()
        tempfile.tempdir = os.environ["TMPDIR"] = str(TEMPORARY.absolute())
        os.environ |= {"PRETRAINER_CACHE": str(CACHE), "OMP_NUM_THREADS": "1"}
        write_corpus(random.Random(args.seed))
        warm_up()
        with small_disk(RUNS, 16 + args.kills), small_disk(CACHE, 8):
            faults = [fault for name in args.parts for fault in parts[name](args)]
    sys.exit("\n\n".join(faults) or None)


if __name__ == "__main__":
    main()
