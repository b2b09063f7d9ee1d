"""Tests that a branch goes on from its parent's exact state, and then follows its own settings."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pretrainer
from pretrainer.checkpoint import copy
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.training import build, finish

from forked import forked_command, signal_before_call
from freeze_formats import FROZEN
from support import (
    assert_same_run,
    command,
    corpus_for,
    losses,
    refused,
    step_lines,
    stories,
    succeed,
    thorough,
    train,
    train_args,
    untimed,
)

pytestmark = pytest.mark.integration

RUN = ["train.steps=12", "model.dropout=0.1", "checkpoint.keep_every=4", "optim.lr=0.01"]
QUICK = ["checkpoint.export=false", "validation.every=null"]


@pytest.fixture(scope="module")
def parent(corpus, tmp_path_factory):
    """A finished run with the checkpoints of steps 4, 8 and 12. Tests must not change it."""
    out = tmp_path_factory.mktemp("parent") / "run"
    train(corpus, out, *RUN, "checkpoint.keep=1", "checkpoint.every=3", "validation.every=3")
    return out


@pytest.fixture
def batches(monkeypatch):
    """The inputs that were last loaded for each step."""
    loaded, load = {}, BatchSampler.load

    def recording(self, step, *args):
        micro_batches = load(self, step, *args)
        loaded[step] = [tuple(row) for x in micro_batches for row in x["inputs"].tolist()]
        return micro_batches

    monkeypatch.setattr(BatchSampler, "load", recording)
    return loaded


def at(run, step):
    return Path(run, "checkpoints", f"step-{step}")


def snapshot(folder):
    """Return all that could show a write or a new link to a folder's files."""
    stats = {path: path.stat() for path in (folder, *folder.rglob("*"))}
    return {path: (x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats.items()}


def log(run):
    return [untimed(json.loads(x)) for x in Path(run, "metrics.jsonl").read_text().splitlines()]


def lrs(run):
    return [line["lr"] for line in step_lines(Path(run))]


def manifest(run):
    return json.loads(Path(run, "run.json").read_text())


def other_corpus(name="other.txt"):
    Path(name).write_text("\n".join(x.upper() for x in stories(60, seed=5)), encoding="utf-8")
    return name


def test_with_no_change_a_branch_equals_its_parent_and_leaves_it_untouched(parent):
    before = snapshot(parent)
    result = succeed("branch", at(parent, 4), "b")
    assert snapshot(parent) == before
    assert (result["resumed_from"], result["parent"]) == (4, {"run": str(parent), "step": 4})
    assert_same_run(Path("b"), parent)
    assert log("b") == log(parent)
    optimizers = (load_file(at(x, 12) / "optimizer.safetensors") for x in ("b", parent))
    torch.testing.assert_close(*optimizers, rtol=0, atol=0)
    states = (json.loads((at(x, 12) / "state.json").read_text()) for x in ("b", parent))
    assert untimed(next(states)) == untimed(next(states))
    assert manifest("b")["id"] != manifest(parent)["id"]  # which is also the id of the W&B run
    assert "| Branched from | run, step 4 |" in Path("b/model/README.md").read_text()
    assert not list(Path("b").glob(".partial*"))


def test_a_cooldown_resumes_without_its_parent_and_can_be_branched_again(parent):
    shutil.copytree(parent, "moved")
    shutil.rmtree(at("moved", 12))
    succeed("branch", "moved", "whole", "--cooldown", 4, *QUICK)
    assert lrs("whole") == pytest.approx([*lrs(parent)[:8], *np.linspace(lrs(parent)[7], 0, 5)[:4]])

    args = ["branch", "moved", "b", "--cooldown", 4, *QUICK]
    succeed(*args, "train.stop_at=9")
    shutil.rmtree("moved")
    assert succeed(*args, "train.stop_at=10")["resumed_from"] == 9
    assert succeed("train", "b")["resumed_from"] == 10
    succeed("branch", at("b", 8), "again")
    assert log("b") == log("whole") == log("again")
    assert [x["step"] for x in manifest("again")["ancestors"]] == [8, 8]

    assert "optim.lr was 0.01 and is 0.1" in refused(*args, "optim.lr=0.1")
    assert "skips no steps" in refused(*args, "--skip", "9-10")
    assert "mvoed does not exist" in refused("branch", "mvoed", *args[2:])
    assert "another run or step" in refused("branch", at(parent, 4), *args[2:])


def test_skipped_steps_lose_their_batches_and_a_new_learning_rate_applies(parent, batches):
    succeed("branch", at(parent, 4), "plain", "train.steps=15", *QUICK)
    plain = dict(batches)
    pretrainer.branch(at(parent, 4), "b", "optim.lr=0.005", *QUICK, skip=[(6, 7), (10, 10)])
    assert [batches[x] for x in range(5, 13)] == [plain[x] for x in (5, 8, 9, 11, 12, 13, 14, 15)]
    assert lrs("b")[4:] == [lr / 2 for lr in lrs(parent)[4:]]


def test_in_a_new_mixture_a_known_corpus_goes_on_where_it_stopped(parent, corpus, batches):
    succeed("branch", at(parent, 4), "plain", *QUICK)
    ahead = [row for step in range(5, 13) for row in batches[step]]
    mixture = f"data.train=[{{path: {other_corpus()}, weight: 1}}, {{path: {corpus}, weight: 1}}]"
    Path("valid.txt").write_text("A text that neither corpus has.\n" * 9, encoding="utf-8")
    changes = [mixture, "data.valid=valid.txt", "train.batch_size=6", "train.tokens=1280"]
    result = succeed("branch", at(parent, 4), "b", *changes, "checkpoint.export=false")
    assert (result["step"], result["tokens"]) == (8, 4 * 128 + 4 * 192)
    assert {row for step in range(5, 9) for row in batches[step]} & set(ahead) == set(ahead[:12])
    assert "sources" not in result["valid"]  # only data.valid is scored

    # Dropped for a while, the corpus comes back at the same place.
    dropped = command("branch", "b", "c", "data.train=other.txt", "train.steps=10", *QUICK)
    assert dropped.status == 0 and "no longer in data.train: 100.0% of the tokens" in dropped.err
    assert not set(batches[9] + batches[10]) & set(ahead)
    succeed("branch", "c", "d", f"data.train={corpus}", "train.steps=11", *QUICK)
    assert set(batches[11]) == set(ahead[12:18])


def test_an_extended_run_does_not_jump_and_resumes_and_branches_exactly(parent):
    shutil.copytree(parent, "long")
    succeed("train", "long", "train.extend=true", "train.steps=20", "train.stop_at=14", *QUICK)
    succeed("train", "long")
    assert lrs("long")[:13] == pytest.approx([*lrs(parent), lrs(parent)[-1]])
    assert max(lrs("long")[12:]) > 2 * lrs(parent)[-1]
    succeed("branch", at("long", 8), "b")  # whose own run.json knows of only 12 steps
    assert losses(Path("b")) == losses(Path("long")) and lrs("b") == lrs("long")


@pytest.mark.parametrize(
    "args, message",
    [
        (["train.steps=3"], "For 3 more steps, write train.steps=7."),
        (["train.tokens=100"], "write train.tokens=612."),
        (["train.epochs=0.01"], "train.epochs: "),
        (["model.layers=3"], "model.layers was 2 and is 3"),
        (["optim.name=adamw"], "optim.name was muon and is adamw"),
        (["tokenizer.vocab_size=400"], "tokenizer.vocab_size was"),
        (["objective=mlm"], "objective.name was lm"),
        (["train.seed=1"], "train.seed was 0"),
        (["data.version=1"], "data.version was 2"),
        (["train.precision=fp16"], "train.precision: "),
        (["optim.schedule=cosine", "optim.decay=0.2"], "optim.decay: cosine has no use"),
        (["optim.warmup=0.9"], "optim.warmup: "),
        (["stages=[{until: 0.2}, {batch_size: 2}]"], "stages[0].until: "),
        (["--skip", "4-6"], "already trained on step 4"),
        (["--skip", "13-20"], "ends at step 12"),
        (["--skip", "7-5"], "--skip: expected"),
        (["--skip", "5-7", "--skip", "7-8"], "two ranges have step 7"),
        (["--cooldown", "0"], "--cooldown: expected"),
        (["--cooldown", "2", "train.steps=9"], "train.steps: --cooldown"),
        (["out=elsewhere"], "out: "),
    ],
)
def test_a_branch_that_makes_no_sense_is_refused_by_key_and_writes_nothing(parent, args, message):
    assert message in refused("branch", at(parent, 4), "b", *args)
    assert not os.listdir()


@pytest.mark.parametrize(
    "change, key",
    [
        ("data.train=missing.txt", "data.train"),
        ("data.valid=missing.txt", "data.valid"),
        ("validation.tasks={name: qa, data: missing.json}", "validation.tasks.0.data"),
        ("stages=[{weights: [1, 2]}]", "stages[0].weights"),
        ("data.seq_len=16", "data.seq_len"),
    ],
)
def test_a_mistake_in_the_data_is_refused_before_the_checkpoint_is_copied(parent, change, key):
    result = command("branch", at(parent, 4), "b", change)
    assert result.status == 2 and result.err.startswith(f"Error: {key}: ")
    assert not os.listdir()


def test_what_cannot_be_branched_from_or_into_is_refused(parent, corpus):
    before = snapshot(parent)
    assert "such as train.steps=24" in refused("branch", parent, "b")
    assert "step-4, step-8, step-12" in refused("branch", at(parent, 6), "b")
    message = refused("branch", parent / "model", "b")
    assert "step-4, step-8, step-12" in message and "model.path=" in message
    shutil.copytree(at(parent, 4), "weights", ignore=shutil.ignore_patterns("optimizer*"))
    assert "holds only weights" in refused("branch", "weights", "b")
    assert "is the parent" in refused("branch", at(parent, 4), parent)
    Path("link").symlink_to(parent)
    assert "inside the parent" in refused("branch", at(parent, 4), "link/b")
    assert snapshot(parent) == before and not Path("b").exists()

    shutil.copytree(parent, "copy")
    assert "not a branch" in refused("branch", at(parent, 4), "copy")
    assert "pretrainer branch copy" in refused("train", "copy", "optim.lr=0.1")
    assert "pretrainer branch" not in refused("train", "copy", "model.layers=3")


def test_a_damaged_or_pruned_checkpoint_gives_way_to_another_unless_it_was_named(
    parent, monkeypatch
):
    shutil.copytree(parent, "live")
    file = at("live", 12) / "optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert "is damaged" in refused("branch", at("live", 12), "b", "--cooldown", 1)
    fetch = copy._fetch

    def prune_first(source, *args):
        if "step-8" in source.parts:
            shutil.rmtree(at("live", 8), ignore_errors=True)
        return fetch(source, *args)

    monkeypatch.setattr(copy, "_fetch", prune_first)
    result = succeed("branch", "live", "b", "--cooldown", 1, *QUICK)
    assert (result["resumed_from"], result["steps"]) == (4, 5)


MOMENTS = [
    ("pretrainer.training.branch.start:BranchStart", "commit", 1),
    ("pretrainer.training.branch.start:BranchStart", "plan", 1),
    ("pretrainer.training.run_dir.directory:RunDir", "write", 2),
    ("pretrainer.training.trainer:Trainer", "train_step", 2),
]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.thorough
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_branch_resumes(parent, moment):
    changes = ["--cooldown", "4", "--skip", "6-7"]
    succeed("branch", at(parent, 4), "whole", *changes)
    shutil.copytree(parent, "source")
    args = ["branch", str(at("source", 4)), "b", *changes]
    assert forked_command(args, partial(signal_before_call, *moment, signal.SIGKILL)).status == -9
    if at("b", 4).exists():
        shutil.rmtree("source")
    if Path("b/run.json").exists():
        shutil.copytree("b", "by-train")
        succeed("train", "by-train")
        assert_same_run(Path("by-train"), Path("whole"))
    succeed(*args)
    assert_same_run(Path("b"), Path("whole"))
    assert log("b") == log("whole") and not list(Path("b").glob(".partial*"))


@pytest.mark.thorough
def test_a_branch_runs_on_other_ranks_and_comes_back(corpus):
    train(corpus, "a", "train.steps=9", "checkpoint.keep_every=3")
    succeed("branch", at("a", 3), "b", "parallel.processes=2", "parallel.shard=true")
    succeed("branch", at("b", 6), "c", "parallel.processes=1", "parallel.shard=auto")
    for run in ("b", "c"):
        assert losses(Path(run)) == pytest.approx(losses(Path("a")), rel=1e-4)
    assert "missing.txt" in refused("branch", at("b", 3), "d", "data.train=missing.txt")
    assert not Path("d").exists()


@pytest.mark.thorough
def test_frozen_weights_travel_between_a_disk_and_an_object_store(parent, corpus, s3):
    lora = [f"model.path={parent}", f"data.train={corpus}", "model.lora.rank=2", "train.steps=6"]
    succeed("train", *lora, "out=a", "checkpoint.keep_every=2", "train.batch_size=2")
    assert "missing" in refused("branch", at("a", 2), "s3://bucket/b", "data.train=missing.txt")
    assert not [name for name in s3.find("bucket") if ".lease" not in name]
    succeed("branch", at("a", 2), "s3://bucket/b", "train.stop_at=4")
    succeed("branch", "s3://bucket/b", "s3://bucket/c", "train.stop_at=5")
    assert "inside the parent" in refused("branch", "s3://bucket/b", "s3://bucket/b/c")
    s3.rm("bucket/b", recursive=True)
    assert succeed("branch", "s3://bucket/b", "s3://bucket/c", "train.stop_at=5")["step"] == 5
    succeed("branch", "s3://bucket/c/checkpoints/step-4", "d")
    assert_same_run(Path("d"), Path("a"))
    assert not [name for name in s3.find("bucket") if ".partial" in name]


@pytest.mark.thorough
def test_the_best_step_is_inherited_only_without_a_change(corpus):
    other_corpus("valid.txt")  # on which training makes the loss worse
    best = ["checkpoint.keep_best=true", "validation.every=2", "data.valid=valid.txt"]
    first = train(corpus, "a", "train.steps=12", "checkpoint.keep_every=4", "optim.lr=0.03", *best)
    assert 0 < first["best_step"] < 8
    assert succeed("branch", at("a", 8), "same")["best_step"] == first["best_step"]
    assert_same_run(Path("same"), Path("a"))
    assert succeed("branch", at("a", 8), "other", "optim.lr=0.001")["best_step"] >= 8


@pytest.mark.thorough
def test_python_objects_come_along_but_the_hub_repository_does_not(empty_cache, monkeypatch):
    repos = []  # these two are all that would reach the Hub
    monkeypatch.setattr(build, "require_writable_repo", lambda hub, resumed: repos.append(hub.repo))
    monkeypatch.setattr(finish, "push_model", lambda hub, run_dir: repos.append(hub.repo))
    settings = {"data.train": stories(120), "hub.repo": "me/parent", "train.stop_at": 2}
    pretrainer.train(settings, *train_args("", "a", "train.steps=4")[2:])
    shutil.rmtree(empty_cache)
    assert "hub.repo: " in refused("branch", "a", "b", "hub.repo=me/parent")
    pretrainer.branch("a", "b", {"train.stop_at": 3})
    shutil.rmtree("a")
    shutil.rmtree(empty_cache)
    assert succeed("train", "b")["finished"]
    assert repos == ["me/parent", None, None, None]


def test_a_cooldown_stays_in_its_stage_even_from_the_last_step_of_it(corpus):
    stages = "stages=[{until: 0.25, batch_size: 1}, {until: 0.5, batch_size: 2}, {}]"
    train(corpus, "a", stages, "train.steps=8", "train.stop_at=4", *QUICK)
    succeed("branch", "a", "b", "--cooldown", 2)
    assert [line["stage"] for line in step_lines(Path("b"))] == [0, 0, 1, 1, 1, 1]
    message = refused(*train_args(corpus, "b"))
    assert "; and more. It is a branch, which `pretrainer train b` resumes." in message
    # A new phase would empty the window that spikes are judged by.
    assert [phase["start"] for phase in manifest("b")["timeline"]["phases"]] == [1, 3]


@pytest.mark.thorough
def test_a_staged_parent_is_cooled_down_restaged_or_given_one_mixture(corpus):
    mixture = f"data.train=[{corpus}, {other_corpus()}]"
    stages = "stages=[{until: 0.25, weights: [1, 0], seq_len: 16}, {until: 0.5, batch_size: 2}, {}]"
    train(corpus, "a", mixture, stages, "train.steps=16", "checkpoint.keep_every=3")
    succeed("branch", at("a", 3), "same")
    assert_same_run(Path("same"), Path("a"))

    def sizes(out, checkpoint, *changes):
        start = succeed("branch", checkpoint, out, *changes, *QUICK)["resumed_from"]
        assert succeed("branch", checkpoint, out, *changes, *QUICK)["finished"]
        assert succeed("train", out)["finished"]
        return np.diff([line["tokens"] for line in step_lines(Path(out))])[start - 1 :].tolist()

    first, second, third = np.diff([x["tokens"] for x in step_lines(Path("a"))])[[1, 5, 9]]
    assert sizes("cool", at("a", 6), "--cooldown", 4) == [second] * 4
    assert sizes("edge", at("cool", 9), "--cooldown", 2) == [second] * 2
    assert sizes("longer", "cool", "train.steps=12") == [second] * 2
    assert sizes("long", at("a", 6), "train.steps=20") == [second] * 4 + [third] * 10
    restaged = ["stages=[{until: 0.75, seq_len: 16, batch_size: 3}, {batch_size: 1}]"]
    assert sizes("new", at("a", 9), *restaged) == [48] * 3 + [32] * 4
    assert sizes("newer", at("new", 9), "train.steps=20") == [48] * 6 + [32] * 5
    one = ["data.train=other.txt", "train.batch_size=1", "data.seq_len=32", "train.steps=8"]
    assert sizes("one", at("a", 3), *one) == [32] * 5
    assert sizes("none", at("a", 3), "stages=null", "train.steps=6") == [third] * 3
    assert sizes("paused", at("a", 9), "stages=[{weights: [0, 1]}]") == [third] * 7
    assert first != third and len(log("paused")[-1]["sources"]) == 2


@pytest.mark.parametrize(
    "release, run", [("0.2.0", "run"), *thorough(("0.1.0", "run"), ("0.2.0", "downloaded"))]
)
def test_a_released_run_is_branched_on_its_own_data_order(release, run):
    shutil.copytree(FROZEN / release, ".", dirs_exist_ok=True)
    commands = json.loads(Path("expected.json").read_text())["commands"]
    recorded = next(x for line, x in commands[run].items() if line.endswith(f"out={run}"))
    data = ["data.train=sources/story.txt"]
    if run == "downloaded":
        data.append("data.valid={path: sources/pairs.tsv, format: text}")
    succeed("branch", run, "b", *data, *QUICK)
    assert losses(Path("b")) == pytest.approx(recorded["losses"], rel=1e-4)
    # The run's own path to its corpus is gone. Alone in the mixture, the corpus keeps its order.
    mixture = [f"data.train=[{other_corpus()}, sources/story.txt]", "stages=[{weights: [0, 1]}]"]
    succeed("branch", run, "cool", *data[1:], *mixture, "--cooldown", 2, *QUICK)
    assert losses(Path("cool"))[:4] == losses(Path("b"))[:4]


@pytest.mark.thorough
def test_a_task_is_branched_with_new_data_and_dpo_only_with_its_own(parent):
    task = [f"model.path={parent}", "train.steps=6", "checkpoint.keep_every=3"]
    succeed("finetune", "classifier", *task, f"data.train={corpus_for('cls')}", "out=a")
    succeed("branch", at("a", 3), "same")
    assert_same_run(Path("same"), Path("a"))
    assert succeed("branch", at("a", 3), "b", f"data.train={corpus_for('cls', seed=1)}")["finished"]
    Path("new.txt").write_text("damp\tA new label.\ndry\tAn old one.\n" * 9, encoding="utf-8")
    assert "damp" in refused("branch", at("a", 3), "c", "data.train=new.txt")

    chat = ["objective=dpo", "data.seq_len=256", "model.max_positions=256", "out=dpo"]
    succeed("train", *task, *chat, f"data.train={corpus_for('dpo')}", "objective.template=vicuna")
    succeed("branch", at("dpo", 3), "d")
    assert_same_run(Path("d"), Path("dpo"))
    new = f"data.train={corpus_for('dpo', seed=1)}"
    assert "data.train: dpo scored" in refused("branch", at("dpo", 3), "e", new)


def test_data_that_has_changed_unasked_is_refused(corpus):
    shutil.copy(corpus, "text.txt")
    train("text.txt", "a", "train.steps=2", "train.stop_at=1", *QUICK)
    Path("text.txt").write_text("\n".join(stories(121)), encoding="utf-8")
    assert "text.txt has changed" in refused("branch", "a", "b")
    assert not Path("b").exists()
    assert "starts from its beginning" in command("branch", "a", "b", "data.train=text.txt").err
