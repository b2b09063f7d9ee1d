"""A missing optional dependency is reported with the command that installs it.

These tests hide the packages. scripts/check_install.py checks an install that really lacks them.
"""

import importlib.metadata
import importlib.util
import shlex
import sys
import tomllib
from pathlib import Path

import fsspec
import pytest

from pretrainer.core.errors import missing_extra

from support import refused, tiny, train


def test_the_install_command_names_the_packages_of_the_extra(request):
    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    args = shlex.split(str(missing_extra("This", "audio")).partition("Run: ")[2])
    assert args[:4] == [sys.executable, "-m", "pip", "install"]
    suggested, declared = args[4:], project["optional-dependencies"]["audio"]
    assert {x.partition(">")[0] for x in suggested} == {x.partition(">")[0] for x in declared}


def test_a_checkout_that_is_not_installed_is_named_by_its_path(monkeypatch):
    def requires(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", requires)
    assert 'pip install ".[audio]"' in str(missing_extra("This", "audio"))


@pytest.mark.integration
def test_a_checkout_that_is_not_installed_trains(corpus, monkeypatch):
    from_name = importlib.metadata.Distribution.from_name  # which `version` and `requires` call

    def without_pretrainer(name):
        if name == "pretrainer":
            raise importlib.metadata.PackageNotFoundError(name)
        return from_name(name)

    monkeypatch.setattr(importlib.metadata.Distribution, "from_name", without_pretrainer)
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("pretrainer")
    assert train(corpus, "run", "train.steps=1")["finished"]


def test_a_corpus_on_s3_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ImportError):
        fsspec.get_filesystem_class("s3")
    assert "the 's3' extra" in refused("prepare", "data.train=s3://bucket/a.txt")


def test_float8_names_its_extra_before_the_data_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert "the 'fp8' extra" in refused("train", "data.train=none.txt", "out=run", "train.fp8=true")


def test_validating_by_bleu_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    Path("a.tsv").write_text("text_a\tlabel\n" + "".join(f"a {n}\tb {n}\n" for n in range(40)))
    args = ["data.train=a.tsv", "out=run", "validation.metric=bleu", *tiny("train.steps=2")]
    assert "the 'metrics' extra" in refused("finetune", "text2text", *args)
