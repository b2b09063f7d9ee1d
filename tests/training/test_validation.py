"""Tests validation for each source, and from step 0."""

import json
import math
import random
from pathlib import Path

import pytest

import pretrainer
from pretrainer.core.config import flatten

from fitting import fit
from support import (
    command,
    continue_args,
    corpus_for,
    refused,
    stories,
    succeed,
    thorough,
    train,
    train_args,
    untimed,
)

pytestmark = pytest.mark.integration

NAMES = ["stories/valid.txt", "sums/valid.txt"]


def sums(count, seed=0):
    rng = random.Random(seed)
    pairs = [(rng.randrange(1000), rng.randrange(1000)) for _ in range(count)]
    return [f"{a} + {b} = {a + b}" for a, b in pairs]


def write(path, texts):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(texts) + "\n", encoding="utf-8")
    return path


def lines_of(run):
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def validations(run):
    return [line for line in lines_of(run) if "valid_loss" in line]


def close(metrics, **tolerance):
    return pytest.approx(flatten(metrics), **{"rel": 1e-4} | tolerance)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Return a large validation file of stories and a small one of sums."""
    folder = tmp_path_factory.mktemp("sources")
    return write(folder / NAMES[0], stories(150, 1)), write(folder / NAMES[1], sums(8, 1))


@pytest.fixture(scope="module")
def forgetful(trained, files, tmp_path_factory):
    """Train the model of the stories on sums. Return the run, its result and its messages."""
    folder = tmp_path_factory.mktemp("forgetful")
    args = continue_args(trained, write(folder / "sums.txt", sums(300)), folder / "run")
    args += [f"data.valid=[{files[0]}, {files[1]}]", "validation={every: 5, tokens: 1000}"]
    done = command(*args, "train.steps=15", "optim.lr=0.01", "--json")
    assert done.status == 0, done.err
    return folder / "run", json.loads(done.out), done.err


def test_each_source_equals_eval_on_its_file_and_the_pooled_figure_on_all(forgetful, files):
    run, result, _ = forgetful
    alone = [succeed("eval", run, "--data", file) for file in files]
    assert flatten(result["valid"]["sources"]) == close(dict(zip(NAMES, alone, strict=True)))
    joined = write("joined.txt", [*stories(150, 1), *sums(8, 1)])
    pooled = succeed("eval", run, "--data", joined)
    assert {key: result["valid"][key] for key in pooled} == close(pooled)
    assert "sources" not in pooled and validations(run)[-1]["sources"] == result["valid"]["sources"]

    both = ["eval", run, "--data", files[0], "--data", files[1]]
    assert flatten(succeed(*both)) == close(result["valid"])
    header, first, *_ = command(*both).out.splitlines()
    row = dict(zip(header.split(), first.split(), strict=True))
    assert (row["source"], row["loss"]) == (NAMES[0], f"{alone[0]['loss']:.4f}")


def test_the_subset_has_all_of_a_small_source_and_weighs_each_by_size(forgetful, trained, files):
    run, result, _ = forgetful
    lines, full = validations(run), result["valid"]["sources"]
    assert [line["step"] for line in lines] == [0, 5, 10, 15]
    large, small = (lines[0]["sources"][name] for name in NAMES)
    assert small == close(succeed("eval", trained, "--data", files[1]))
    assert small["tokens"] < large["tokens"] < 1000 < full[NAMES[0]]["tokens"]
    share = small["tokens"] / result["valid"]["tokens"]
    expected = share * small["loss"] + (1 - share) * large["loss"]
    assert lines[0]["valid_loss"] == pytest.approx(expected, rel=0.05)


def test_forgetting_shows_against_step_0_on_the_same_examples(forgetful):
    run, result, messages = forgetful
    first, *_, last = validations(run)
    baseline = result["baseline"]
    assert (baseline["step"], baseline["after"]) == (0, last["subset"])
    assert baseline["before"]["sources"] == first["sources"]
    before, after = (baseline[when]["sources"] for when in ("before", "after"))
    assert [x["tokens"] for x in before.values()] == [x["tokens"] for x in after.values()]
    forgotten, learned = (after[name]["loss"] / before[name]["loss"] - 1 for name in NAMES)
    assert learned < 0 < forgotten
    assert f"(loss {forgotten:+.1%} since step 0)" in messages


class Crash(pretrainer.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, step, metrics):
        if step == self.step:
            raise RuntimeError("killed")


def test_every_validation_is_logged_once_however_the_run_is_killed(corpus, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    mixture = f"[{corpus}, {{path: {write('sums.txt', sums(300))}, name: sums}}]"
    keys = ["train.steps=4", "validation.every=2", "checkpoint.every=2"]
    fit(mixture, "straight", *keys)
    keys.append("log.tensorboard=true")
    # Event files of one second are read in the order of their numbers as text, 10 before 9.
    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer._global_uid._value", 1000)
    for step in (1, 1, 3):  # twice before the first checkpoint, and once after it
        with pytest.raises(RuntimeError, match="killed"):
            fit(mixture, "killed", *keys, callbacks=[Crash(step)])
    for _ in range(2):
        fit(mixture, "killed", *keys)
    assert list(map(untimed, lines_of("killed"))) == list(map(untimed, lines_of("straight")))
    expected = [(x["step"], x["sources"]["sums"]["loss"]) for x in validations("straight")]
    assert [step for step, _ in expected] == [0, 2, 4]
    assert list(validations("straight")[0]["sources"]) == ["stories.txt", "sums"]
    logged = events.EventAccumulator("killed/tensorboard").Reload().Scalars("valid/sums/loss")
    assert {x.step: x.value for x in logged} == pytest.approx(dict(expected)) and len(logged) == 3


def test_one_source_chooses_the_best_step_and_step_0_is_no_candidate(trained, files):
    args = continue_args(trained, write("sums.txt", sums(300)), "run", "optim.lr=0.01")
    args += [f"data.valid=[{{path: {files[0]}, name: en}}, {files[1]}]", "train.steps=30"]
    args += ["validation={every: 3, patience: 2, tokens: 500}", "checkpoint.keep_best=true"]
    for metric, hint in [("fr.loss", "sources.en.loss"), ("en.los", "Did you mean loss?")]:
        assert hint in refused(*args, f"validation.metric=sources.{metric}")
        assert not Path("run").exists()
    result = succeed(*args, "validation.metric=sources.en.loss")
    losses = [x.get("subset", x)["sources"]["en"]["loss"] for x in validations("run")]
    assert losses == sorted(losses)  # it only forgets, so step 0 has the lowest loss
    assert (result["best_step"], result["step"]) == (3, 9)
    assert result["baseline"]["after"]["sources"]["en"]["loss"] == losses[1]


def test_without_an_interval_only_the_end_is_validated(corpus):
    fit(corpus, "run", "train.steps=2", "validation={every: null, tokens: 10}")
    (line,) = validations("run")
    assert line["step"] == 2 and not line.keys() & {"sources", "subset"}


@pytest.mark.parametrize(
    "layout", thorough("{processes: 3, shard: true}", "{processes: 2, pipeline: 2}")
)
def test_the_sources_do_not_depend_on_the_layout(corpus, files, layout):
    keys = [f"data.valid=[{files[0]}, {files[1]}]", "train.steps=2", "train.batch_size=6"]
    keys.append("validation={every: 1, tokens: 100}")
    fit(corpus, "alone", *keys)
    train(corpus, "run", *keys, f"parallel={layout}")
    for line, expected in zip(validations("run"), validations("alone"), strict=True):
        # Rounding may change which of two nearly tied tokens is predicted, and so the accuracy.
        expected = {key: x for key, x in flatten(expected).items() if not key.endswith("acc")}
        assert {key: flatten(line)[key] for key in expected} == close(expected, rel=1e-3)


@pytest.mark.parametrize("objective", thorough("mlm", "t5", "dpo", "clip", "s2t"))
def test_other_objectives_score_each_source_as_eval_does(objective):
    corpus, *held_out = (corpus_for(objective, 30, seed) for seed in range(3))
    keys = [f"objective={objective}", f"data.valid=[{held_out[0]}, {held_out[1]}]", "train.steps=2"]
    if objective == "dpo":
        keys.append("data.seq_len=64")
    sources = succeed(*train_args(corpus, "run", *keys))["valid"]["sources"]
    for scores, file in zip(sources.values(), held_out, strict=True):
        assert scores == close(succeed("eval", "run", "--data", file), abs=1e-5)
        assert math.isfinite(scores["loss"])
