"""Tests `pretrainer sweep`: its result, its refusals, and what its trials share."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import pretrainer
from pretrainer.objectives.config import OBJECTIVES, TASKS
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.resolve import resolve_run
from pretrainer.training.run_dir.previous import PreviousRun
from pretrainer.training.sweep.checks import _foreseen_metrics
from pretrainer.training.sweep.shared_data import share_tokenizers

from support import (
    assert_same_run,
    command,
    corpus_for,
    refused,
    stories,
    succeed,
    thorough,
    tiny,
    train,
)
from task_files import task_file

pytestmark = pytest.mark.integration
RATES = "optim.lr=[0.0001, 1e30, 0.02]"


def sweep_args(corpus, out, *extra):
    return ["sweep", f"data.train={corpus}", f"out={out}", *tiny("train.steps=8", *extra)]


def write_stories(name, seed):
    Path(name).write_text("\n".join(stories(60, seed)) + "\n", encoding="utf-8")
    return name


def tokenizer_of(row):
    return Path(row["out"], "model", "tokenizer.json").read_bytes()


def modified(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def swept(corpus, tmp_path_factory):
    """A finished sweep's folder and result. Its second trial diverges."""
    out = tmp_path_factory.mktemp("swept") / "grid"
    return out, succeed(*sweep_args(corpus, out, "engine.trials=2"), "--grid", RATES)


def test_a_trial_is_the_run_that_train_makes_and_the_folder_is_the_best(swept, corpus):
    out, result = swept
    alone = train(corpus, "alone", "train.steps=8", "optim.lr=0.02")
    assert_same_run(out / "optim.lr=0.02", Path("alone"))
    slow, _, fast = result["trials"]
    assert result["best"] == fast and fast["loss"] == alone["valid"]["loss"] < slow["loss"]
    assert result["settings"] == {"optim.lr": "0.02"} and result["finished"]
    scores = [pretrainer.evaluate(model, corpus) for model in (out, "alone")]
    assert scores[0]["loss"] == scores[1]["loss"]


def test_a_failed_trial_is_reported_and_logged(swept):
    out, result = swept
    assert [row["status"] for row in result["trials"]] == ["finished", "failed", "finished"]
    assert "diverged" in result["trials"][1]["error"]
    assert "Error: Training diverged" in (out / "logs" / "optim.lr=1e30.log").read_text()
    assert "step 8/8" in (out / "logs" / "optim.lr=0.02.log").read_text()


def test_a_moved_sweep_keeps_its_finished_trials_and_takes_more(swept, corpus):
    shutil.copytree(swept[0], "moved")
    before = modified("moved/optim.lr=0.02")
    args = sweep_args(corpus, "moved")
    done = command(*args, "--grid", "optim.lr=[2e-2, 0.005]")  # 2e-2 is the same trial
    assert done.status == 0 and "1 of 2 trials finished earlier" in done.err
    header, first, second = done.out.splitlines()[:3]
    assert header.split()[:2] == ["optim.lr", "loss"] and second.startswith("0.005")
    assert first.split()[1] == f"{swept[1]['best']['loss']:.4f}" and first.endswith("best")
    assert modified("moved/optim.lr=0.02") == before

    before = modified("moved")
    message = refused(*args, "optim.warmup=0.3", "--grid", "optim.lr=[0.5]")
    assert "optim.warmup was auto and is 0.3" in message
    other = f"data.train={write_stories('other.txt', 1)}"
    assert "has changed" in refused(*args, other, "--grid", "optim.lr=[0.02]")
    assert {x for x, time in modified("moved").items() if before.get(x) != time} <= {
        Path("moved/.lock"),
        Path("moved/optim.lr=0.02/.lock"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--grid: name the values"),
        (["--grid", "optim.lr=0.1"], "give optim.lr a list"),
        (["--grid", "optim.lr=[]"], "give optim.lr a list"),
        (["--grid", "optim.lr=[0.1,", "0.2]"], "is not closed. Put quotes around it"),
        (["--grid", RATES, "train.seed=[1,2]"], "write --grid 'train.seed=[1,2]'"),
        (["--grid", RATES, "validation.metric=perplexty"], "Did you mean perplexity?"),
        (["--grid", RATES, "validation.metric=sources.a.loss"], "several validation sources"),
        (["--grid", "optim.rl=[1]"], "optim.rl: unknown key"),
        (["--grid", "optim.lr=[0.1, fast]"], "optim.lr: expected"),
        (["--grid", "optim.lr=[0.1, 1e-1]"], "have the same config"),
        (["--grid", "optim.lr=[1]", "--grid", "optim.lr=[2]"], "optim.lr is given twice"),
        (["--grid", "out=[a, b]"], "out is the same for the whole sweep"),
        (["--grid", "data.seq_len=[32, 99999]"], "(In the trial data.seq_len=99999.)"),
        (["--grid", "model.path=[nowhere/a/b, c/d/e]"], "model.path: "),
        (["--grid", "validation.metric=[loss, acc]"], "validation.metric: "),
        (["--grid", "data.skip_records=[0, 100]"], "validated on different data"),
        (["--grid", RATES, "hub={repo: a/b, every_save: true}"], "hub.every_save: "),
    ],
)
def test_a_grid_that_makes_no_sense_is_refused_and_nothing_is_written(corpus, arguments, message):
    assert message in refused(*sweep_args(corpus, "grid"), *arguments)
    assert not Path("grid").exists()


