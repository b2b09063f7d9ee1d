"""A warm start hashes no file, and still notices every edit."""

import hashlib
import os
from pathlib import Path

import pytest

from pretrainer.data.config import Corpus
from pretrainer.data.discovery import digests
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import formats
from pretrainer.engine.base import open_engine
from pretrainer.engine.config import EngineConfig


@pytest.fixture
def hashed(empty_cache, monkeypatch):
    """The names of the files that have been hashed. Files count as old at once."""
    Path("c").mkdir()
    for name in ("train", "more", "validation"):
        Path(f"c/{name}.txt").write_text(name)
    names, sha256 = [], digests._sha256
    monkeypatch.setattr(digests, "_sha256", lambda x: names.append(x.name) or sha256(x))
    monkeypatch.setattr(digests, "MIN_AGE_SECONDS", -60)
    return names


def check_digests(path="c", split="train", engine=None):
    files = locate(Corpus(path=path, split=split), "data.train")
    expected = [hashlib.sha256(x.path.read_bytes()).hexdigest() for x in files.files]
    assert files.file_digests(engine) == expected


def test_each_file_is_hashed_once_into_one_memo(hashed, empty_cache):
    for split in ("train", "validation", "train", "validation"):
        check_digests(split=split)
    assert len(hashed) == 3 and len(list(empty_cache.glob("digests/*"))) == 1
    hashed.clear()
    Path("c/new.txt").write_text("new")
    before = os.stat("c/more.txt")
    Path("edited").write_text("MORE")
    os.utime("edited", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("edited", "c/more.txt")
    check_digests()
    assert hashed == ["c/more.txt", "c/new.txt"]


def test_an_edit_within_the_clocks_resolution_is_noticed(hashed, monkeypatch):
    monkeypatch.setattr(digests, "MIN_AGE_SECONDS", 3600)
    monkeypatch.setattr(digests, "MIN_BYTES_FOR_OWN_MEMO", 0)
    check_digests()
    stopped_clock = formats.stat_signature("c/more.txt")
    Path("c/more.txt").write_text("MORE")
    monkeypatch.setattr(formats, "stat_signature", lambda path: stopped_clock)
    file = formats.File(Path("c/more.txt").absolute(), "c/more.txt", "text")
    assert digests.content_digests([file], "c", None) == [hashlib.sha256(b"MORE").hexdigest()]


@pytest.mark.parametrize("content", ["", "[]", '{"format": "pretrainer-digests", "version": 1}'])
def test_a_damaged_memo_is_replaced(hashed, empty_cache, content):
    check_digests()
    next(empty_cache.glob("digests/*")).write_text(content)
    check_digests()
    check_digests()
    assert len(hashed) == 4


def test_a_large_file_that_a_task_has_hashed_serves_any_corpus(hashed, monkeypatch):
    monkeypatch.setattr(digests, "MIN_BYTES_FOR_OWN_MEMO", 0)
    monkeypatch.setattr(digests, "MIN_BYTES_FOR_ENGINE", 0)
    with open_engine(EngineConfig(workers=1)) as engine:
        check_digests(engine=engine)
    check_digests("c/m*.txt")
    assert hashed == ["c/more.txt", "c/train.txt"]
