"""Draws a ladder's curves, back-tests and trials on one page."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from pretrainer.core.console import parameter_count, quantity
from pretrainer.models.costs import count_parameters
from pretrainer.training.report.axes import Axis
from pretrainer.training.report.charts import Series, chart
from pretrainer.training.report.page import cards, grid, note, page, section, table, tag
from pretrainer.training.scaling_law.forecast import Forecaster
from pretrainer.training.scaling_law.runs import Run
from pretrainer.training.scaling_law.search import BudgetSearch, Cell
from pretrainer.training.scaling_law.stored import format_flops

Row = Mapping[str, Any]
COMPUTE = Axis("FLOPs", format_flops, log=True)
LOSS = Axis("validation loss", "{:.3g}".format)
PARAMETERS = Axis("parameters", quantity, log=True)
RATE = Axis("peak learning rate", "{:.2g}".format, log=True)
CURVE_POINTS = 12


def _against_compute(forecaster: Forecaster, prediction: Row) -> list[Markup]:
    """Chart the loss, the size and the learning rate, each with its fit and its back-tests."""
    curves, runs, optima = forecaster.curves, forecaster.runs, forecaster.describe_optima()
    target = prediction["flops"]
    budgets = np.geomspace(optima[0]["flops"], target, CURVE_POINTS).tolist()
    fits: dict[str, Callable[[float], float]] = {
        "loss": curves.loss,
        "parameters": lambda flops: runs.parameters(curves.flops_per_token(flops)),
        "lr": forecaster.best_lr,
    }

    def draw(title: str, key: str, axis: Axis) -> Markup:
        errors = [(target, *prediction["loss_range"])] if key == "loss" else []
        tested = [(x["flops"], x[key]["predicted"]) for x in forecaster.backtests]
        found = [(x["flops"], x[key], x["at_edge"] and key == "parameters") for x in optima]
        series = [
            Series("back-test", tested, 2, line=False, hollow=True),
            Series("best of each budget", [x[:2] for x in found if not x[2]], 0, line=False),
            Series("at the edge", [x[:2] for x in found if x[2]], 0, line=False, hollow=True),
            Series("fit", [(x, fits[key](x)) for x in budgets], 0, markers=False, dashed=True),
            Series("forecast", [(target, prediction[key])], 1, line=False, errors=errors),
        ]
        return chart(title, series, COMPUTE, axis)

    return [
        draw("Loss", "loss", LOSS),
        draw("Model size", "parameters", PARAMETERS),
        draw("Learning rate", "lr", RATE),
    ]


def _arm(search: BudgetSearch, cells: Sequence[Cell], x: Callable[[Run], float]) -> Series:
    cells = [cell for cell in cells if math.isfinite(search.losses[cell])]
    return Series(
        f"{format_flops(search.budget)} FLOPs",
        [(x(search.run(cell)), search.losses[cell]) for cell in cells],
        notes=[f"{search.name(cell)}: {search.losses[cell]:.4f}" for cell in cells],
    )


def _within_budgets(searches: Sequence[BudgetSearch]) -> list[Markup]:
    sizes = [_arm(x, x.size_arm(), lambda run: count_parameters(run.size.arch)) for x in searches]
    rates = [_arm(x, x.lr_arm(), lambda run: run.lr) for x in searches]
    return [
        chart("Sizes at equal FLOPs", sizes, PARAMETERS, LOSS),
        chart("Learning rates at equal FLOPs", rates, RATE, LOSS),
    ]


def _backtest_table(backtests: Sequence[Row]) -> Markup:
    forms: dict[str, tuple[str, Callable[[float], str]]] = {
        "loss": ("loss", "{:.4f}".format),
        "parameters": ("parameters", quantity),
        "lr": ("learning rate", "{:.2g}".format),
    }
    rows = [
        [
            format_flops(test["flops"]),
            name,
            form(test[key]["predicted"]),
            form(test[key]["actual"]),
            f"{test[key]['error']:+z.1%}",
        ]
        for test in backtests
        for key, (name, form) in forms.items()
    ]
    return table(["FLOPs", "Quantity", "Predicted", "Found", "Error"], rows, text=2)


def _trial_table(rows: Sequence[Row], best: Sequence[str]) -> Markup:
    def cells(row: Row) -> list[str]:
        settings = row["settings"]
        status = "best" if row["run"] in best else row["error"] or ""
        sizes = [quantity(row[key]) if row[key] else "" for key in ("parameters", "tokens")]
        batch = f"{settings['train.batch_size']:,} x {settings['data.seq_len']:,}"
        loss = "" if row["loss"] is None else f"{row['loss']:.4f}"
        return [row["run"], status, *sizes, batch, f"{settings['train.steps']:,}", loss]

    header = ["Trial", "", "Parameters", "Tokens", "Batch", "Steps", "Loss"]
    return table(header, map(cells, rows), text=2)


def ladder_page(
    name: str,
    forecaster: Forecaster,
    prediction: Row,
    searches: Sequence[BudgetSearch],
    trials: Sequence[Row],
) -> str:
    figures = {
        "Predicted loss": f"{prediction['loss']:.3f}",
        "Expected error": f"±{prediction['error']:.1%}",
        "Back-test error": f"{prediction['backtest']['loss']['error']:+z.1%}",
        "Parameters": parameter_count(prediction),
        "Tokens": quantity(prediction["tokens"]),
        "Learning rate": f"{prediction['lr']:g}",
    }
    return page(
        "sweep",
        f"Scaling law of {name}",
        f"A forecast for {format_flops(forecaster.law.predicted_flops)} FLOPs, which is "
        f"{quantity(prediction['extrapolation'])} times the largest budget, and "
        f"{prediction['epochs']:,.1f} epochs of the data.",
        cards(figures),
        *(tag("p", tag("strong", "Warning: "), text) for text in prediction["warnings"]),
        section(
            "The predicted run",
            note("Train with the ladder's own keys, a new folder, and these:"),
            tag("pre", "\n".join(map(shlex.quote, prediction["overrides"]))),
        ),
        section(
            "Against compute",
            grid(_against_compute(forecaster, prediction)),
            note("The forecast takes the model that is nearest to the fitted size."),
        ),
        section("Within each budget", grid(_within_budgets(searches))),
        section(
            "Back-tests",
            note("Each budget is predicted from the smaller ones alone."),
            _backtest_table(forecaster.backtests),
        ),
        section("Trials", _trial_table(trials, [x.run for x in forecaster.law.optima])),
    )
