"""Tests user callbacks, in one process and on several ranks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pretrainer

from fitting import fit
from support import assert_same_run, step_lines, tiny, train


def train_with(callbacks, corpus, *overrides):
    return pretrainer.train(
        None, f"data.train={corpus}", "out=run", *tiny(*overrides), callbacks=callbacks
    )


class Recorder(pretrainer.Callback):
    def __init__(self):
        self.calls, self.lines = [], []

    def on_start(self, run):
        self.calls.append(f"start {run.step}")

    def before_optimizer_step(self, run, step):
        assert all(weight.grad is not None for weight in run.parameters.values())
        self.calls.append(f"before {step}")

    def after_optimizer_step(self, run, step):
        assert all(weight.grad is None for weight in run.parameters.values())
        self.calls.append(f"after {step}")

    def on_step(self, run, step, metrics):
        self.lines.append(metrics)
        self.calls.append(f"step {step}")

    def on_validation(self, run, step, metrics):
        assert metrics["loss"] > 0
        self.calls.append(f"validation {step}")

    def on_checkpoint(self, run, step, path):
        assert (path / "manifest.json").is_file()
        self.calls.append(f"checkpoint {step}")

    def on_end(self, run, result):
        self.calls.append(f"end {result['step']} {result['finished']}")


class StopAt(pretrainer.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, step, metrics):
        if step == self.step:
            run.request_stop()


@pytest.mark.integration
def test_the_hooks_come_in_order_and_get_the_logged_metrics(corpus):
    recorder = Recorder()
    train_with([recorder], corpus, "train.steps=2", "validation.every=1", "checkpoint.every=1")
    assert recorder.calls == [
        *("start 0", "validation 0"),
        *("before 1", "after 1", "step 1", "validation 1", "checkpoint 1"),
        *("before 2", "after 2", "step 2", "checkpoint 2", "validation 2", "end 2 True"),
    ]
    assert recorder.lines == step_lines(Path("run"))


@pytest.mark.integration
def test_each_background_save_is_reported_once(corpus):
    recorder = Recorder()
    keys = ["train.steps=5", "checkpoint.every=2", "checkpoint.background=true"]
    fit(corpus, "run", *keys, callbacks=[recorder])
    saves = [call for call in recorder.calls if call.startswith("checkpoint")]
    assert saves == ["checkpoint 2", "checkpoint 4", "checkpoint 5"]


@pytest.mark.integration
def test_the_steps_that_time_a_budget_call_no_hook(corpus):
    recorder = Recorder()
    fit(corpus, "run", "train.minutes=0.1", "train.stop_at=1", callbacks=[recorder])
    assert recorder.calls == [
        "start 0",
        "validation 0",
        "before 1",
        "after 1",
        "step 1",
        "checkpoint 1",
    ]


def test_a_requested_stop_saves_and_resumes_exactly(corpus):
    result = train_with([StopAt(2)], corpus, "train.steps=4")
    assert (result["step"], result["finished"], result["interrupted"]) == (2, False, False)
    assert result["valid"]["loss"] > 0
    train_with([recorder := Recorder()], corpus, "train.steps=4")
    assert recorder.calls[:2] == ["start 2", "before 3"]
    train(corpus, "straight", "train.steps=4")
    assert_same_run(Path("run"), Path("straight"))


@pytest.mark.integration
def test_a_hook_can_change_the_gradients(corpus):
    class Freeze(pretrainer.Callback):
        def on_start(self, run):
            self.initial = {name: x.detach().clone() for name, x in run.parameters.items()}

        def before_optimizer_step(self, run, step):
            for weight in run.parameters.values():
                weight.grad.zero_()

    freeze = Freeze()
    fitted = fit(corpus, "run", "train.steps=2", "optim.weight_decay=0", callbacks=[freeze])
    torch.testing.assert_close(fitted.weights, freeze.initial, rtol=0, atol=0)


def test_the_manuals_example_runs(corpus, request, capsys):
    page = (request.config.rootpath / "docs/reference/python.md").read_text(encoding="utf-8")
    code = page.partition("## Callbacks")[2].partition("```python")[2].partition("```")[0]
    shutil.copy(corpus, "books.txt")
    exec(code, scope := {})
    assert "Step 5: validation loss" in capsys.readouterr().out
    assert scope["result"]["valid"]["loss"] < 5.5 and not scope["result"]["finished"]


SCRIPT = """
import json, pathlib, sys
import pretrainer

class StopOnLastRank(pretrainer.Callback):
    def before_optimizer_step(self, run, step):
        assert all(weight.grad is not None for weight in run.parameters.values())
        if step == 2 and run.rank == run.world_size - 1:
            run.request_stop()

    def on_end(self, run, result):
        pathlib.Path(f"rank-{run.rank}").write_text(str(result["step"]))

if __name__ == "__main__":
    print(json.dumps(pretrainer.train(None, *sys.argv[1:], callbacks=[StopOnLastRank()])))
"""


@pytest.mark.integration
def test_a_scripts_callback_runs_on_every_rank_and_one_rank_stops_all(corpus):
    Path("script.py").write_text(SCRIPT)
    keys = tiny("train.steps=9", "parallel={processes: 2, shard: true}")
    arguments = [f"data.train={corpus}", "out=run", *keys]
    refused = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True)
    assert b"from a notebook" in refused.stderr
    done = subprocess.run([sys.executable, "script.py", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["step"] == 2
    assert [Path(f"rank-{rank}").read_text() for rank in (0, 1)] == ["2", "2"]


def test_unusable_callbacks_are_refused_before_the_run_starts(corpus):
    class Local(pretrainer.Callback):
        pass

    for callbacks in (Local(), [Local], [print]):
        with pytest.raises(pretrainer.UserError, match="expected a list"):
            train_with(callbacks, corpus)
    with pytest.raises(pretrainer.UserError, match="cannot be pickled"):
        train_with([Local()], corpus, "parallel.processes=2")
    assert not Path("run").exists()


@pytest.mark.integration
def test_callback_and_the_checks_before_a_run_need_no_torch():
    code = (
        "import sys, pretrainer, pretrainer.training.sweep.grid; pretrainer.Callback;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("on_stpe", lambda self, run, step, metrics: None, "Did you mean on_step"),
        ("on_train_begin", lambda self, args, state, control: None, "is not a hook"),
        ("on_validation", lambda self, run, metrics: None, r"take \(self, run, step, metrics\)"),
    ],
)
def test_a_misspelt_hook_or_a_wrong_signature_is_refused(corpus, name, method, message):
    callback = type("Mistaken", (pretrainer.Callback,), {name: method})()
    with pytest.raises(pretrainer.UserError, match=message):
        train_with([callback], corpus)
    assert not Path("run").exists()
