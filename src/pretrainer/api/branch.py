"""The function behind `branch`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name
from pretrainer.core.cache_usage import releases_cache
from pretrainer.core.errors import UserError

if TYPE_CHECKING:
    from pretrainer.training.callbacks.base import Callback
    from pretrainer.training.config import ConfigSource


@releases_cache()
def branch(
    checkpoint: Name,
    out: Name,
    config: "ConfigSource" = None,
    *overrides: str,
    cooldown: int | None = None,
    skip: str | Sequence[Any] = (),
    callbacks: Sequence["Callback"] = (),
) -> dict[str, Any]:
    """Train on from a checkpoint in a new run, with its optimizer state and its place in the data.

    `checkpoint` may be a run, which stands for its newest checkpoint. `config` and `overrides` are
    as in `train`, and change the parent's settings. `cooldown` is a number of steps in which to
    decay the learning rate and end. `skip` lists the (first, last) steps whose batches to leave
    out. Calling it again resumes.
    """
    from pretrainer.parallel.launchers import report_error_once
    from pretrainer.training.branch.command import load_branch_config
    from pretrainer.training.branch.request import Branch, parse_ranges, read_keys
    from pretrainer.training.load_config import is_override

    with report_error_once():
        names = os.fspath(checkpoint), os.fspath(out)
        for name in names:
            if is_override(name):
                raise UserError(f"{name} is a setting. Name CHECKPOINT and OUT first.")
        request = Branch(*names, read_keys(config, overrides), cooldown, parse_ranges(skip))
        settings = load_branch_config(request)
    from pretrainer.training.launch import launch

    return launch(settings, callbacks, request)
