"""What all scenarios share: dealing a kill, checking how a command ends, and keeping count."""

import random
import signal
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .attempt import Attempt
from .workspace import partial_files, semaphores, temporary_files

SIGNALS = [signal.SIGKILL] * 8 + [signal.SIGTERM, signal.SIGINT]
TIMED_SHARE = 0.4  # of the kills come at a random time, so that they can land within a call
MAX_MISSES = 20  # in a row, before a scenario gives up


class Hit(NamedTuple):
    """A signal that has reached a live process."""

    number: signal.Signals
    whom: str
    phase: str

    def __str__(self) -> str:
        return f"{self.number.name} to {self.whom} in {self.phase}"


@dataclass
class Outcome:
    kills: int
    sections: list[Mapping[str, object]]  # of the scenario's column in the table of results
    faults: list[str]


class Scenario:
    """A command that is killed `kills` times and repeated, beside an unbroken twin.

    `keys` are added to the command. A subclass implements `soak`.
    """

    def __init__(self, keys: Sequence[str], kills: int, rng: random.Random) -> None:
        self.keys, self.kills, self.rng = keys, kills, rng
        self.hits: Counter[str] = Counter()  # by phase
        self.counts: Counter[str] = Counter()
        self.verdicts: dict[str, str] = {}
        self.faults: list[str] = []
        self.most_partial = 0

    def soak(self) -> None:
        """Deal all kills in the current folder, and compare the results."""
        raise NotImplementedError

    def spread(self, phases: Sequence[str], count: int) -> list[str]:
        """Return `count` phases in a random order, each as often as the others."""
        order = self.rng.sample(phases, len(phases))
        return [order[index % len(order)] for index in range(count)]

    def strike(
        self,
        attempt: Attempt,
        others: Mapping[str, int],
        delay: float | None,
        signals: Sequence[signal.Signals] = SIGNALS,
    ) -> Hit | None:
        """Signal a halted attempt's command, one of `others`, or all. Return None for a miss.

        With a `delay`, the attempt first runs on for that many seconds.
        """
        victims = {"the command": attempt.process, "all": attempt.process, **others}
        number, whom = self.rng.choice(signals), self.rng.choice(list(victims))
        if number == signal.SIGINT:  # a terminal sends it to the whole group
            whom = "all"
        if delay is not None:
            attempt.release()
            time.sleep(delay)
        phase = attempt.send(number, victims[whom], whole_group=whom == "all")
        if phase is None:
            self.counts["misses, which are not counted"] += 1
            return None
        self.hits[phase] += 1
        self.counts.update([number.name, f"sent to {whom}"])
        return Hit(number, whom, phase)

    def end(self, attempt: Attempt, what: str, statuses: set[int], *said: str) -> None:
        """Wait for an attempt. If it fails, it must give one message, with the words `said`."""
        status, text = attempt.finish(), attempt.text
        message = text.partition("Error: ")[2]
        expected_errors = 1 if status > 0 else 0
        is_clear = text.count("Error: ") == expected_errors and "Traceback" not in text
        if status not in statuses or not is_clear or not all(word in message for word in said):
            self.faults.append(f"{what}: status {status}, after\n{text[-1500:]}")
        self.most_partial = max(self.most_partial, len(partial_files()))

    def judge(self, subject: str, different: Sequence[str]) -> None:
        """Record a comparison, given the names of the files that differ."""
        self.verdicts.setdefault(subject, "identical")
        if different:
            self.verdicts[subject] = "DIFFER"
            self.faults.append(f"{subject}: these differ: {', '.join(different[:10])}")

    def outcome(self) -> Outcome:
        """Check that every kill was dealt and nothing is left, and return the results."""
        kills, partial, temporary = self.hits.total(), partial_files(), temporary_files()
        if kills != self.kills:
            self.faults.append(f"{kills} of {self.kills} kills were dealt")
        sockets = [path for path in temporary if path.is_socket()]
        self.faults += [f"{path} is left" for path in partial + temporary if path not in sockets]
        sections: list[Mapping[str, object]] = [
            {"kills": kills},
            {f"- {phase}": count for phase, count in self.hits.items()},
            dict(self.counts),
            self.verdicts,
            {"temporary files: most, last": f"{self.most_partial}, {len(partial)}"},
            {"empty sockets left by multiprocessing": len(sockets)},
            {"semaphores left by multiprocessing": len(semaphores())},
            {"faults": len(self.faults)},
        ]
        return Outcome(kills, sections, self.faults)
