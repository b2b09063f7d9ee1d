"""Tests keeping the best checkpoint, and early stopping."""

import json
from pathlib import Path

import pytest

from support import assert_same_run, refused, stories, succeed, train, train_args

pytestmark = pytest.mark.integration

RUN = ["train.steps=200", "validation={every: 5, tokens: 9999}", "checkpoint={every: 7, keep: 1}"]


@pytest.fixture
def overfit():
    """Write so little text that the validation loss soon rises, and return the overrides."""
    Path("few.txt").write_text("\n".join(stories(6)))
    Path("other.txt").write_text("\n".join(stories(8, seed=5)))
    return ["data.valid=other.txt", *RUN, "checkpoint.keep_best=true", "validation.patience=3"]


def held_out(run, metric="loss"):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    validations = [line for line in lines if "valid_loss" in line]
    assert [line["step"] for line in validations].count(0) == 1
    return [(line["step"], line[f"valid_{metric}"]) for line in validations[1:]]


def test_the_best_step_is_exported_and_a_resume_stops_at_the_same_one(overfit):
    result = train("few.txt", "straight", *overfit)
    best, loss = min(held_out("straight"), key=lambda entry: entry[1])
    assert result["stopped_early"] and result["finished"] and not result["interrupted"]
    assert (result["best_step"], result["step"]) == (best, best + 15)
    assert result["valid"]["loss"] == pytest.approx(loss)
    assert succeed("eval", "straight", "--data", "other.txt")["loss"] == pytest.approx(loss)
    kept = {path.name for path in Path("straight/checkpoints").iterdir()}
    assert kept == {f"step-{best}", f"step-{best + 15}"}
    train("few.txt", "resumed", *overfit, f"train.stop_at={best + 8}")
    for _ in range(2):
        assert train("few.txt", "resumed", *overfit)["step"] == result["step"]
    assert_same_run(Path("resumed"), Path("straight"))
    assert held_out("resumed") == held_out("straight")
    sharded = train("few.txt", "sharded", *overfit, "parallel={processes: 2, shard: true}")
    assert succeed("eval", "sharded", "--data", "other.txt") == pytest.approx(
        sharded["valid"], rel=1e-4
    )
    assert sharded["best_step"] == sharded["step"] - 15


def test_the_model_follows_keep_best_when_that_changes_on_a_finished_run(overfit):
    best = train("few.txt", "run", *overfit)
    for keep in ("false", "true"):
        result = train("few.txt", "run", *overfit, f"checkpoint.keep_best={keep}")
        assert (result["valid"] == best["valid"]) == (keep == "true")
        assert succeed("eval", "run", "--data", "other.txt") == pytest.approx(result["valid"])


def test_accuracy_must_rise_by_min_delta(overfit):
    result = train("few.txt", "run", *overfit, "validation={metric: acc, min_delta: 0.9}")
    assert result["step"] == 20
    assert result["best_step"] == max(held_out("run", "acc"), key=lambda entry: entry[1])[0]


def test_rules_that_cannot_apply_are_refused(overfit):
    args = train_args("few.txt", "run", *overfit)
    assert "Did you mean perplexity?" in refused(*args, "validation.metric=perplexty")
    assert "needs validations" in refused(*args, "validation.every=null")


def test_a_run_without_an_export_can_be_exported_afterwards(corpus):
    args = ["train.steps=2", "checkpoint.export=false"]
    result = train(corpus, "run", *args)
    assert (result["finished"], result["model"]) == (True, None)
    assert not Path("run/model").exists() and Path("run/report.html").exists()
    succeed("export", "run", "elsewhere")
    exported = Path(train(corpus, "run", "train.steps=2")["model"], "model.safetensors")
    assert exported.read_bytes() == Path("elsewhere/model.safetensors").read_bytes()
    message = refused(*train_args(corpus, "other", *args, "checkpoint.keep_best=true"))
    assert "checkpoint.keep_best needs the export" in message


def test_weights_that_the_export_has_rounded_are_still_available_in_fp32(corpus):
    exact = Path(train(corpus, "exact", "train.steps=2")["model"], "model.safetensors").read_bytes()
    train(corpus, "run", "train.steps=2", "checkpoint.export_dtype=bf16")
    assert len(Path("run/model/model.safetensors").read_bytes()) < 0.6 * len(exact)
    assert succeed("export", "run", "wide", "--dtype", "fp32")["step"] == 2
    assert Path("wide/model.safetensors").read_bytes() == exact
    train(corpus, "run", "train.steps=2", "checkpoint.export_dtype=fp32")
    assert Path("run/model/model.safetensors").read_bytes() == exact
