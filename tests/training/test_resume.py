"""Tests that a stopped, killed or damaged run resumes exactly, and a changed one is refused."""

import errno
import json
import os
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pretrainer.data.sampling.windows import PackedWindows
from pretrainer.training import checkpointer

from fitting import fit
from forked import forked_command, forked_process, signal_before_call
from support import (
    FAMILIES,
    assert_same_run,
    command,
    losses,
    refused,
    step_lines,
    stories,
    succeed,
    thorough,
    train,
    train_args,
)

pytestmark = pytest.mark.integration

RUN = ["train.steps=60", "model.dropout=0.1", "checkpoint.every=10"]  # nearly three epochs
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

STEP = ("pretrainer.training.trainer:Trainer", "train_step")


def run_with_signal(args, moment, number):
    """Run the command, and signal it at `moment`: a function's owner, name and call number."""
    return forked_command(args, partial(signal_before_call, *moment, number))


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


@pytest.fixture(scope="module")
def uninterrupted(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    train(corpus, out, *RUN)
    return out


@pytest.fixture(scope="module")
def stopped_read_only(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    assert train(corpus, out, *RUN, "train.stop_at=25")["finished"] is False
    return out


@pytest.fixture
def stopped(stopped_read_only):
    return shutil.copytree(stopped_read_only, Path("run"))


@posix
def test_a_run_killed_at_many_moments_ends_bit_identical(corpus, uninterrupted):
    args = train_args(corpus, "run", *RUN)
    for moment, saved in [
        ((*STEP, 4), []),  # before any checkpoint
        (("pretrainer.training.checkpointer", "save_shards", 4), [10]),  # between a save's files
        ((*STEP, 27), [20, 30]),  # in the second epoch
        (("pretrainer.checkpoint.store", "write_versioned", 1), [20, 30]),  # before the manifest
        (("pretrainer.checkpoint.store", "remove_folder", 1), [20, 30, 40]),  # before pruning
        (("pretrainer.model_io.save.export", "check_logits", 1), [50, 60]),  # during the export
    ]:
        assert run_with_signal(args, moment, signal.SIGKILL).status == -signal.SIGKILL
        assert saved_steps("run") == saved
    assert succeed(*args)["resumed_from"] == 60
    assert_same_run(Path("run"), uninterrupted)
    assert list(Path("run").rglob(".partial*")) == []


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_a_checkpoint_and_exits(number, corpus, uninterrupted):
    args = train_args(corpus, "run", *RUN)
    result = run_with_signal([*args, "--json"], (*STEP, 13), number)
    assert result.status == 0 and "Traceback" not in result.err
    assert (json.loads(result.out)["step"], saved_steps("run")) == (13, [10, 13])
    assert succeed(*args)["resumed_from"] == 13
    assert_same_run(Path("run"), uninterrupted)


@posix
def test_a_busy_folder_is_refused_until_its_run_dies(corpus):
    args = train_args(corpus, "run", "train.steps=1M", "checkpoint.every=5", "train.compile=false")
    with forked_process(args) as (first, _):
        while not saved_steps("run") and first.is_alive():
            time.sleep(0.1)
        assert "in use by another run" in refused(*args)
    assert succeed(*args, "train.stop_at=1")["resumed_from"] >= 5


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("family", FAMILIES)
def test_stopping_and_resuming_is_exact(family, optimizer, corpus):
    args = [f"model.family={family}", f"optim.name={optimizer}", "train.steps=7"]
    args += ["model.dropout=0.1", "data.isolate_documents=true"]
    straight = fit(corpus, "straight", *args)
    fit(corpus, "resumed", *args, "train.stop_at=3")
    resumed = fit(corpus, "resumed", *args)
    assert (resumed.first_step, straight.first_step) == (4, 1)
    assert losses(Path("resumed")) == losses(Path("straight"))
    torch.testing.assert_close(resumed.weights, straight.weights, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", *thorough(None)], ids=["traced", "inductor"])
def test_a_compiled_run_resumes_exactly(backend, corpus):
    args = ["train.steps=6", "model.dropout=0.1"]
    with torch.compiler.set_stance(force_backend=backend):
        train(corpus, "straight", *args, "train.compile=true")
        train(corpus, "resumed", *args, "train.compile=true", "train.stop_at=3")
        assert "fp32, compiled" in command(*train_args(corpus, "resumed", *args)).err
    assert_same_run(Path("resumed"), Path("straight"))


def test_a_moved_run_resumes_from_its_own_config(stopped, uninterrupted, monkeypatch):
    Path("elsewhere").mkdir()
    stopped.rename("elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    assert succeed("train", "moved/config.yaml")["resumed_from"] == 25
    assert_same_run(Path("moved"), uninterrupted)


def test_a_resume_reads_no_earlier_record(stopped, corpus, monkeypatch):
    reads, read = [], PackedWindows.__getitem__
    monkeypatch.setattr(PackedWindows, "__getitem__", lambda *args: reads.append(1) or read(*args))
    train(corpus, stopped, *RUN, "train.stop_at=27")
    assert len(reads) == 2 * 4 + 2  # two batches, and two examples that measure the work


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", lambda path: os.truncate(path, 100)),
        ("state.json", Path.unlink),
        ("manifest.json", lambda path: path.write_text("{")),
        ("tokenizer/tokenizer.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_falls_back_with_a_notice(
    name, damage, stopped, corpus, uninterrupted
):
    damage(stopped / "checkpoints" / "step-25" / name)
    result = command(*train_args(corpus, stopped, *RUN), "--json")
    assert "step-25 is damaged" in result.err and name in result.err
    assert json.loads(result.out)["resumed_from"] == 20
    assert_same_run(stopped, uninterrupted)


def test_a_resume_that_cannot_happen_is_an_error(stopped, corpus):
    for step in (20, 25):
        flip_a_bit(stopped / "checkpoints" / f"step-{step}" / "model.safetensors")
    assert "Every checkpoint" in refused(*train_args(corpus, stopped, *RUN))
    shutil.rmtree(stopped / "checkpoints")
    assert "checkpoints are gone" in refused(*train_args(corpus, stopped, *RUN))
    assert len(step_lines(stopped)) == 25


def test_a_torn_log_line_and_a_lost_run_json_are_repaired(stopped, corpus, uninterrupted):
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 26, "loss": 1.0}\n{"step": 2')
    (stopped / "run.json").unlink()
    train(corpus, stopped, *RUN)
    assert_same_run(stopped, uninterrupted)


@pytest.mark.parametrize(
    "override",
    [
        *("optim.lr=0.5", "train.seed=1", "train.batch_size=8", "data.seq_len=16"),
        *("model.width=64", "model.dropout=0.0", "tokenizer.vocab_size=300", "train.steps=99"),
        *("train.precision=bf16", "data.isolate_documents=false"),
    ],
)
def test_a_changed_config_is_refused_by_key_and_nothing_is_touched(
    override, stopped_read_only, corpus
):
    run = stopped_read_only
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert override.partition("=")[0] in refused(*train_args(corpus, run, *RUN, override))
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_keys_that_leave_the_result_alone_may_change(corpus):
    train(corpus, "straight", "train.steps=8")
    train(corpus, "run", "train.steps=8", "train.stop_at=4")
    free = ["train.micro_batch_size=1", "checkpoint={every: 1, keep: 3}", "validation.every=2"]
    train(corpus, "run", "train.steps=8", *free, "parallel.shard=false")
    assert losses(Path("run")) == pytest.approx(losses(Path("straight")), abs=1e-3)
    assert saved_steps("run") == [6, 7, 8]


def test_a_changed_corpus_is_refused_but_a_moved_or_resaved_one_is_not(
    stopped, corpus, uninterrupted
):
    text = corpus.read_text(encoding="utf-8")
    Path("copy.txt").write_text(text.replace("No. 77", "No. 78"), encoding="utf-8")
    assert "data.train: the text of copy.txt has changed" in refused(
        *train_args("copy.txt", stopped, *RUN)
    )
    Path("copy.txt").write_text(text, encoding="utf-16", newline="\r\n")
    train("copy.txt", stopped, *RUN)
    assert_same_run(stopped, uninterrupted)


def test_a_swapped_tokenizer_is_refused(corpus, tokenizer):
    tokenizer.save(Path("vocabulary"))
    args = train_args(corpus, "run", "tokenizer.path=vocabulary", "train.steps=4")
    succeed(*args, "train.stop_at=2")
    shutil.rmtree("vocabulary")
    Path("other.txt").write_text("\n".join(text[::-1] for text in stories(99)), encoding="utf-8")
    succeed("tokenizer", "train", "vocabulary", "--data", "other.txt", "--vocab-size", 320)
    assert "tokenizer.path: the vocabulary in vocabulary has changed" in refused(*args)


def test_a_finished_run_is_left_alone_unless_it_is_extended(corpus):
    constant = "optim={decay: 0, warmup: 0}"
    first = train(corpus, "run", "train.steps=5", constant)
    log = Path("run/metrics.jsonl").read_text()
    assert train(corpus, "run", "train.steps=5", constant) == first | {
        "resumed_from": 5,
        "seconds_waiting_for_data": 0,
    }
    assert Path("run/metrics.jsonl").read_text() == log
    assert "train.extend=true" in refused(*train_args(corpus, "run", "train.steps=9", constant))
    train(corpus, "run", "train.steps=9", constant, "train.extend=true", "train.stop_at=7")
    assert succeed("export", "run", "newest")["step"] == 7
    train(corpus, "run", "train.steps=9", constant)
    train(corpus, "straight", "train.steps=9", constant)
    assert_same_run(Path("run"), Path("straight"))


def test_a_full_disk_keeps_the_last_good_checkpoint(stopped, corpus, uninterrupted, monkeypatch):
    def full(shards, path):
        path.write_bytes(b"half of it")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "save_shards", full)
        result = command(*train_args(corpus, stopped, *RUN, "checkpoint.keep=1"))
    assert (
        result.status == 1 and "No space left" in result.err and "step 25 is intact" in result.err
    )
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-25"]
    train(corpus, stopped, *RUN)
    assert_same_run(stopped, uninterrupted)


@posix
def test_a_file_size_limit_gives_an_error_message(stopped, corpus):
    import resource

    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000))
    result = forked_command(train_args(corpus, stopped, *RUN), limit_file_size)
    assert result.status == 1 and "Cannot save step 30" in result.err
    assert "Traceback" not in result.err
    assert saved_steps(stopped) == [20, 25]


def test_nothing_stored_is_a_pickle_and_every_format_has_a_version(uninterrupted):
    for path in [*uninterrupted.rglob("*"), *Path(os.environ["PRETRAINER_CACHE"]).rglob("*.json")]:
        if path.suffix == ".safetensors":
            assert safetensors.torch.load_file(path)
        elif path.name in ("run.json", "state.json", "manifest.json", "pretrainer.json"):
            record = json.loads(path.read_text())
            assert record["format"].startswith("pretrainer-") and record["version"] >= 1
        elif path.is_file():
            assert "\0" not in path.read_text(encoding="utf-8")


def test_a_run_inside_its_corpus_folder_resumes_and_its_validation_file_stays_out(corpus):
    shutil.copy(corpus, "train.txt")
    Path("valid.txt").write_text("\n".join(stories(9, seed=4)), encoding="utf-8")
    args = ["data.valid=valid.txt", "train.steps=4"]
    train(".", "run", *args, "train.stop_at=2")
    assert train(".", "run", *args)["resumed_from"] == 2
    assert succeed("prepare", "data.train=.", *args)["records"] == 120


def test_a_damaged_model_folder_is_exported_again_and_nothing_in_it_is_lost(corpus):
    train(corpus, "run", "train.steps=3")
    log = Path("run/metrics.jsonl").read_text()
    Path("run/model/NOTES.md").write_text("mine")
    Path("run/model/model.safetensors").unlink()
    assert succeed("eval", "run", "--data", corpus)["loss"] > 0
    train(corpus, "run", "train.steps=3")
    assert Path("run/model/model.safetensors").exists()
    assert Path("run/model-old/NOTES.md").read_text() == "mine"
    assert Path("run/metrics.jsonl").read_text() == log


def test_a_slow_background_save_holds_the_step_at_which_it_began(corpus, monkeypatch):
    args = ["train.steps=8", "checkpoint.every=2", "checkpoint.keep=4"]
    train(corpus, "blocking", *args, "checkpoint.background=false")
    write = checkpointer.save_shards
    monkeypatch.setattr(checkpointer, "save_shards", lambda *x: time.sleep(0.2) or write(*x))
    train(corpus, "background", *args, "checkpoint.background=true")
    files = sorted(Path("blocking").glob("checkpoints/*/*.safetensors"))
    assert len(files) == 8
    for path in files:
        assert Path("background", *path.parts[1:]).read_bytes() == path.read_bytes(), path
