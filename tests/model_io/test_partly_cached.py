"""Tests that a Hub model works offline with only the files that `transformers` has cached."""

from pathlib import Path

import huggingface_hub
import pytest
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

from pretrainer.core.objects import object_folder
from pretrainer.model_io.load.locate import fetch_model
from pretrainer.model_io.objects.model import store_model


@pytest.fixture
def model(monkeypatch):
    """Return a model whose repository is cached without its README.md."""
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = transformers.BertModel(config)
    model.save_pretrained("snapshot")
    Path("snapshot/tokenizer.json").write_text("{}")
    model.name_or_path = model.config.name_or_path = "owner/heron"

    def download(name, allow_patterns, **_):
        if "README.md" in allow_patterns:
            raise LocalEntryNotFoundError("offline mode is enabled")
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("pretrainer.model_io.objects.model.is_cached_repo", lambda _: True)
    return model


def test_a_name_needs_no_model_card(model):
    assert (fetch_model("owner/heron", True, False) / "model.safetensors").is_file()


def test_an_object_finds_its_cached_tokenizer(model):
    assert (object_folder(store_model(model, None, "model.path")) / "tokenizer.json").is_file()
