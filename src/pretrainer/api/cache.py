"""The functions behind `cache`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import UserError

_SECONDS = {"h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}
_BYTES = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
    **{prefix: 1000**power for power, prefix in enumerate("kmgt", 1)},
}


def _parse_limit(value: str | None, units: Mapping[str, int], flag: str, examples: str) -> float:
    """Parse a number with a unit. Only 0 needs none, since a wrong guess would delete too much."""
    if value is None:
        return math.inf
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", str(value).strip().lower())
    if match and match[2] in units:
        return float(match[1]) * units[match[2]]
    if match and not float(match[1]):
        return 0
    raise UserError(f"{flag}: {value!r} is not a number with a unit, such as {examples}.")


def list_cache() -> dict[str, Any]:
    """Return the cache's `path`, its size in `bytes`, and its `entries`."""
    from pretrainer.data.store.cache_pruning import list_entries

    return list_entries()


def prune_cache(
    *,
    older_than: str | None = None,
    max_size: str | None = None,
    everything: bool = False,
    include_stopped: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Delete cache entries, and return those that were `removed` and those that had to be `kept`.

    `older_than`, such as "30d", deletes what has not been used for that long. `max_size`, such as
    "500GB", deletes the least recently used entries until the rest fits. What a running job uses is
    always kept, and what an unfinished run has used is kept unless `include_stopped` is set.
    """
    max_age = _parse_limit(older_than, _SECONDS, "--older-than", "12h, 30d or 8w")
    max_bytes = _parse_limit(max_size, _BYTES, "--max-size", "800MB, 50GB or 2TB")
    has_limit = older_than is not None or max_size is not None
    if everything and has_limit:
        raise UserError("--all deletes entries of any age and size. Remove it, or the limit.")
    if not (everything or has_limit):
        raise UserError("Say what to prune, with --older-than 30d, --max-size 50GB or --all.")
    from pretrainer.data.store.cache_pruning import Limits, prune_entries

    return prune_entries(Limits(max_age, max_bytes, everything, include_stopped), dry_run)
