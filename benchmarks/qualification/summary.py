"""Format the table that ends the command's output."""

from collections.abc import Mapping, Sequence
from typing import Any

from qualification.results import FAILED, UNFINISHED, Results

MAX_NOTE_CHARACTERS = 130
Line = Mapping[str, Any]


def _speed_ratios(line: Line, lines: Sequence[Line]) -> list[str]:
    """Compare Pretrainer with each baseline at its fastest, and a change with the unchanged run."""
    if line.get("side") != "pretrainer":
        return []
    model = line["case"].partition("/")[0]
    timed = [x for x in lines if x["case"].startswith(f"{model}/") and "tokens_per_second" in x]
    timed = [x for x in timed if x["status"] == "passed"]
    if line["case"] == f"{model}/pretrainer":
        rivals = {side: [x for x in timed if x["side"] == side] for side in ("plain", "trainer")}
    else:
        rivals = {"unchanged": [x for x in timed if x["case"] == f"{model}/pretrainer"]}
    return [
        f"{line['tokens_per_second'] / max(x['tokens_per_second'] for x in runs):.2f}x {name}"
        for name, runs in rivals.items()
        if runs
    ]


def _note(line: Line, lines: Sequence[Line]) -> str:
    notes = []
    if "tests" in line:
        notes += [f"{count} {outcome}" for outcome, count in line["tests"].items() if count]
    if "tokens_per_second" in line:
        notes.append(f"{line['tokens_per_second']:,.0f} tokens/s")
    if "mfu" in line:
        notes.append(f"MFU {line['mfu']:.1%}")
    if "peak_memory_bytes" in line:
        memory = f"{line['peak_memory_bytes'] / 1e9:.1f} GB"
        if "planned_memory_bytes" in line:
            memory += f" (plan {line['planned_memory_bytes'] / 1e9:.1f})"
        notes.append(memory)
    if "tokens_per_second" in line:
        notes += _speed_ratios(line, lines)
    if "resumed_from" in line:
        notes.append(f"resumed from step {line['resumed_from']} of {line['steps']}")
    notes += [" ".join(line[key].split()) for key in ("error", "reason") if key in line]
    return ", ".join(notes)[:MAX_NOTE_CHARACTERS]


def report(results: Results) -> str:
    facts, lines = results.facts, results.lines
    text = [f"\nPart {facts['part']} on {facts.get('card', facts['device'])}"]
    if "versions" in facts:
        text[0] += f", torch {facts['versions']['torch']}"
    started = [line for line in lines if line["status"] != "not_run"]
    width = max((len(line["case"]) for line in started), default=0)
    for line in started:
        columns = f"{line['case']:<{width}}  {line['status']:<9} {line['seconds']:4.0f} s"
        text.append(f"{columns}  {_note(line, lines)}".rstrip())
    if not started:
        text.append("No case could start in the time. Raise --seconds.")
    if failed := results.names(FAILED):
        text.append(f"{len(failed)} failed. Their output is in {results.log_path}.")
    unfinished = [name for name in results.names(UNFINISHED) if name != "setup"]
    if unfinished and "setup" not in failed:
        text.append(
            f"{len(unfinished)} did not finish. To run them: --cases {' '.join(unfinished)}"
        )
    text.append(f"Every figure is in {results.path}.")
    return "\n".join(text)
