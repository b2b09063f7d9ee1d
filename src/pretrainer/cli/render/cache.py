"""Formats the results of `cache`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pretrainer.core.console import byte_size, one_line


def _count(entries: Sequence[Any]) -> str:
    return "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"


def _origin(entry: dict[str, Any]) -> str:
    notes = []
    if entry["in_use"]:
        notes.append("in use")
    elif entry["partial"]:
        notes.append("interrupted")
    elif entry["stopped_runs"]:
        notes.append(f"needed to resume {', '.join(entry['stopped_runs'])}")
    if entry["foreign_file"]:
        notes.append(f"{entry['path']} holds someone else's {entry['foreign_file']}")
    origin = entry["origin"] or "-"
    return one_line(f"{origin} ({'; '.join(notes)})" if notes else origin)


def _table(entries: Sequence[dict[str, Any]]) -> list[str]:
    if not entries:
        return []
    lines = [f"{'KIND':12}{'SIZE':>10}  {'LAST USED':18}MADE BY"]
    for entry in entries:
        used = datetime.fromisoformat(entry["last_used"]).astimezone()
        size = byte_size(entry["bytes"])
        lines.append(f"{entry['kind']:12}{size:>10}  {used:%Y-%m-%d %H:%M}  {_origin(entry)}")
    return lines


def format_cache(result: dict[str, Any]) -> str:
    entries = result["entries"]
    total = f"{one_line(result['path'])} holds {byte_size(result['bytes'])} in {_count(entries)}."
    return "\n".join([*_table(entries), total])


def format_pruning(result: dict[str, Any]) -> str:
    removed, kept = result["removed"], result["kept"]
    verb = "Would delete" if result["dry_run"] else "Deleted"
    lines = _table(removed)
    lines.append(
        f"{verb} {_count(removed)} of {byte_size(result['freed_bytes'])}, leaving "
        f"{byte_size(result['bytes'])} in {one_line(result['path'])}."
    )
    if kept:
        lines += ["", f"{_count(kept)} must stay:", *_table(kept)]
    if any(entry["stopped_runs"] and not entry["in_use"] for entry in kept):
        lines.append(
            "--include-stopped also deletes what stopped runs need. They then resume only if "
            "their data is still there, unchanged."
        )
    return "\n".join(lines)
