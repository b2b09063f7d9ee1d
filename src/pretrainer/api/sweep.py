"""The function behind `sweep`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api.training import load_run_config
from pretrainer.core.cache_usage import releases_cache
from pretrainer.core.errors import UserError

if TYPE_CHECKING:
    from pretrainer.training.callbacks.base import Callback
    from pretrainer.training.config import ConfigSource


@releases_cache()
def sweep(
    config: "ConfigSource" = None,
    *overrides: str,
    grid: Mapping[str, Sequence[Any]] | None = None,
    ladder: Sequence[float] | str | None = None,
    predict: float | str | None = None,
    callbacks: Sequence["Callback"] = (),
) -> dict[str, Any]:
    """Train a run for each combination of the values in `grid`, and name the best.

    `config`, `overrides` and `callbacks` are as for `train`, and `grid` maps config keys to the
    values to try. The result is that of the best trial, with `best` and a row for each of `trials`.
    Calling it again resumes.

    In place of a grid, `ladder` lists budgets in FLOPs. The sweep then finds the best model size
    and learning rate of each, and returns the `prediction` for a run of `predict` FLOPs.
    """
    if ladder is not None or predict is not None:
        from pretrainer.training.scaling_law.checks import check_config, parse_budgets

        if grid:
            raise UserError("--grid: a ladder chooses its own trials. Give one of the two.")
        budgets, target = parse_budgets(ladder, predict)
        base = load_run_config(config, overrides)
        check_config(base)
        from pretrainer.training.sweep.ladder import run_ladder

        return run_ladder(base, budgets, target, callbacks)
    from pretrainer.training.sweep.grid import grid_search, plain_grid

    if not grid:
        raise UserError(
            "--grid: name the values to try, as in --grid 'optim.lr=[0.003, 0.01]'. Or fit a "
            "scaling law with --ladder."
        )
    grid = plain_grid(grid, config)
    return grid_search(load_run_config(config, overrides, data=False), grid, callbacks)
