"""Builds the result of `compare`: a row of facts for each run, and what they may be used for."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pretrainer.core.console import pluralize
from pretrainer.core.secrets import without_secrets, without_url_secrets
from pretrainer.training.comparison.differences import find_differences
from pretrainer.training.comparison.ranking import Group, obstacle
from pretrainer.training.comparison.stored_runs import StoredRun
from pretrainer.training.report.labels import map_paths

MAX_EXPLAINED_GROUPS = 5


def group_letter(index: int) -> str:
    """Name groups as a spreadsheet names its columns."""
    repeats, letter = divmod(index, 26)
    return (group_letter(repeats - 1) if repeats else "") + chr(ord("A") + letter)


def _row(run: StoredRun, groups: Sequence[Group]) -> dict[str, Any]:
    history, last = run.history, run.history.last
    index = next((n for n, group in enumerate(groups) if run in group.runs), None)
    parent = run.manifest.parent if run.manifest else None
    error = run.trial.get("error") if run.status == "failed" else None
    return {
        "name": run.name,
        "path": without_url_secrets(str(run.path)),
        "status": run.status,
        "error": error and without_secrets(str(error)),
        "objective": run.config["objective"]["name"] if run.manifest else None,
        "step": run.step,
        "steps": run.config["train"]["steps"] if run.manifest else None,
        "tokens": last["tokens"],
        "seconds": last["seconds"],
        "tokens_per_second": last["tokens"] / last["seconds"] if last["seconds"] else None,
        "parameters": run.parameters,
        "active_parameters": run.active_parameters,
        "skipped_steps": len(history.skipped),
        "train_loss": history.recent_mean("cross_entropy") or history.recent_mean("loss"),
        "valid": run.scores or None,
        "valid_step": run.scored_step,
        "tasks": history.last_suites or None,
        "parent": {"run": parent.run, "step": parent.step} if parent else None,
        "group": None if index is None else group_letter(index),
        "rank": None if index is None else groups[index].rank(run),
    }


def _comparability_notes(groups: Sequence[Group]) -> list[str]:
    notes = []
    if len(groups) > 1:
        notes.append("Scores can be compared only within a group.")
    for index, group in enumerate(groups[1:MAX_EXPLAINED_GROUPS], 1):
        reasons = {}
        for earlier in range(index):
            found = (obstacle(other, group.runs[0]) for other in groups[earlier].runs)
            reasons[group_letter(earlier)] = next(filter(None, found))
        by_reason = [
            f"from {' and '.join(x for x in reasons if reasons[x] == reason)} by {reason}"
            for reason in dict.fromkeys(reasons.values())
        ]
        notes[0] += f" {group_letter(index)} differs {', and '.join(by_reason)}."
    if any(group.mixes_tokenizers and "bits_per_byte" in group.metric for group in groups):
        notes.append("The tokenizers differ, so runs are ranked by bits per byte and not by loss.")
    return notes


def _run_notes(runs: Sequence[StoredRun], rows: Sequence[dict[str, Any]]) -> list[str]:
    notes = []
    if any(run.status != "finished" and run.scores for run in runs):
        notes.append(
            "A run that has not finished shows its latest validation, which may cover only a "
            "subset of the data. It is not ranked."
        )
    earlier = [x for x in runs if x.status == "finished" and x.scored_step not in (None, x.step)]
    if earlier:
        notes.append("A run that exported its best step shows the scores of that step.")
    counts = {(name, x.get("count")) for row in rows for name, x in (row["tasks"] or {}).items()}
    for name, variants in sorted(Counter(name for name, _ in counts).items()):
        if variants > 1:
            notes.append(f"The runs have scored different numbers of items of {name}.")
    for run, row in zip(runs, rows, strict=True):
        if row["error"]:
            notes.append(f"{run.name} failed: {row['error']}")
        if count := run.history.damaged_lines:
            notes.append(f"{run.name}: left out {pluralize(count, 'damaged line')} of its log.")
        if run.step < run.exported_step or (
            run.manifest and run.manifest.checkpointed and not run.step
        ):
            where = f"ends at step {run.step:,}" if run.step else "has no readable step"
            notes.append(
                f"{run.name} has trained further than it shows: its metrics.jsonl {where}. "
                "Restore that file."
            )
    return notes


def summarize(runs: Sequence[StoredRun], groups: Sequence[Group]) -> dict[str, Any]:
    """Return what `pretrainer.compare` returns, apart from the page's path."""
    rows = [_row(run, groups) for run in runs]
    differences, derived = find_differences(runs)
    winners = [row["name"] for row in rows if row["rank"] == 1]
    return {
        "runs": rows,
        "differences": map_paths(differences, without_url_secrets),
        "derived": derived,
        "metrics": {group_letter(index): group.metric for index, group in enumerate(groups)},
        "best": winners[0] if winners and len(groups) == 1 else None,
        "notes": _comparability_notes(groups) + _run_notes(runs, rows),
    }
