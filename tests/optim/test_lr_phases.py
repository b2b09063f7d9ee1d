"""Tests of the learning rate after an extension or a branch."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from pretrainer.optim.lr_phases import LrPhase, continue_lr, lr_at, rescale_lr
from pretrainer.optim.resolved_settings import OptimSettings
from pretrainer.optim.schedules import SCHEDULES, lr_multiplier

WSD = OptimSettings("adamw", 0.01, "wsd", warmup=0.1, decay=0.5)
STEPS = 1000  # so the warm-up ends at step 100, and the decay begins at step 500


def whole(optim=WSD, steps=STEPS):
    return (LrPhase.whole_run(optim, steps),)


def curve(phases, first, last):
    return [lr_at(phases, step) for step in range(first, last + 1)]


def with_schedule(name):
    return replace(WSD, schedule=name, lr_floor=0.05 if name == "tri_stage" else 0.0)


@pytest.mark.parametrize("name", SCHEDULES.names())
def test_one_phase_is_the_plain_schedule_bit_for_bit(name):
    optim = with_schedule(name)
    expected = [optim.lr * lr_multiplier(optim, step, STEPS) for step in range(1, STEPS + 1)]
    assert curve(whole(optim), 1, STEPS) == expected


@pytest.mark.parametrize("name", SCHEDULES.names())
@pytest.mark.parametrize("step", [1, 50, 300, 800, 1000])
@pytest.mark.parametrize("more", [100, 600, 2000])
def test_a_new_budget_keeps_the_past_and_neither_jumps_nor_trains_at_zero(name, step, more):
    optim = with_schedule(name)
    phases = continue_lr(whole(optim), step, optim, step + more)
    assert curve(phases, 1, step) == curve(whole(optim), 1, step)
    values = curve(phases, step, step + more)
    assert max(abs(a - b) for a, b in pairwise(values)) <= 0.051 * optim.lr
    assert min(values[2:]) > 0 and max(values) <= optim.lr * (1 + 1e-9)


def test_an_extension_in_the_stable_phase_is_the_run_that_was_planned_longer():
    longer = whole(replace(WSD, warmup=0.05), 2000)
    assert curve(continue_lr(whole(), 400, WSD, 2000), 1, 2000) == curve(longer, 1, 2000)


def test_a_finished_run_rewarms_to_the_stretched_schedule():
    phases = continue_lr(whole(), 1000, WSD, 3000)
    assert curve(phases, 1001, 1101) == pytest.approx(np.linspace(0.01 / 500, 0.01, 101))
    assert curve(phases, 1101, 3000) == pytest.approx(curve(whole(WSD, 3000), 1101, 3000))


def test_a_short_extension_rewarms_little_and_does_not_hold_a_later_one_down():
    short = continue_lr(whole(), 1000, WSD, 1050)
    assert max(curve(short, 1001, 1050)) == pytest.approx(0.01 * 30 / 525)
    assert max(curve(continue_lr(short, 1050, WSD, 5000), 1051, 5000)) == pytest.approx(0.01)


@pytest.mark.parametrize("step", [50, 300, 800])
def test_a_cooldown_falls_in_a_line_from_the_learning_rate_of_its_step(step):
    expected = np.linspace(lr_at(whole(), step), 0, 41)[:-1]
    linear = continue_lr(whole(), step, replace(WSD, schedule="linear"), step + 40, {"schedule"})
    shortened = continue_lr(whole(), step, WSD, step + 40)
    for phases in (linear, shortened):
        assert curve(phases, step + 1, step + 40) == pytest.approx(expected)


def test_a_cooldown_ends_at_its_share_of_the_peak_and_never_rises_to_it():
    optim = replace(WSD, schedule="cosine", lr_floor=0.1)
    assert lr_at(continue_lr(whole(), 800, optim, 900, {"schedule"}), 901) == pytest.approx(0.001)
    low = continue_lr(whole(), 980, optim, 1100, {"schedule"})
    assert curve(low, 981, 1100) == pytest.approx([lr_at(whole(), 980)] * 120)


def test_a_new_learning_rate_scales_the_rest_of_the_curve_with_its_later_phases():
    extended = continue_lr(whole(), 1000, WSD, 2000)
    halved = rescale_lr(extended, 700, 0.005)
    assert curve(halved, 1, 700) == curve(extended, 1, 700)
    assert curve(halved, 701, 2000) == [lr / 2 for lr in curve(extended, 701, 2000)]


@pytest.mark.parametrize(
    "step, lr, first", [(300, 0.002, 0.002), (300, 0.02, 0.02), (1000, 0.004, 0.01 / 500)]
)
def test_a_given_learning_rate_is_the_peak_and_is_rewarmed_to_only_after_a_decay(step, lr, first):
    values = curve(continue_lr(whole(), step, replace(WSD, lr=lr), 1500, {"lr"}), step + 1, 1500)
    assert (values[0], max(values)) == pytest.approx((first, lr))


def test_a_given_warmup_goes_back_to_the_peak():
    phases = continue_lr(whole(), 900, replace(WSD, warmup=0.02), 1000, {"warmup"})
    assert curve(phases, 901, 921) == pytest.approx(np.linspace(lr_at(whole(), 900), 0.01, 21))


def test_a_branch_that_is_extended_before_its_first_step_keeps_its_own_learning_rate():
    optim = replace(WSD, lr=0.001)
    branch = continue_lr(whole(), 300, optim, 400, {"lr"})
    assert max(curve(continue_lr(branch, 300, optim, 2000), 301, 2000)) == pytest.approx(0.001)
