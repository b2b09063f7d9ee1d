"""Words and numbers as the pages show them. A page is safe to share, so it has no whole paths."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pretrainer.core.console import quantity
from pretrainer.core.files import user_path
from pretrainer.core.hub import is_hub_name, public_name
from pretrainer.core.secrets import without_secrets
from pretrainer.core.storage import is_remote
from pretrainer.training.report.axes import Axis


def _step_label(step: float) -> str:
    return f"{step:,.0f}" if step < 10_000 else quantity(step)


PATH_KEYS = ("out", "path", "merges", "answers", "exclude", "template", "teacher")
STEPS = Axis("step", _step_label, from_zero=True, whole_numbers=True)


def metric_title(metric: str) -> str:
    first, _, rest = metric.partition("_")
    if first in ("loss", "acc"):
        return {"loss": "Loss", "acc": "Accuracy"}[first] + (f" ({rest})" if rest else "")
    return metric.replace("_", " ").capitalize()


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _is_path(value: str, key: str) -> bool:
    if not re.search(r"[/\\].|.[/\\]", value) or ("@" in value and is_hub_name(value)):
        return False
    return key in PATH_KEYS or is_remote(value) or os.path.exists(user_path(value))


def map_paths(value: Any, change: Callable[[str], str] = public_name, key: str = "") -> Any:
    """Apply `change` to every path in a config, also under the keys of a user's own objective."""
    if isinstance(value, Mapping):
        return {name: map_paths(inner, change, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [map_paths(inner, change, key) for inner in value]
    if not isinstance(value, str):
        return value
    return change(value) if _is_path(value, key) else without_secrets(value)


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """Shorten each path or URL to the fewest last components that tell it from the others."""
    parts = {}
    for path in paths:
        whole = without_secrets(path).rstrip("/") if is_remote(path) else os.path.abspath(path)
        parts[path] = whole.split("/" if is_remote(path) else os.sep)

    def shorten(path: str) -> str:
        own = parts[path]
        others = [other for other in parts.values() if other != own]
        count = 2 if own[-1] == "model" or own[-1].startswith("fold-") else 1
        while count < len(own) and any(other[-count:] == own[-count:] for other in others):
            count += 1
        return "/".join(own[-count:])

    return {path: shorten(path) for path in parts}


def suite_metrics(scores: Mapping[str, Any]) -> list[str]:
    """Return which of a suite's numbers are scores, rather than facts about the suite."""
    return [x for x in scores if x not in ("count", "chance") and not x.endswith("_stderr")]
