"""Formats the result of `curate`."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import one_line


def format_curation(result: Mapping[str, Any]) -> str:
    """Format the documents that were read, removed by each rule and kept, as a table."""
    rows = [("read", result["read"])]
    rows += [(f"  removed: {rule}", count) for rule, count in result["removed"].items()]
    rows.append(("kept", result["kept"]))
    width = max(len(label) for label, _ in rows)
    digits = len(f"{result['read']:,}")
    lines = [
        f"{label:<{width}}  {count:>{digits},}  {count / result['read']:>6.1%}"
        for label, count in rows
    ]
    lines.append(f"report: {one_line(result['report'])}")
    if result["kept"]:
        lines.append(f"To train on it, set data.train={one_line(result['out'])}")
    return "\n".join(lines)