def test_the_exit_status_says_why_every_trial_failed(corpus):
    args = sweep_args(corpus, "grid")
    done = command(*args, "--grid", "optim.lr=[1e30]", "--json")
    result = json.loads(done.out)
    assert done.status == 1 and result["best"] is None and "diverged" in result["error"]
    assert [row["status"] for row in result["trials"]] == ["failed"]
    assert "has not named a best trial" in refused("generate", "grid", "The")
    # Nothing was saved, so the folder takes another config.
    done = command(*args, "optim.warmup=0.2", "validation.metric=los", "--grid", "optim.lr=[0.1]")
    assert done.status == 2 and "Did you mean loss?" in done.err
    assert not Path("grid/optim.lr=0.1").exists()


@pytest.mark.parametrize("objective", ["lm", *thorough("bert", "t5", "dpo", "vit", "s2t")])
def test_the_checks_foresee_the_metrics_that_a_run_reports(objective):
    keys = [f"objective={objective}", f"data.train={corpus_for(objective)}", *tiny("train.steps=2")]
    valid = pretrainer.train(None, *keys, "out=run")["valid"]
    config = load_config(None, [*keys, "out=other"])
    previous = PreviousRun(None, 0, Path("other"))
    data = load_run_data(config, previous, SINGLE_PROCESS)
    made = resolve_run(config, data, previous, SINGLE_PROCESS)[1].objective
    foreseen = _foreseen_metrics(made, "loss", data.validation_sources(made))
    assert set(foreseen) == {name for name, x in valid.items() if isinstance(x, float)}


@pytest.mark.parametrize("key", ["data.train=b.txt", "model.vocab_size=280"])
def test_trials_share_a_tokenizer_although_each_would_train_its_own(key):
    Path("b.txt").write_text("\n".join(x[::-1] for x in stories(60)) + "\n", encoding="utf-8")
    base = load_config(None, [f"data.train={write_stories('a.txt', 1)}"])
    configs = {"base": base, "other": load_config(base, [key])}

    def tokenizers(configs):
        return {prepare_data(config).processor.fingerprints for config in configs.values()}

    assert len(tokenizers(configs)) == 2
    assert len(tokenizers(share_tokenizers(configs, Path("tokenizers")))) == 1


def test_other_vocabularies_are_ranked_by_bits_per_byte(corpus):
    args = sweep_args(corpus, "grid", "train.steps=1", "optim.lr=1e-6", "checkpoint.export=false")
    result = succeed(*args, "--grid", "tokenizer.vocab_size=[260, 400]")
    small, large = (row["valid"] for row in result["trials"])
    assert small["loss"] < large["loss"] and small["bits_per_byte"] > large["bits_per_byte"]
    assert result["metric"] == "bits_per_byte" and result["best"] == result["trials"][1]


def test_losses_that_measure_different_things_name_no_best(corpus):
    args = sweep_args(corpus, "grid", "objective=mlm", "train.steps=1", "checkpoint.export=false")
    done = command(*args, "--grid", "objective.mask_rate=[0.15, 0.4]", "--json")
    result = json.loads(done.out)
    assert done.status == 0 and result["finished"] and result["best"] is None
    assert done.err.index("differ in objective.mask_rate") < done.err.index("Training 2 trials")


def test_a_programs_own_callbacks_see_every_trial(corpus):
    class Recorder(pretrainer.Callback):
        def on_start(self, run):
            if run.config.optim.lr > 0.05:
                raise ValueError("too fast")
            seen.append(run.config.optim.lr)

    seen = []
    overrides = sweep_args(corpus, "grid", "train.steps=1", "checkpoint.export=false")[1:]
    grid = {"optim.lr": np.array([0.1, 0.01, 0.02])}
    result = pretrainer.sweep(*overrides, grid=grid, callbacks=[Recorder()])
    assert seen == [0.01, 0.02] and "ValueError: too fast" in result["trials"][0]["error"]
    assert "Traceback" in Path("grid/logs/optim.lr=0.1.log").read_text()
    with pytest.raises(pretrainer.UserError, match=r"engine\.trials .* cannot be pickled"):
        pretrainer.sweep(*overrides, "engine.trials=2", grid=grid, callbacks=[Recorder()])


