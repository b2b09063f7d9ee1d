"""Charts put values where their axes say, and a long log becomes a short curve."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from pages import assert_self_contained, parse_html, text_of, tooltips

from pretrainer.core.console import quantity
from pretrainer.training.report.axes import Axis, Scale
from pretrainer.training.report.charts import Mark, Series, chart
from pretrainer.training.report.history import History


def share(element, name):
    return float(element.get(name).rstrip("%"))


def test_a_point_and_its_error_bar_lie_at_the_labels_of_log_axes():
    series = [
        Series("ends", [(1e2, 1), (1e6, 1000), (0, 5), (1e3, math.nan)], line=False),
        Series("forecast", [(1e4, 10)], line=False, errors=[(1e4, 1, 100)]),
    ]
    page = parse_html(chart("", series, Axis(label="{:.0e}".format, log=True), Axis(log=True)))
    labels = {text.text: text for text in page.iter("text")}
    ends, forecast = (x for x in page.iter("g") if "series" in x.get("class"))
    assert len(ends.findall("svg")) == 2  # 0 and NaN have no place
    bar, marker = forecast.find("line"), forecast.findall("svg")[-1]
    assert share(marker, "x") == share(labels["1e+04"], "x") == 50
    assert share(marker, "y") == share(labels["10"], "y")
    assert [share(bar, end) for end in ("y1", "y2")] == [
        share(labels[x], "y") for x in ("1", "100")
    ]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "values", [[3], [1e-9, 2e-9], [2.14401, 2.14402], [1e12, 3e21], [1_000_000, 1_002_000], [1, 9]]
)
def test_any_range_gets_a_few_ticks_that_read_differently(values, log):
    scale = Scale(Axis(label=quantity, log=log), values)
    ticks = scale.ticks()
    assert 2 <= len(ticks) == len({label for _, label in ticks}) <= 6
    assert all(-1e-6 <= scale.share(x) <= 1 + 1e-6 for x in [*values, *dict(ticks)])
    assert all(float(x) == pytest.approx(tick) for tick, x in ticks if x.isdecimal())


def test_text_in_a_chart_stays_text():
    text = '"><script>alert(1)</script>'
    series = [Series(text, [(0, 1), (2, 2)], notes=[text, text])]
    page = parse_html(chart(text, series, Axis(text), Axis(text), [Mark(1, text, text)]))
    assert_self_contained(page)
    assert text_of(page.find(".//figcaption")) == text and set(tooltips(page)) == {text}


def write_log(losses, *more):
    lines = [
        {"step": step, "loss": loss, "tokens": 10 * step**2, "seconds": step / 4}
        for step, loss in enumerate(losses, 1)
    ]
    path = Path("metrics.jsonl")
    path.write_text("".join(json.dumps(line) + "\n" for line in [*lines, *more]))
    return path


def test_a_long_log_keeps_its_means_and_its_one_spike():
    rng = random.Random(0)
    losses = [rng.gauss(3, 0.05) for _ in range(2**14)]
    losses[9000] = 3.8
    history = History.read(write_log(losses), max_points=50)
    curve, size = history.curves["loss"], history.steps_per_point
    assert len(curve) < 200 and [x for x in curve if x[1] > 3.03] == [(9001, 3.8)]
    means = np.reshape(losses, (-1, size)).mean(1)
    assert [y for _, y in curve[:10]] == pytest.approx(means[:10])


def test_a_skipped_step_is_in_no_curve():
    skipped = {"step": 4, "loss": 90.0, "tokens": 160, "seconds": 1, "skipped": True}
    history = History.read(write_log([3, 2, 1], skipped))
    assert history.curves["loss"] == [(1, 3), (2, 2), (3, 1)] and history.skipped == [skipped]
    assert history.recent_mean("loss") == 1


def test_a_validation_curve_stays_on_its_subset_and_has_exact_tokens():
    last = {"step": 999, "valid_loss": 2.5, "subset": {"loss": 2.0}}
    history = History.read(write_log([3] * 999, last), max_points=10)
    assert history.against("tokens", history.validation_curve("loss")) == [(10 * 999**2, 2.0)]
    assert history.last_validation == {"loss": 2.5}
