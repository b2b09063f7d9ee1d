"""Formats the result of `doctor`."""

from typing import Any

from pretrainer.core.console import escape_controls


def format_checks(result: dict[str, Any]) -> str:
    lines = []
    for check in result["checks"]:
        status = "FAILED" if not check["ok"] else "skipped" if check["skipped"] else "ok"
        lines.append(f"{status:8}{check['name']:13}{check['detail']}")
        if check["fix"]:
            lines.append(f"{'':21}Fix: {check['fix']}")
    return escape_controls("\n".join(lines))
