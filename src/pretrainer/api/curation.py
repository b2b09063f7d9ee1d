"""The function behind `curate`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.core.cache_usage import releases_cache

if TYPE_CHECKING:
    from pretrainer.curation.config import JobSource


@releases_cache()
def curate(
    config: "JobSource" = None, *overrides: str, filters: Sequence[Callable[[Any], bool]] = ()
) -> dict[str, Any]:
    """Extract, filter and deduplicate `data.train` into `out`. Calling it again resumes.

    `config` is a mapping or a YAML file, and `overrides` are `key=value`. Each of `filters` is
    called with a document, and returns whether to keep it.
    """
    from pretrainer.curation.config import load_job

    if isinstance(config, str) and "=" in config and not config.endswith((".yaml", ".yml")):
        overrides = (config, *overrides)
        config = None
    job = load_job(config, overrides)
    from pretrainer.curation import pipeline

    return pipeline.curate(job, [filters] if callable(filters) else filters)
