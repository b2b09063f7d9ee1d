"""Running each side in a process of its own, and printing the results."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).parent
DATA = HERE.parent.parent / "shared" / "data"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN = "waiting for a turn\n"
UNTIMED_STEPS = 2
# For comparisons in which both sides must do the same work, or learn in the same way.
PLAIN_RECIPE = ["model.bigram_init=false", "train.sampled_softmax=false", "train.regularization=0"]
PEER_SIZE = {"layers": 4, "width": 256, "heads": 4, "ffn_width": 768}
UNGATED_SIZE = PEER_SIZE | {"ffn_width": 1024}  # for a feed-forward layer without a gate


def wait_for_turn() -> None:
    """Called by a side between steps, with its clock stopped."""
    print(TURN, end="", file=sys.__stdout__, flush=True)
    sys.stdin.readline()


class Side:
    """A process whose last line of output is a JSON object."""

    def __init__(self, *words: object, env: Mapping[str, object] | None = None) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            bufsize=1,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        )
        self._waiting = False
        self.result: dict[str, Any] | None = None

    def advance(self) -> None:
        """Let the process work until it waits for a turn or ends."""
        if self.result is not None:
            return
        if self._waiting:
            self._process.stdin.write("\n")
        line = self._process.stdout.readline()
        self._waiting = line == TURN
        if not self._waiting:
            _, status, usage = os.wait4(self._process.pid, 0)
            if status:
                self._log.seek(0)
                sys.exit(f"{self._process.args} failed:\n{self._log.read()[-3000:]}")
            unit = 1 if sys.platform == "darwin" else 1024
            self.result = json.loads(line or "{}") | {"peak_mb": usage.ru_maxrss * unit / 1e6}


def _finish(side: Side) -> dict[str, Any]:
    while side.result is None:
        side.advance()
    return side.result


def run(*words: object) -> dict[str, Any]:
    return _finish(Side(*words))


def side_by_side(sides: Sequence[Side]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(len(sides)) as pool:
        return list(pool.map(_finish, sides))


def ranks(count: int, *words: object) -> list[Side]:
    """Start the processes of one job as a launcher would, with one thread each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    env |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    places = [env | {"RANK": n, "LOCAL_RANK": n} for n in range(count)] if count > 1 else [{}]
    return [Side(*words, env=place | {"OMP_NUM_THREADS": 1}) for place in places]


def take_turns(commands: Mapping[str, Sequence[object]]) -> dict[str, dict[str, Any]]:
    """Run the sides one step each in turn, so that a machine's moods hit all of them alike."""
    sides = {}
    for name, words in commands.items():
        sides[name] = Side(*words)
        sides[name].advance()
    while any(side.result is None for side in sides.values()):
        for side in sides.values():
            side.advance()
    return {name: side.result for name, side in sides.items()}


def jobs_take_turns(jobs: Mapping[str, Sequence[Side]]) -> None:
    """Like `take_turns`, for jobs of several processes that take each step side by side."""
    with ThreadPoolExecutor(max(map(len, jobs.values()))) as pool:
        while any(side.result is None for sides in jobs.values() for side in sides):
            for sides in jobs.values():
                list(pool.map(Side.advance, sides))


def steady_speed(seconds: Sequence[float], tokens: Sequence[float]) -> float:
    """Return tokens per second, without the warm-up and without steps that compile again."""
    limit = 4 * median(seconds)
    timed = [step for step in range(UNTIMED_STEPS, len(seconds)) if seconds[step] < limit]
    return float(sum(tokens[step] for step in timed) / sum(seconds[step] for step in timed))


def pretrainer(*words: object) -> dict[str, Any]:
    return run("-m", "pretrainer", *words, "--json")


def flags(**options: object) -> list[object]:
    words: list[object] = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        words += [flag] * value if isinstance(value, bool) else [flag, value]
    return words


def peer(**options: object) -> list[object]:
    return [HERE / "peer.py", *flags(**options)]


def machine() -> dict[str, Any]:
    """Measure the machine. The peer's bf16 settings are tried only where bf16 is not far slower."""
    facts = run(HERE / "ours.py", "measure")
    flops = facts["flops"]
    print(f"{facts['name']}: " + ", ".join(f"{k} {v / 1e9:.0f} GFLOP/s" for k, v in flops.items()))
    facts["try_bf16"] = flops.get("bf16", 0) > flops["fp32"] / 2
    if not facts["try_bf16"]:
        print("bf16 products are several times slower than fp32 here, so bf16 is left out.")
    return facts


def peer_settings(facts: Mapping[str, Any]) -> dict[str, dict[str, bool]]:
    return {
        f"Trainer, {'bf16' if bf16 else 'fp32'}{', compiled' * compiled}": {
            "bf16": bf16,
            "compile": compiled,
        }
        for bf16 in ([False, True] if facts["try_bf16"] else [False])
        for compiled in (False, True)
    }


def table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n")
    sys.stdout.flush()
