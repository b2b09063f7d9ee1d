"""Write each case's result to `results.jsonl`, and a failure's output to `failures.log`."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

FAILED = ("failed", "timed_out")
UNFINISHED = ("stopped", "not_run")  # because the whole command ran out of time or was interrupted
MAX_LOG_CHARACTERS = 100_000  # of one case


def _shortened(output: str) -> str:
    """Keep the start of a long output, which has the first error, and its end."""
    if len(output) <= MAX_LOG_CHARACTERS:
        return output
    half = MAX_LOG_CHARACTERS // 2
    return f"{output[:half]}\n[... {len(output) - 2 * half} characters ...]\n{output[-half:]}"


def read_lines(path: Path) -> list[dict[str, Any]]:
    try:
        lines = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    except ValueError as error:
        raise ValueError(f"{path} is not a results.jsonl: {error}") from None
    if not all(isinstance(line, dict) and {"case", "status"} <= line.keys() for line in lines):
        raise ValueError(f"{path} is not a results.jsonl: a line has no case or no status.")
    return lines


class Results:
    """Both files are appended to, so several commands can share one folder."""

    def __init__(self, folder: Path, facts: Mapping[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "results.jsonl"
        self.log_path = folder / "failures.log"
        self.facts = dict(facts)  # repeated in every line, so that each stands alone
        self.lines: list[dict[str, Any]] = []

    def add(
        self, name: str, status: str, seconds: float, fields: Mapping[str, Any], output: str = ""
    ) -> None:
        ended = datetime.now(UTC).isoformat(timespec="seconds")
        line = {"case": name, "status": status, "seconds": round(seconds, 1), "ended": ended}
        line |= {**fields, **self.facts}
        self.lines.append(line)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        if status in (*FAILED, "stopped"):
            with self.log_path.open("a", encoding="utf-8") as file:
                file.write(f"===== {name}: {status} at {ended} =====\n{_shortened(output)}\n")
        if status != "not_run":
            print(f"{name}: {status} after {seconds:.0f} s", flush=True)

    def names(self, statuses: tuple[str, ...]) -> list[str]:
        return [line["case"] for line in self.lines if line["status"] in statuses]

    def exit_status(self) -> int:
        if self.names(FAILED):
            return 1
        return 3 if self.names(UNFINISHED) else 0
