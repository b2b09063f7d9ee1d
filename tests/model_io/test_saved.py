"""The trust flag and the data settings that a `PretrainedSource` carries."""

from dataclasses import replace
from pathlib import Path

import pytest

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.objectives.config import OBJECTIVES

FROZEN = Path(__file__).parents[1] / "frozen" / "0.1.0"


@pytest.mark.parametrize("name", ["lstm", "llama", "run"])
def test_trust_is_kept_in_every_format(name):
    assert find_model(str(FROZEN / name), trust_remote_code=True).trusted
    assert not find_model(str(FROZEN / name)).trusted


@pytest.mark.parametrize(("parent", "keeps"), [("classifier", True), ("lm", False)])
def test_a_registered_task_keeps_its_columns(parent, keeps, monkeypatch):
    monkeypatch.setitem(OBJECTIVES._loaded, "mine", type("Mine", (OBJECTIVES[parent],), {}))
    fields = {"text_field": "review"}
    training = {"objective": {"name": "mine"}, "fields": fields}
    saved = replace(find_model(str(FROZEN / "bert")), training=training)
    assert saved.data_settings == (fields if keeps else {})
