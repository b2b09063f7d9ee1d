"""Runs skip planted spikes, on any layout and after a resume, and nothing else."""

import json
import random
import string
from pathlib import Path

import pytest
import torch
from garbage import ScaledGradient
from safetensors.torch import load_file

import pretrainer

from support import (
    assert_same_run,
    command,
    losses,
    refused,
    step_lines,
    stories,
    thorough,
    tiny,
    train_args,
    untimed,
)

pytestmark = pytest.mark.integration
QUICK = ["validation.every=null", "checkpoint.export=false"]


def fit(corpus, out, *keys, callbacks=()):
    keys = tiny(*QUICK, *keys)
    return pretrainer.train(None, f"data.train={corpus}", f"out={out}", *keys, callbacks=callbacks)


def skips(run):
    return {x["step"]: x["skip_reason"] for x in step_lines(Path(run)) if x.get("skipped")}


def noise(length):
    return "".join(random.Random(length).choices(string.ascii_letters + string.digits, k=length))


def test_garbage_in_a_corpus_is_skipped_and_logged(trained):
    texts = stories(200)
    Path("dirty.txt").write_text("\n".join([*texts[:60], noise(500), *texts[60:]]) + "\n")
    Path("valid.txt").write_text("\n".join(stories(10, seed=1)) + "\n")
    keys = [*QUICK, f"tokenizer.path={trained}/model", "tokenizer.vocab_size=auto"]
    keys += ["data.valid=valid.txt", "data.shuffle=false", "train.steps=34", "--json"]
    result = command(*train_args("dirty.txt", "run", *keys))
    lines = step_lines(Path("run"))
    skipped = [line for line in lines if line.get("skipped")]
    first = skipped[0]["step"]
    assert len(skipped) >= 3 and skipped == [x for x in lines[15:] if x["loss"] > 3]
    assert json.loads(result.out)["skipped_steps"] == len(skipped)
    assert all(x["skip_reason"] == "loss_spike" and x["spike_score"] > 1 for x in skipped)
    assert f"Step {first}: the loss spiked to {skipped[0]['loss']:.4g}; skipped" in result.err
    assert "Warning" not in result.err


@pytest.mark.parametrize(
    "key", ["train.precision=fp16", *thorough("optim.name=adafactor", "optim.name=adamw")]
)
def test_a_skipped_step_changes_no_tensor_of_the_checkpoint(key, corpus):
    for stop in (15, 16):
        keys = [key, "train.steps=20", f"train.stop_at={stop}"]
        fit(corpus, "run", *keys, callbacks=[ScaledGradient(16)])
    assert skips("run")[16] == "grad_norm_spike"
    for name in ("model", "optimizer"):
        files = [load_file(f"run/checkpoints/step-{x}/{name}.safetensors") for x in (15, 16)]
        torch.testing.assert_close(*files, rtol=0, atol=0)


PLANTED = [ScaledGradient(14, 15, 16, 20)]
EXPECTED = dict.fromkeys(PLANTED[0].steps, "grad_norm_spike")


@pytest.fixture(scope="module")
def guarded(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("guarded") / "run"
    fit(corpus, out, "train.steps=22", callbacks=PLANTED)
    assert skips(out) == EXPECTED
    return out


def test_a_resume_within_a_burst_is_exact(corpus, guarded):
    fit(corpus, "run", "train.steps=22", "train.stop_at=14", callbacks=PLANTED)
    assert fit(corpus, "run", "train.steps=22", callbacks=PLANTED)["skipped_steps"] == 4
    assert [*map(untimed, step_lines(Path("run")))] == [*map(untimed, step_lines(guarded))]


@pytest.mark.parametrize(
    "layout",
    [
        "parallel={processes: 2, pipeline: 2}",
        *thorough(
            "parallel={processes: 2}",
            "parallel={processes: 2, shard: true, offload: true}",
            "parallel={processes: 2, tensor: 2}",
        ),
    ],
)
def test_other_ranks_resume_the_window_and_skip_alike(layout, corpus, guarded):
    fit(corpus, "run", "train.steps=22", "train.stop_at=13", callbacks=PLANTED)
    fit(corpus, "run", "train.steps=22", layout, callbacks=PLANTED)
    assert skips("run") == EXPECTED
    assert losses(Path("run")) == pytest.approx(losses(guarded), abs=1e-3)


def test_a_resume_may_turn_skipping_off_and_trackers_get_the_skip(corpus):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    keys = ["train.steps=16", "log.tensorboard=true"]
    fit(corpus, "run", *keys, "train.stop_at=14", callbacks=PLANTED)
    fit(corpus, "run", *keys, "optim.spike_threshold=null", callbacks=PLANTED)
    assert list(skips("run")) == [14]
    logged = events.EventAccumulator("run/tensorboard").Reload()
    for name in ("skipped", "spike_score"):
        assert [x.step for x in logged.Scalars(f"train/{name}")] == [14]


@pytest.mark.thorough
def test_a_branch_keeps_the_window_unless_its_learning_rate_jumps(corpus):
    fit(corpus, "run", "train.steps=22", "train.stop_at=13", "optim.lr=0.01")
    pretrainer.branch("run", "same", callbacks=PLANTED)
    assert skips("same") == EXPECTED
    pretrainer.branch("run", "faster", None, "optim.lr=0.05", callbacks=PLANTED)
    assert not skips("faster")


@pytest.mark.thorough
def test_skipping_leaves_a_healthy_run_and_the_later_batches_as_they_are(corpus):
    keys = ["train.steps=30", "checkpoint.export=true", "objective.full_sentences=false"]
    fit(corpus, "on", *keys)
    fit(corpus, "off", *keys, "optim.spike_threshold=null")
    assert_same_run(Path("on"), Path("off"))
    fit(corpus, "planted", *keys, callbacks=PLANTED)
    tokens = [[line["tokens"] for line in step_lines(Path(run))] for run in ("on", "planted")]
    assert skips("planted") and tokens[0] == tokens[1]  # these rows differ in length


def test_a_lasting_rise_ends_the_skipping_and_points_to_branch(corpus, capsys):
    fit(corpus, "run", "train.steps=36", callbacks=[ScaledGradient(*range(14, 99))])
    assert list(skips("run")) == list(range(14, 24))
    assert [x["step"] for x in step_lines(Path("run")) if x.get("lasting_rise")] == [23]
    log = capsys.readouterr().err
    assert "Warning: at step 23" in log and "pretrainer branch" in log


@pytest.mark.parametrize(
    "key", ["train.batch_size=8", "stages=[{until: 0.7, weights: [1, 0]}, {weights: [0, 1]}]"]
)
def test_a_harder_source_is_trained_on(key, corpus, trained):
    Path("hard.txt").write_text("\n".join(noise(60 + extra) for extra in range(40)) + "\n")
    sources = f"[{{path: {corpus}, weight: 199}}, {{path: hard.txt, weight: 1}}]"
    tokenizer = [f"tokenizer.path={trained}/model", "tokenizer.vocab_size=auto"]
    assert fit(sources, "run", "train.steps=40", *tokenizer, key)["skipped_steps"] == 0
    curve = losses(Path("run"))
    assert max(curve[20:]) > min(curve[15:25]) + 0.75  # as large as a spike in one source


@pytest.mark.parametrize("value", ["0", "false", "-1"])
def test_a_threshold_that_is_no_positive_number_is_refused(value, corpus):
    message = refused(*train_args(corpus, "run", f"optim.spike_threshold={value}"))
    assert "optim.spike_threshold" in message and not Path("run").exists()
