"""Tests that a sweep survives signals, kills and lost trials, here and on Ray."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import pretrainer

import ray_nodes
from signaller import Signaller
from support import assert_same_run, refused, spawn, succeed, thorough, tiny, train

pytestmark = pytest.mark.integration
SEEDS = ["--grid", "train.seed=[1, 2, 3]"]
KEYS = ["train.steps=80", "checkpoint.every=10", "validation.every=null"]


def sweep_args(corpus, *extra):
    return ["sweep", f"data.train={corpus}", "out=grid", *tiny(*extra)]


def test_a_killed_trial_does_not_end_the_others(corpus):
    overrides = sweep_args(corpus, "train.steps=3", "checkpoint.export=false")[1:]
    callbacks, grid = [Signaller(signal.SIGKILL)], {"train.seed": [1, 2]}
    result = pretrainer.sweep(*overrides, "engine.trials=2", grid=grid, callbacks=callbacks)
    killed, other = result["trials"]
    assert "killed by SIGKILL" in killed["error"] and result["best"] == other


def test_a_signal_saves_the_trials_and_train_resumes_one(corpus):
    overrides = sweep_args(corpus, "train.steps=60", "checkpoint.export=false")[1:]
    callbacks, grid = [Signaller(signal.SIGTERM, os.getpid())], {"train.seed": [1]}
    result = pretrainer.sweep(*overrides, "engine.trials=2", grid=grid, callbacks=callbacks)
    assert result["interrupted"] and not result["finished"] and result["best"] is None
    (row,) = result["trials"]
    assert row["status"] == "stopped" and 2 <= row["step"] < 60
    resumed = succeed("train", row["out"])
    assert resumed["resumed_from"] == row["step"]
    assert pretrainer.sweep(*overrides, grid=grid)["valid"] == resumed["valid"]


def wait_for(pattern, process):
    deadline = time.monotonic() + 240
    while not any(Path().glob(pattern)):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[1]
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("number", "to_group", "ranks"),
    thorough(
        (signal.SIGKILL, False, 1),
        (signal.SIGINT, True, 1),
        (signal.SIGTERM, True, 1),
        (signal.SIGKILL, False, 2),
    ),
)
def test_the_same_command_resumes_exactly_and_no_process_is_left(corpus, number, to_group, ranks):
    keys = [*KEYS, f"parallel.processes={ranks}"]
    args = [*sweep_args(corpus, *keys, "engine.trials=2"), *SEEDS]
    with spawn(*args, "--json", start_new_session=True) as process:
        try:
            wait_for("grid/train.seed=1/checkpoints/step-*", process)
            assert "in use by another sweep" in refused(*args)
            children = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if to_group else os.kill)(process.pid, number)
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert len(children) > 2 and not any(map(is_alive, psutil.wait_procs(children, 5)[1]))
    if number != signal.SIGKILL:
        statuses = [row["status"] for row in json.loads(out)["trials"]]
        assert statuses == ["stopped", "stopped", "waiting"] and "Traceback" not in err
    assert [row["step"] for row in succeed(*args)["trials"]] == [80] * 3
    assert "Resuming from step" in Path("grid/logs/train.seed=1.log").read_text()
    train(corpus, "alone", *keys, "train.seed=1")
    assert_same_run(Path("grid/train.seed=1"), Path("alone"))


@pytest.mark.thorough
def test_trials_on_ray_are_saved_on_a_signal_and_outlive_a_node(corpus, monkeypatch):
    pytest.importorskip("ray")
    with ray_nodes.running_cluster(monkeypatch) as (address, cluster):
        args = [*sweep_args(corpus, *KEYS, "train.steps=160", f"engine.ray={address}"), *SEEDS]
        with spawn(*args, "out=other", "train.device=cuda") as process:
            assert "1 GPU on one node" in process.communicate(timeout=120)[1]
        assert process.returncode == 2 and not Path("other").exists()
        with spawn(*args, "--json") as process:
            for seed in (1, 2):
                wait_for(f"grid/train.seed={seed}/metrics.jsonl", process)
            wait_for("grid/*/checkpoints/step-*", process)
            process.terminate()
            out, err = process.communicate(timeout=120)
        assert "2 at a time" in err and json.loads(out)["interrupted"], err
        assert any(x["status"] == "stopped" and x["step"] for x in json.loads(out)["trials"]), err
        with spawn(*args, "--json") as process:
            wait_for("grid/*/checkpoints/step-120", process)
            print(file=cluster.stdin, flush=True)  # removes a node
            out, err = process.communicate(timeout=400)
    assert [row["step"] for row in json.loads(out)["trials"]] == [160] * 3, err
    train(corpus, "alone", *KEYS, "train.steps=160", "train.seed=2")
    assert_same_run(Path("grid/train.seed=2"), Path("alone"))
