"""The Python function behind `compare`."""

import os
from collections.abc import Iterable
from typing import Any

from pretrainer.api import Name
from pretrainer.core.errors import UserError


def compare(*runs: Name | Iterable[Name], out: Name | None = None) -> dict[str, Any]:
    """Set runs side by side, and with `out` write their curves to that HTML file.

    Each argument is a run's folder or URL, a sweep's folder, or a list of those. Returns a dict
    with a row for each of the `runs`, and the keys in which they differ as `differences`.
    """
    from pretrainer.training.comparison.html import require_page_path, write_page
    from pretrainer.training.comparison.ranking import group_runs
    from pretrainer.training.comparison.stored_runs import read_runs
    from pretrainer.training.comparison.summary import summarize

    names: list[Any] = []
    for given in runs:
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | dict)
        names += given if is_list else [given]  # type: ignore[arg-type]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise UserError("compare takes the folders of runs, as in compare('runs/a', 'runs/b').")
    page = None if out is None else require_page_path(out)
    stored = read_runs([os.fspath(name) for name in names])
    result = summarize(stored, group_runs(stored))
    if page:
        write_page(page, stored, result)
    return result | {"page": page and str(page)}
