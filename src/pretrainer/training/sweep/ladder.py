"""Implements `sweep --ladder`: finds each budget's best run, and forecasts a larger one."""

import math
from collections.abc import Sequence
from typing import Any

from pretrainer.core.console import notice, warn
from pretrainer.core.files import write_text
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.planning.data_stats import measure_data
from pretrainer.training.planning.lm_recipe import plain_recipe
from pretrainer.training.planning.sizing import with_absolute_paths
from pretrainer.training.scaling_law import stored
from pretrainer.training.scaling_law.data_facts import check_budgets, describe_data
from pretrainer.training.scaling_law.forecast import Forecaster, fit_curves, tokenizer_settings
from pretrainer.training.scaling_law.page import ladder_page
from pretrainer.training.scaling_law.runs import Runs, plan_anywhere, with_tokens
from pretrainer.training.scaling_law.search import BudgetSearch, Cell
from pretrainer.training.scaling_law.stored import DataFacts, Optimum, ScalingLaw, format_flops
from pretrainer.training.sweep.monitor import without_repeats
from pretrainer.training.sweep.runner import Sweep, open_sweep
from pretrainer.training.sweep.trial import TrialResult, failure, make_trial

TOKENS_PER_WEIGHT = 4  # only a first guess, which the trials correct
MAX_SHARED_REACH = 100  # the vocabulary and length suit at most this multiple of the largest budget


def _guess_tokens(flops: float) -> float:
    return math.sqrt(TOKENS_PER_WEIGHT * flops / 6)


def _prepare(sweep: Sweep, flops: float) -> tuple[Runs, DataFacts]:
    """Choose the tokenizer and the sequence length of all trials, as for a run of `flops`.

    The folder keeps both, so that a ladder with further budgets reuses its trials.
    """
    config = sweep.share_tokenizer(with_tokens(sweep.base, _guess_tokens(flops)))
    data = prepare_data(config, quiet=True)
    config = data.with_options(config)
    if config.data.seq_len == "auto" and sweep.files.content.get("results"):
        seq_len = sweep.files.content.get("seq_len", "auto")
        config = config.replace(data=config.data.replace(seq_len=seq_len))
    stats = measure_data(config, data)
    resolved = plan_anywhere(config, stats).config.data
    shared = {"seq_len": resolved.seq_len, "isolate_documents": resolved.isolate_documents}
    config = config.replace(data=config.data.replace(**shared), train=sweep.base.train)
    runs = Runs(config, stats)
    return runs, describe_data(runs, data)


class _Ladder:
    """Searches the budgets from the smallest up, each from where the smaller ones point to."""

    def __init__(self, sweep: Sweep, runs: Runs, data: DataFacts) -> None:
        self.sweep, self.runs, self.data = sweep, runs, data
        self.searches: list[BudgetSearch] = []
        self.optima: list[Optimum] = []
        self.results: list[TrialResult] = []
        self.rows: list[dict[str, Any]] = []

    def _start(self, budget: float) -> Cell:
        if not self.optima:
            return Cell(self.runs.nearest(budget / _guess_tokens(budget)), 0)
        curves = fit_curves(self.optima, self.data, self.runs)
        doublings = round(math.log2(curves.lr_factor(budget)))
        return Cell(self.runs.nearest(curves.flops_per_token(budget)), doublings)

    def _train(self, search: BudgetSearch, cells: Sequence[Cell]) -> None:
        base = self.sweep.base
        trials = [make_trial(base, search.run(x).settings, search.name(x)) for x in cells]
        for cell, result in zip(cells, self.sweep.run(trials), strict=True):
            row = result.row()
            loss = row["valid"]["loss"] if result.status == "finished" else None
            # A loss of 0 has no logarithm, and means that the validation data is trivial.
            search.losses[cell] = math.inf if loss is None else max(loss, 1e-9)
            self.results.append(result)
            self.rows.append(
                row | {"budget": search.budget, "flops": search.run(cell).flops, "loss": loss}
            )
        self.sweep.record(self.rows, self.sweep.files.content["chosen"])

    def search(self, budget: float) -> None:
        notice(f"Searching sizes and learning rates at {format_flops(budget)} FLOPs.")
        search = BudgetSearch(self.runs, budget, self._start(budget))
        while cells := search.next_cells():
            self._train(search, cells)
            if any(result.status in ("stopped", "waiting") for result in self.results):
                self.sweep.interrupted = True
                return
        optimum = search.optimum()
        if optimum is None:
            warn(f"every trial at {format_flops(budget)} FLOPs failed. The fit leaves it out.")
            return
        if optimum.curvature is None:
            warn(
                f"at {format_flops(budget)} FLOPs the best size, {optimum.layers} x "
                f"{optimum.width}, is at the edge of those that could be trained. The size is "
                "fitted on the other budgets where there are any."
            )
        self.searches.append(search)
        self.optima.append(optimum)

    def forecast(self, target: float) -> dict[str, Any]:
        """Store the fit and its page, and return the fields of the result that come from them."""
        sweep, runs = self.sweep, self.runs
        requested, shared = (with_absolute_paths(x) for x in (sweep.base, runs.config))
        law = ScalingLaw(
            requested=requested.plain(),
            config=shared.plain(),
            data=self.data,
            optima=tuple(self.optima),
            predicted_flops=target,
        )
        forecaster = Forecaster(law, runs)
        settings = tokenizer_settings(requested, shared)
        prediction = forecaster.predict(forecaster.best_run(target), settings)
        law.write(sweep.folder)
        page = ladder_page(
            sweep.folder.resolve().name, forecaster, prediction, self.searches, self.rows
        )
        write_text(sweep.folder / stored.PAGE, page)
        best = next(row for row in self.rows if row["run"] == self.optima[-1].run)
        sweep.record(self.rows, [best["run"]])
        for warning in prediction["warnings"]:
            warn(warning)
        return {
            "best": best,
            "budgets": forecaster.describe_optima(),
            "backtests": forecaster.backtests,
            "prediction": prediction,
            "fit": str(sweep.folder / stored.FILE),
            "page": str(sweep.folder / stored.PAGE),
        }


def run_ladder(
    base: Config, budgets: list[float], target: float, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    """Search each budget, fit the curves and forecast `target`. Calling it again resumes."""
    with open_sweep(plain_recipe(base), callbacks) as sweep, without_repeats():
        runs, data = _prepare(sweep, min(target, MAX_SHARED_REACH * budgets[-1]))
        check_budgets(budgets, runs, data)
        sweep.files.update(seq_len=runs.examples.seq_len)
        notice(
            f"The ladder takes about {format_flops(6 * sum(budgets))} FLOPs, in 5 to 7 trials for "
            f"each of {len(budgets)} budgets."
        )
        ladder = _Ladder(sweep, runs, data)
        for budget in budgets:
            ladder.search(budget)
            if sweep.interrupted:
                notice("The ladder has not finished. The same command resumes.")
                unfinished = {"finished": False, "interrupted": True, "trials": ladder.rows}
                return unfinished | {"best": None, "prediction": None}
        if len(ladder.optima) < stored.MIN_BUDGETS:
            headline = f"Fewer than {stored.MIN_BUDGETS} budgets have a trial that finished."
            raise failure(headline, ladder.results)
        finished = {"finished": True, "interrupted": False, "trials": ladder.rows}
        return finished | ladder.forecast(target)
