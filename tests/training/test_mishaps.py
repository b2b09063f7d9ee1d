"""Tests badly timed kills, full disks and deleted files. benchmarks/soak.py combines them."""

import builtins
import errno
import io
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.files import locked
from pretrainer.data.preprocess.segments import assemble
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.training import checkpointer
from pretrainer.training.dataloader import Loader
from pretrainer.training.planning.speed import auto_workers
from pretrainer.training.trainer import Trainer

from support import assert_same_run, command, refused, spawn, succeed, train, train_args, untimed

RUN = ["train.steps=9", "model.dropout=0.1", "checkpoint.every=3", "validation.every=2"]
RUN += ["checkpoint.keep_best=true", "checkpoint.keep_weights=true"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def uninterrupted(corpus, tmp_path_factory):
    train(corpus, out := tmp_path_factory.mktemp("uninterrupted"), *RUN)
    return out


def whole_log(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [untimed(json.loads(line)) for line in lines]


def no_space(*args):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.integration
def test_a_kill_right_after_the_best_step_is_saved_loses_nothing(
    corpus, uninterrupted, monkeypatch
):
    def prune(self, *args):
        if self.steps() == [2]:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(store.Checkpoints, "prune", prune)
        train(corpus, "run", *RUN)
    Path("run/weights/.partial-step-2-0123abcd").mkdir(parents=True)
    assert train(corpus, "run", *RUN)["resumed_from"] == 2
    assert whole_log("run") == whole_log(uninterrupted)
    assert sorted(os.listdir("run/weights")) == sorted(os.listdir(uninterrupted / "weights"))


@pytest.mark.integration
def test_a_full_disk_under_the_log_is_reported_and_the_background_save_finishes(
    corpus, uninterrupted, monkeypatch
):
    def full_after_a_save(path, mode="r", *args, **options):
        fails = mode == "a" and len(whole_log("run")) == 5  # three steps and two validations
        return builtins.open("/dev/full" if fails else path, mode, *args, **options)

    write = checkpointer.save_shards
    with monkeypatch.context() as patch:
        patch.setattr(io, "open", full_after_a_save)
        patch.setattr(checkpointer, "save_shards", lambda *args: time.sleep(0.1) or write(*args))
        result = command(*train_args(corpus, "run", *RUN, "checkpoint.background=true"))
    assert result.status == 1 and "Error: run/metrics.jsonl: No space left" in result.err
    assert train(corpus, "run", *RUN)["resumed_from"] == 3
    assert whole_log("run") == whole_log(uninterrupted)


def test_a_full_disk_under_the_cache_is_reported(corpus, empty_cache, monkeypatch):
    monkeypatch.setattr(assemble._Output, "write", no_space)
    result = command("prepare", f"data.train={corpus}")
    assert result.status == 1
    assert re.search(rf"Error: {empty_cache}/tokens/\w+: No space left", result.err)
    assert not list(empty_cache.rglob(".partial*"))


def test_the_cache_deletes_partial_folders_unless_they_are_locked(corpus, empty_cache):
    dead, alive = (empty_cache / f"tokens/.partial-{key}-0123abcd" for key in ("dead", "alive"))
    for folder in (dead, alive):
        folder.mkdir(parents=True)
    with locked(empty_cache / "tokens/alive.lock", "", wait=False):
        succeed("prepare", f"data.train={corpus}")
    assert alive.exists() and not dead.exists()


def test_the_cache_deletes_old_partial_files(corpus, empty_cache):
    (empty_cache / "digests").mkdir(parents=True)
    old, new, whole = (empty_cache / "digests" / x for x in (".partial-a", ".partial-b", "c"))
    for path in (old, new, whole):
        path.touch()
    for path in (old, whole):
        os.utime(path, (0, 0))
    succeed("prepare", f"data.train={corpus}")
    assert new.exists() and whole.exists() and not old.exists()


@pytest.mark.integration
def test_deleting_the_data_during_a_run_only_affects_its_resume(
    corpus, uninterrupted, empty_cache, monkeypatch
):
    train_step = Trainer.train_step

    def vanishing(self, step_input, lr):
        if step_input.step == 2:
            os.unlink("copy.txt")
            shutil.rmtree(empty_cache / "tokens")
        return train_step(self, step_input, lr)

    monkeypatch.setattr(Trainer, "train_step", vanishing)
    train(shutil.copy(corpus, "copy.txt"), "run", *RUN, "train.stop_at=5")
    assert "copy.txt does not exist" in refused(*train_args("copy.txt", "run", *RUN))
    assert train(shutil.copy(corpus, "copy.txt"), "run", *RUN)["resumed_from"] == 5
    assert_same_run(Path("run"), uninterrupted)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_save_that_fails_on_one_rank_fails_alike_on_all_and_leaves_nothing(failing):
    barrier, values = Barrier(2, timeout=20), [None, None]

    class Threads(Comm):
        size = 2

        def all_gather_object(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

    def save(rank):
        def write(folder):
            if rank == failing:
                no_space()
            time.sleep(0.1)
            (folder / f"model-{rank}").touch()

        (comm := Threads()).rank = rank
        with pytest.raises(OSError, match=rf"No space left on device \(rank {failing}\)"):
            store.Checkpoints(Path("run")).save(1, write, 2, comm)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
    assert os.listdir("run/checkpoints") == []


def test_a_save_to_an_object_store_deletes_the_files_staged_by_a_killed_save(tmp_path, monkeypatch):
    def write(folder):
        staged.append(folder)
        (folder / "state.json").touch()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    staged, checkpoints = [], store.Checkpoints(storage.locate(f"memory://{tmp_path.name}/run"))
    checkpoints.save(1, write, 2, SINGLE_PROCESS)
    staged[0].mkdir()  # as a kill would have left it
    checkpoints.save(2, write, 2, SINGLE_PROCESS)
    assert checkpoints.steps() == [1, 2] and not staged[0].exists()


def test_a_disk_without_locks_says_how_to_free_a_killed_run(corpus, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", unsupported)
    Path("run").mkdir()
    with locked(Path("run/.lock"), "", wait=False):
        assert "if that was killed, delete run/.lock" in refused(*train_args(corpus, "run", *RUN))
    assert not Path("run/.lock").exists()


def test_workers_are_counted_by_the_cores_that_were_granted(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4))
    assert auto_workers("cuda", 1, decodes_media=True) == 3


def test_a_process_that_may_not_have_children_loads_in_threads(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)  # as in a Pool
    with (loader := Loader(lambda step: [step, os.getpid()])).ahead(2, 3):
        assert [loader(step) for step in (1, 2, 3)] == [[step, os.getpid()] for step in (1, 2, 3)]


@pytest.mark.integration
def test_ctrl_c_while_the_ranks_import_gives_one_message(corpus):
    def importing(parent):
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        return any("libtorch" in Path(f"/proc/{child}/maps").read_text() for child in children)

    args = train_args(corpus, "run", *RUN, "parallel.processes=2")
    with spawn(*args, start_new_session=True) as parent:
        while not importing(parent.pid) and parent.poll() is None:
            time.sleep(0.05)
        os.killpg(parent.pid, signal.SIGINT)
        errors = parent.communicate(timeout=300)[1]  # the pipes close with the last process
    assert parent.returncode == 130 and errors.count("\n") == 1, errors


@pytest.mark.thorough
def test_a_short_soak_ends_bit_identical():
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    line = [sys.executable, script, "--kills", "90", "--jobs", "2", "--steps", "120"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "90 kills of live processes, and 0 faults" in done.stdout
    assert done.stdout.count("identical") == 7 * 3 + 1 + 2 * 2  # runs, a parent and curation jobs
