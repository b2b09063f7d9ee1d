"""The rule that finds spikes, on made-up curves."""

import json
import math
import random

import pytest
import torch

from pretrainer.optim.spikes import BatchTraits, SpikeDetector

TEXT = BatchTraits(examples=16, targets=[2048])


def curve(steps=60, noise=0.02, start=9.0):
    """Return the (loss, norm) of steps whose loss falls steeply to 3."""
    rng = random.Random(0)
    return [
        (3 + (start - 3) * math.exp(-step / 8) + rng.gauss(0, noise), 0.5 + rng.gauss(0, noise))
        for step in range(steps)
    ]


def detector(threshold=1.0, stored=None):
    return SpikeDetector(threshold, torch.device("cpu"), stored or {})


def judge(values, batch=TEXT, spikes=None):
    """Return the indexes of the spikes, and those at which a lasting rise is reported."""
    spikes = spikes or detector()
    skipped, lasting = [], []
    for index, pair in enumerate(values):
        if spikes.is_spike(batch, *torch.tensor(pair)):
            skipped.append(index)
        if spikes.scores["lasting_rise"]:
            lasting.append(index)
    return skipped, lasting


def with_values(values, planted):
    return [planted.get(index, pair) for index, pair in enumerate(values)]


@pytest.mark.parametrize("spike", [(6.5, 0.5), (3.5, 50.0), (1.0, 3.0)])
def test_neither_a_falling_loss_nor_earlier_spikes_hide_a_spike(spike):
    steps = [20, 30, 31, 32, 33, 34, 35, 50]
    assert judge(with_values(curve(), dict.fromkeys(steps, spike))) == (steps, [])


def test_a_spike_among_the_first_steps_is_applied_and_hides_no_later_one():
    assert judge(with_values(curve(), dict.fromkeys([3, 20], (30.0, 500.0)))) == ([20], [])


@pytest.mark.parametrize("level", [(3.0, 0.5), (0.0, 0.0), (-3.0, 0.5)])
def test_a_constant_window_tolerates_a_small_rise(level):
    assert judge([level] * 20 + [(level[0] + 0.3, 1.0)] + [level] * 3) == ([], [])


def test_a_noisy_window_tolerates_more():
    planted = {50: (4.5, 0.5)}
    assert judge(with_values(curve(), planted))[0] == [50]
    noisy = [(3 + step % 2 * 0.6, 0.5) for step in range(60)]
    assert judge(with_values(noisy, planted))[0] == []


def test_the_return_from_easy_batches_is_no_spike():
    easy = dict.fromkeys(range(40, 47), (2.2, 0.4))
    assert judge(with_values(curve(), easy)) == ([], [])


def test_a_hard_batch_of_a_fitted_classifier_is_no_spike():
    fitted = [(0.7 * 0.8**step, 3 * 0.8**step) for step in range(80)]
    assert judge([*fitted, (2.0, 40.0), *fitted[-5:]], BatchTraits(16, [16])) == ([], [])
    smoothed = [(0.3 + loss, norm) for loss, norm in fitted]
    assert judge([*smoothed, (0.6, 20.0)], BatchTraits(16, [16])) == ([], [])


@pytest.mark.parametrize(
    "batch", [TEXT._replace(imbalance=0.25), TEXT._replace(examples=1), BatchTraits(16, [4, 999])]
)
def test_a_batch_that_is_known_to_vary_may_rise_further(batch):
    values = with_values(curve(), {50: (7.0, 4.0)})
    assert judge(values)[0] == [50]
    assert judge(values, batch)[0] == []


@pytest.mark.parametrize("every", [1, 2])
def test_skipping_stops_when_a_rise_lasts(every):
    values = with_values(curve(140), dict.fromkeys(range(50, 140, every), (8.0, 0.5)))
    skipped, lasting = judge(values)
    assert skipped[0] == 50 and 10 <= len(skipped) <= 14 and lasting == skipped[-1:]


def test_a_slow_climb_is_reported_and_not_skipped():
    skipped, lasting = judge(curve(80) + [(3 + step / 20, 0.5) for step in range(40)])
    assert not skipped and len(lasting) == 1


def test_values_that_are_not_finite_leave_no_trace():
    plain, poisoned = detector(), detector()
    judge(curve(20), spikes=plain)
    broken = [(math.nan, 1.0), (3.0, math.inf), (-math.inf, math.nan)]
    assert judge(broken + curve(20) + broken, spikes=poisoned) == ([], [])
    assert poisoned.state() == plain.state()


def test_the_threshold_scales_the_tolerated_rise():
    values = [(4.0, 0.5)] * 20 + [(4.9, 0.5)]  # 1.5 times the 15% that is tolerated
    assert judge(values, spikes=detector(1.49))[0] == [20]
    assert judge(values, spikes=detector(1.51))[0] == []


@pytest.mark.parametrize("stop", [0, 5, 135, 145])
def test_a_window_from_json_goes_on_exactly(stop):
    values = with_values(curve(150), dict.fromkeys(range(130, 150), (8.0, 0.5)))
    whole, first = detector(), detector()
    skipped, _ = judge(values, spikes=whole)
    judge(values[:stop], spikes=first)
    second = detector(stored=json.loads(json.dumps(first.state(), allow_nan=False)))
    assert judge(values[stop:], spikes=second)[0] == [x - stop for x in skipped if x >= stop]
    assert second.state() == whole.state()
