"""Tests runs and data on an S3 server, which the tests start on loopback."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from pretrainer.core import retries, storage
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate

from support import assert_same_run, command, refused, succeed, train, train_args

pytestmark = pytest.mark.integration

RUN = ["train.steps=9", "model.dropout=0.1", "checkpoint.every=2", "checkpoint.background=true"]
RUN += ["parallel.processes=2", "parallel.shard=true"]


def test_a_run_on_s3_resumes_on_a_bare_machine(s3, corpus, empty_cache):
    s3.put_file(str(corpus), "bucket/data/stories.txt")
    args = train_args("s3://bucket/data", "s3://bucket/run", *RUN)
    succeed(*args, "train.stop_at=5")
    assert succeed("export", "s3://bucket/run", "early")["step"] == 5
    s3.pipe_file("bucket/run/checkpoints/step-5/model-rank-00001.safetensors", b"damaged")
    s3.pipe_file("bucket/run/checkpoints/step-7/state.json", b"of a save that never finished")
    shutil.rmtree(empty_cache)
    resumed = command(*args, "--json")
    assert "step-5/model-rank-00001.safetensors does not match" in resumed.err
    assert json.loads(resumed.out).get("resumed_from") == 4, resumed.err
    s3.get("bucket/run", "copy", recursive=True)
    assert sorted(os.listdir("copy/checkpoints")) == ["damaged-step-5", "step-8", "step-9"]
    assert Path("copy/report.html").exists() and not Path("s3:").exists()
    train(corpus, "local", *RUN)
    assert_same_run(Path("copy"), Path("local"))
    assert succeed("generate", "s3://bucket/run", "No.") == succeed("generate", "local", "No.")
    assert succeed(*args, "parallel.processes=1", "train.extend=true", "train.steps=11")["finished"]
    assert s3.exists("bucket/run/model-step-9/config.json")
    assert "cannot write to s3://typo/run" in refused(*train_args(corpus, "s3://typo/run"))
    assert "is not a folder" in refused("generate", "s3://bucket/typo", "No.")


@pytest.mark.parametrize("variable", ["TMPDIR", "PRETRAINER_CACHE"])
def test_the_disks_that_stage_an_upload_must_have_room(variable, corpus, empty_cache, monkeypatch):
    usage = shutil.disk_usage

    def nearly_full(path):
        in_cache = Path(path).is_relative_to(empty_cache)
        return usage(path)._replace(free=99) if in_cache == (variable != "TMPDIR") else usage(path)

    monkeypatch.setattr(shutil, "disk_usage", nearly_full)
    message = refused(*train_args(corpus, "memory://bucket/run", "train.steps=2"))
    assert "99 bytes free" in message and f"Set {variable}" in message


def test_a_store_outage_is_not_mistaken_for_a_damaged_checkpoint(s3, corpus, monkeypatch):
    args = train_args(corpus, "s3://bucket/run", "train.steps=4", "checkpoint.every=1")
    succeed(*args, "train.stop_at=2")
    assert len(succeed("preview", *args[1:], "--count", 2)["examples"]) == 2
    ask = type(s3)._call_s3

    async def busy(self, method, *rest, **options):
        if method == "head_object" and options["Key"].endswith("step-2/model.safetensors"):
            raise OSError(errno.EBUSY, "Slow down")
        return await ask(self, method, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(type(s3), "_call_s3", busy)
        patch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)
        failed = command(*args)
    assert failed.status == 1 and "Slow down" in failed.err and "damaged" not in failed.err
    assert succeed(*args)["resumed_from"] == 2


def test_a_name_with_brackets_is_not_treated_as_a_glob(s3, corpus):
    s3.pipe_file(other := "bucket/run1/checkpoints/step-1/manifest.json", b"of another run")
    train(corpus, "s3://bucket/run[1]", "train.steps=2", "checkpoint={every: 1, keep: 1}")
    assert s3.exists(other) and not s3.find("bucket/run[1]/checkpoints/step-1")
    assert s3.exists("bucket/run[1]/checkpoints/step-2/manifest.json")
    for name in ("manifest.json", "notes[1].txt", "notes*"):
        s3.pipe_file(f"bucket/old/{name}", b"x")
    storage.rename(*map(storage.locate, ("s3://bucket/old", "s3://bucket/new")), "manifest.json")
    assert not s3.find("bucket/old") and len(s3.find("bucket/new")) == 3
    s3.pipe_file("bucket/data[1].txt", b"one\ntwo\nthree\n")
    s3.pipe_file("bucket/data1.txt", b"another\n")
    assert texts("s3://bucket/data[1].txt") == [b"one\ntwo\nthree\n"]
    assert texts("s3://bucket/data[0-9].txt") == [b"another\n"]


def texts(url, **options):
    return [x.path.read_bytes() for x in locate(Corpus(path=url, **options), "data.train").files]


@pytest.mark.parametrize("url", ["s3://bucket/data", "s3://bucket/data/*"])
def test_listings_are_not_cached_and_skip_folder_markers(url, s3):
    s3.call_s3("put_object", Bucket="bucket", Key="data/", Body=b"")
    s3.pipe_file("bucket/data/a", b"first")
    assert texts(url, format="text") == [b"first"]
    s3.pipe_file("bucket/data/a", b"changed")
    s3.pipe_file("bucket/data/b", b"added")
    assert texts(url, format="text") == [b"changed", b"added"]


def test_a_model_whose_folders_have_markers_is_copied_whole(s3):
    for marker in ("model/", "model/target/"):
        s3.call_s3("put_object", Bucket="bucket", Key=marker, Body=b"")
    s3.pipe_file("bucket/model/target/tokenizer.json", b"{}")
    copy = storage.local_copy(storage.locate("s3://bucket/model"))
    assert (copy / "target/tokenizer.json").read_bytes() == b"{}"
