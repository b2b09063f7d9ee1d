"""Tests a ladder's search and fit without training, on Chinchilla's published law."""

import math

import numpy as np
import pytest

from pretrainer.core.errors import UserError
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.scaling_law.checks import parse_budgets
from pretrainer.training.scaling_law.curves import Repeats
from pretrainer.training.scaling_law.forecast import Forecaster
from pretrainer.training.scaling_law.runs import Runs
from pretrainer.training.scaling_law.search import MAX_TRIALS, BudgetSearch, Cell
from pretrainer.training.scaling_law.stored import DataFacts, ScalingLaw, Source

VOCAB_SIZE = 32000
BEST_DOUBLINGS = 1.3  # of `auto`'s learning rate


def runs_of(*keys):
    keys = [f"tokenizer.vocab_size={VOCAB_SIZE}", "data.seq_len=1024", *keys]
    config = load_config(None, keys, data=False)
    return Runs(config, assume_data(config))


@pytest.fixture(scope="module")
def runs():
    return runs_of()


def chinchilla(flops_per_token, tokens):
    """Return the loss by Hoffmann et al. (2022), equation 10."""
    return 1.69 + 406.4 / (flops_per_token / 6) ** 0.34 + 410.7 / tokens**0.28


def best_size(flops):
    sizes = np.geomspace(1e6, 1e12, 4000)
    return sizes[chinchilla(sizes, flops / sizes).argmin()]


def searched(runs, budget, start, fails=lambda cell: False):
    search = BudgetSearch(runs, budget, start)
    while cells := search.next_cells():
        for cell in cells:
            assert cell not in search.losses
            run = search.run(cell)
            loss = chinchilla(run.size.flops_per_token, run.tokens)
            loss *= 1 + 0.004 * (cell.doublings - BEST_DOUBLINGS) ** 2
            search.losses[cell] = math.inf if fails(cell) else loss
    return search


def forecaster_of(runs, optima, corpus_tokens=1e15):
    data = DataFacts(
        vocab_size=VOCAB_SIZE,
        tokenizer=("", ""),
        examples=1,
        work=(1024, 0, 1024),
        sources=[Source(tokens=corpus_tokens, share=1)],
        uniform_loss=math.log(VOCAB_SIZE),
    )
    config = runs.config.plain()
    law = ScalingLaw(requested={}, config=config, data=data, optima=optima, predicted_flops=1e20)
    return Forecaster(law, runs)


@pytest.fixture(scope="module")
def optima(runs):
    return [searched(runs, flops, Cell(13, 0)).optimum() for flops in (1e18, 3e18, 1e19)]


@pytest.mark.parametrize("start", [Cell(8, 0), Cell(17, 0), Cell(13, -3), Cell(10, 5)])
def test_the_search_finds_the_optimum_from_afar(runs, start):
    search = searched(runs, 1e18, start)
    optimum = search.optimum()
    assert optimum.flops_per_token == pytest.approx(best_size(1e18), rel=0.05)
    auto_lr = search.run(Cell(search.best.size, 0)).lr
    assert optimum.lr / auto_lr == pytest.approx(2**BEST_DOUBLINGS, rel=0.05)
    assert optimum.flops == pytest.approx(1e18, rel=0.001)
    assert len(search.losses) < MAX_TRIALS


def test_a_good_start_takes_five_trials(runs):
    assert len(searched(runs, 1e18, Cell(runs.nearest(best_size(1e18)), 1)).losses) == 5


def test_failed_trials_do_not_stop_the_search(runs):
    middle = runs.nearest(best_size(1e18))
    diverging = searched(runs, 1e18, Cell(middle + 2, 1), lambda cell: cell.doublings > 0)
    assert diverging.best == Cell(middle, 0) and diverging.optimum().curvature
    too_large = searched(runs, 1e18, Cell(middle - 2, 1), lambda cell: cell.size >= middle)
    assert too_large.best.size == middle - 1 and too_large.optimum().curvature is None
    assert searched(runs, 1e18, Cell(middle, 0), lambda cell: True).optimum() is None