def test_a_sweep_inside_its_corpus_is_not_taken_for_data(swept):
    shutil.copytree(swept[0], "books/grid")
    write_stories("books/a.txt", 0)
    assert succeed("prepare", "data.train=books", *tiny())["train"][0]["files"] == 1


def test_a_trial_of_the_last_release_resumes_under_its_old_name(corpus):
    old = Path("grid/optim.betas=%5B%270.9%27%2C%20%270.99%27%5D")
    keys = ["train.steps=8", "optim.betas=[0.9, 0.99]", "data.version=1", "checkpoint.export=false"]
    train(corpus, old, *keys, "train.stop_at=3")
    args = sweep_args(corpus, "grid", "checkpoint.export=false")
    result = succeed(*args, "--grid", "optim.betas=[[0.9, 0.99]]")
    assert result["best"]["run"] == old.name and result["resumed_from"] == 3


@pytest.mark.thorough
def test_lists_and_sections_are_values_too():
    first, second = write_stories("a.txt", 1), write_stories("b.txt", 2)
    stages = "stages=[null, [{until: 0.5, weights: [1, 0]}, {weights: [0, 1]}]]"
    optimizers = "optim=[{name: adamw, lr: 0.003}, {name: muon}]"
    args = sweep_args(f"[{first}, {second}]", "grid", "validation.metric=sources.b.txt.loss")
    result = succeed(*args, "--grid", stages, "--grid", optimizers)
    scores = [row["valid"]["sources"]["b.txt"]["loss"] for row in result["trials"]]
    assert len(set(scores)) == 4 and result["best"]["sources.b.txt.loss"] == min(scores)


@pytest.mark.thorough
def test_corpora_are_compared_on_one_validation_set():
    first, second, valid = (write_stories(f"{x}.txt", seed) for seed, x in enumerate("abc"))
    args = ["sweep", "out=grid", *tiny("train.steps=2"), f"--grid=data.train=[{first}, {second}]"]
    assert "data.valid: " in refused(*args)
    trials = succeed(*args, f"data.valid={valid}")["trials"]
    assert tokenizer_of(trials[0]) == tokenizer_of(trials[1])


@pytest.mark.thorough
def test_a_grid_is_cross_validated():
    data = f"data.train={task_file('classifier', count=48)}"
    args = ["finetune", "classifier", data, "data.folds=2", "out=grid", *tiny("train.steps=12")]
    result = succeed(*args, "--grid", "optim.lr=[1e-9, 0.01]")
    assert result["valid"]["acc"] == pytest.approx(np.mean([x["acc"] for x in result["folds"]]))
    assert result["valid"]["acc"] == max(row["acc"] for row in result["trials"])
    assert len(np.load(result["features"])) == 48
    rows = [{"text": "a tide"}]
    assert pretrainer.predict("grid", rows) == pretrainer.predict(result["model"], rows)
    assert "hub.repo: " in refused(*args, "out=other", "hub.repo=acme/model")


@pytest.mark.thorough
def test_only_the_best_trial_is_uploaded(hub, corpus):
    hub.folder.mkdir()
    hub.private = True
    result = hub.run(*sweep_args(corpus, "grid", "hub.repo=acme/model"), "--grid", RATES)
    uploads = [x["added"]["model.safetensors"] for x in hub.commits if x["added"]]
    assert uploads == [Path(result["model"], "model.safetensors").read_bytes()] and result["url"]


@pytest.mark.parametrize(
    ("objective", "keys"),
    [
        ("sft", ""),
        *thorough(
            *(
                (x, "")
                for x in OBJECTIVES.names()
                if x not in (*TASKS, "sft", "tokenized", "distill")
            ),
            *(("lm", f"tokenizer.kind={x}") for x in ("wordpiece", "unigram", "char", "space")),
            ("mlm", "tokenizer.kind=bert tokenizer.lowercase=false"),
            ("mlm", "tokenizer.special_tokens.unk=!"),
            ("mt", "target_tokenizer.vocab_size=300"),
            ("lm", "model.family=qwen2"),
        ),
    ],
)
def test_the_shared_tokenizer_is_the_one_that_a_run_would_train(objective, keys):
    overrides = [f"data.train={corpus_for(objective)}", f"objective={objective}", *keys.split()]
    if objective in ("beit", "dalle"):
        overrides.append("image_tokenizer.steps=1")
    config = load_config(None, tiny(*overrides))
    shared = share_tokenizers({"": config}, Path("tokenizers"))[""]
    own = prepare_data(config).processor
    assert prepare_data(shared).processor.files == own.files
    assert os.path.isdir("tokenizers") == bool(own.tokenizer)
