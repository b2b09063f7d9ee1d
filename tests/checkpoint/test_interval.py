"""`checkpoint.every=auto` follows from measured times, which the ranks agree on."""

import math
from itertools import pairwise

import pytest

from pretrainer.checkpoint import interval
from pretrainer.checkpoint.interval import SaveInterval
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm

from fitting import fit
from support import training_curve


def simulate(steps, step_seconds, stall=0.0, write=0.0, comm=SINGLE_PROCESS):
    """Return the seconds of training between the saves of a run on a simulated clock."""
    now = written = 0.0
    schedule = SaveInterval(steps, comm, lambda: now)
    saves = [0]
    for step in range(1, steps + 1):
        now += step_seconds
        if schedule.is_due(step, math.inf if now < written else write * (len(saves) > 1)):
            assert now >= written, "training would wait for the last save"
            now += stall
            written = now + write
            schedule.record_save(step, stall)
            saves.append(step)
    return [(b - a) * step_seconds for a, b in pairwise(saves)]


@pytest.mark.parametrize(
    ("steps", "step_seconds", "stall", "write", "first", "later"),
    [
        (500, 0.1, 0.01, 0, 20, 20),
        (1000, 1.0, 0.01, 0, 200, 200),  # a fifth of the run
        (4000, 2.0, 2, 100, 600, 600),
        (4000, 2.0, 30, 0, 600, 1500),  # stalls take 2% of the time
        (4000, 2.0, 2, 700, 600, 1400),  # writing takes half of it
        (4000, 4.0, 500, 0, 600, 3600),  # the bound on lost work
        (4000, 4.0, 2, 5000, 600, 5000),
    ],
)
def test_the_interval_follows_the_cost(steps, step_seconds, stall, write, first, later):
    gaps = simulate(steps, step_seconds, stall, write)
    assert len(gaps) > 1 and gaps == pytest.approx([first] + [later] * (len(gaps) - 1), rel=0.01)


def test_all_ranks_go_by_the_slowest_and_seldom_ask():
    class WithSlowRank(Comm):
        calls = 0

        def all_gather_ints(self, numbers):
            self.calls += 1
            elapsed, stall, write, writing = numbers
            return [numbers, [elapsed, 20 * stall, write, writing]]

    gaps = simulate(40_000, 0.1, stall=1, comm=(comm := WithSlowRank()))
    assert gaps[1:] == pytest.approx([1000] * 3, rel=0.01) and comm.calls < 500


@pytest.mark.integration
def test_when_a_run_saves_changes_no_result(corpus, tmp_path, monkeypatch):
    keys = ["train.steps=5", "model.dropout=0.1", "checkpoint.keep=9", "checkpoint.background=true"]
    rarely = fit(corpus, "rarely", *keys)
    monkeypatch.setattr(interval, "MAX_SECONDS", 0)
    often = fit(corpus, "often", *keys)
    assert (tmp_path / "often/checkpoints/step-1").exists()
    assert not (tmp_path / "rarely/checkpoints/step-1").exists()
    assert training_curve(tmp_path / "often") == training_curve(tmp_path / "rarely")
    assert all(x.equal(rarely.weights[name]) for name, x in often.weights.items())
