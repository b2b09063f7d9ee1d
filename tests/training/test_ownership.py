"""Tests that only one job writes to a run's folder, and that the user's files in it are kept."""

import json
import shutil
from pathlib import Path

import pytest

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.training.run_dir import lease
from pretrainer.training.run_dir.lease import Lease

from support import refused, succeed, train, train_args

pytestmark = pytest.mark.integration

RUN = ["train.steps=4", "train.stop_at=2", "model.embedding_norm=true"]


@pytest.fixture
def run(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2.0)
    return storage.locate("s3://bucket/run")


def test_a_second_job_on_a_store_is_refused(run, corpus):
    with Lease(run, "another machine").held():
        assert "in use by another run" in refused(*train_args(corpus, run, *RUN))
    assert train(corpus, run, *RUN, "log.tensorboard=true")["step"] == 2
    assert [x for x in storage.list_files(run) if x.startswith("tensorboard/events")]


def test_a_job_that_was_paused_finds_that_it_has_lost_the_run(run):
    (paused := Lease(run, "one machine"))._acquire()
    with Lease(run, "another machine").held():
        pass
    with pytest.raises(UserError, match="taken over"):
        paused.require()


def test_only_one_of_two_racing_jobs_gets_the_lease(run, monkeypatch):
    monkeypatch.setattr(Lease, "_wait_until_free", lambda self: 0)
    with (first := Lease(run, "one machine")).held():
        with pytest.raises(UserError, match="in use"), Lease(run, "another machine").held():
            pass
        first.require()


def test_the_users_files_stay_and_a_copy_is_a_new_run(corpus):
    Path("run").mkdir()
    Path("run/.partial-draft.txt").write_text("mine")
    train(corpus, "run", *RUN)
    assert Path("run/.partial-draft.txt").read_text() == "mine"
    assert "data.skip_records was 0 and is 3" in refused(
        "train", "run/config.yaml", "data.skip_records=3"
    )
    shutil.copytree("run", "copy")
    succeed("train", "copy/config.yaml", "train.stop_at=3")
    assert len({json.loads(Path(x, "run.json").read_text())["id"] for x in ("run", "copy")}) == 2


def test_an_edited_out_is_followed(corpus):
    train(corpus, "run", *RUN)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(f"out: {Path('run').absolute()}", "out: other"))
    assert succeed("train", config, "train.stop_at=1")["resumed_from"] == 0
    assert Path("other/run.json").exists()
