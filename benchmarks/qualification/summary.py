"""Format the table that ends the command's output."""

from qualification import verdicts
from qualification.results import FAILED, UNFINISHED, Results, read_lines

MAX_NOTE_CHARACTERS = 130


def _note(line: verdicts.Line) -> str:
    notes = []
    if "tests" in line:
        notes += [f"{count} {outcome}" for outcome, count in line["tests"].items() if count]
    if "tokens_per_second" in line:
        notes.append(f"{line['tokens_per_second']:,.0f} tokens/s")
    if "mfu" in line:
        notes.append(f"MFU {line['mfu']:.1%}")
    if line.get("peak_memory_bytes"):
        memory = f"{line['peak_memory_bytes'] / 1e9:.1f} GB"
        if "planned_memory_bytes" in line:
            memory += f" (plan {line['planned_memory_bytes'] / 1e9:.1f})"
        notes.append(memory)
    if "loss_seconds" in line:
        notes.append(f"{line['loss_seconds'] * 1e3:.1f} ms")
        notes.append(f"gradient error {verdicts.gradient_error(line):.1e}")
    if "save_stall_seconds" in line:
        notes.append(f"a save stalls {line['save_stall_seconds']:.2f} s")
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
        text.append(f"{columns}  {_note(line)}".rstrip())
    if not started:
        text.append("No case could start in the time. Raise --seconds.")
    if failed := results.names(FAILED):
        text.append(f"{len(failed)} failed. Their output is in {results.log_path}.")
    unfinished = [name for name in results.names(UNFINISHED) if name != "setup"]
    if unfinished and "setup" not in failed:
        text.append(
            f"{len(unfinished)} did not finish. To run them: --cases {' '.join(unfinished)}"
        )
    # The file also has the lines of earlier commands, which a rerun of a few cases compares with.
    if settled := verdicts.of(read_lines(results.path)):
        text += ["", *settled, ""]
    text.append(f"Every figure is in {results.path}.")
    return "\n".join(text)