def test_the_forecast_follows_the_law_at_ten_times_the_budget(runs, optima):
    forecaster = forecaster_of(runs, optima)
    run = forecaster.best_run(1e20)
    prediction = forecaster.predict(run, {})
    real = chinchilla(run.size.flops_per_token, run.tokens)
    assert prediction["loss"] == pytest.approx(real, rel=0.02)
    assert prediction["loss_range"][0] < real < prediction["loss_range"][1]
    assert run.size.flops_per_token == pytest.approx(best_size(1e20), rel=0.4)
    assert run.lr / runs.at(run.size, 1e20).lr == pytest.approx(2**BEST_DOUBLINGS, rel=0.1)
    assert prediction["reliable"] and prediction["flops"] == pytest.approx(1e20, rel=0.001)


def test_the_backtest_does_not_see_its_budget_and_sets_the_error(runs, optima):
    lucky = [*optima[:2], optima[2].replace(loss=optima[2].loss * 0.95)]
    plain, surprised = forecaster_of(runs, optima), forecaster_of(runs, lucky)
    before, after = (x.backtests[-1]["loss"] for x in (plain, surprised))
    assert after["predicted"] == before["predicted"]
    assert after["error"] == pytest.approx(before["predicted"] / lucky[2].loss - 1)
    errors = [plain.predict(plain.best_run(x), {})["error"] for x in (2e19, 1e20, 1e22)]
    assert errors == sorted(errors) and errors[2] > 3 * errors[1]
    assert surprised.predict(surprised.best_run(1e20), {})["error"] > 0.05


def test_forecasts_without_support_are_flagged(runs, optima):
    def predict(flops, forecaster):
        return forecaster.predict(forecaster.best_run(flops), {})

    starved = predict(1e20, forecaster_of(runs, optima, corpus_tokens=1e9))
    assert starved["epochs"] == pytest.approx(starved["tokens"] / 1e9)
    assert "cannot support" in starved["warnings"][0] and not starved["reliable"]
    assert starved["loss"] > starved["loss_on_new_data"]
    assert "factor of 1k" in predict(1e22, forecaster_of(runs, optima))["warnings"][0]
    flat = [x.replace(loss=3.0) for x in optima]
    assert "shows no law" in predict(1e20, forecaster_of(runs, flat))["warnings"][0]
    steepening = [*optima[:-1], optima[-1].replace(loss=0.97 * optima[-1].loss)]
    assert "fell faster" in predict(1e20, forecaster_of(runs, steepening))["warnings"][0]


def test_only_the_repeated_part_of_a_mixture_counts_for_less():
    repeats = Repeats([Source(tokens=1e9, share=0.9), Source(tokens=1e3, share=0.1)], 4)
    assert repeats.worth(1e6) == pytest.approx(1, abs=1e-4)
    assert repeats.worth(1e15) == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize("epochs", [1, 4, 16, 1000])
def test_repeats_are_worth_about_what_muennighoff_et_al_found(epochs):
    def useful(half_life):  # of the tokens or of the weights, by their equations 5 and 6
        return (1 + half_life * (1 - math.exp((1 - epochs) / half_life))) / epochs

    flops = 6 * (epochs * 1e9) ** 2 / 20  # at 20 tokens for each weight
    worth = Repeats([Source(tokens=1e9, share=1)], 4).worth(flops)
    assert worth == pytest.approx(useful(15.4) * useful(5.3), rel=0.2)


def test_sizes_suit_the_given_keys():
    sizes = runs_of("model.heads=3", "model.layers=5").sizes
    assert {size.arch.layers for size in sizes} == {5}
    assert [size.arch.hidden_size for size in sizes][:4] == [24, 48, 96, 192]


@pytest.mark.parametrize(
    "ladder",
    ["1e12,1e10,1E+11", "[1e10, 1e11, 1e12]", "10_000_000_000,100e9,1e12,", (1e10, 10**11, "1e12")],
)
def test_budgets_may_be_spelled_in_any_way(ladder):
    assert parse_budgets(ladder, None) == ([1e10, 1e11, 1e12], 1e13)


@pytest.mark.parametrize(
    "budget", ["0", "-1e12", "nan", "inf", "1e400", "3T", "1e12.5", "1,000,000", "1e"]
)
def test_what_is_no_budget_is_refused(budget):
    with pytest.raises(UserError, match=r"--ladder: .* is not a budget"):
        parse_budgets(f"1e10,1e11,{budget}", None)
    with pytest.raises(UserError, match=r"--predict: .* is not a budget"):
        parse_budgets("1e10,1e11,1e12", budget)
