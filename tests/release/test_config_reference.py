"""The generated page docs/reference/config.md is current and describes every key."""

import pytest

from pretrainer.core.config import Section, all_keys
from pretrainer.training.config import Config

import config_reference


class Sample(Section):
    described: int = 1
    """Over
    two lines."""
    undescribed: int = 2


def test_the_page_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page(), (
        "docs/reference/config.md is generated. Describe a key under its field, and run: "
        "python scripts/config_reference.py"
    )


def test_every_key_is_on_the_page():
    page = config_reference.PAGE.read_text(encoding="utf-8").replace("[].", ".")
    keys = [key for key in all_keys(Config) if "." in key]
    for options in config_reference.objectives().values():
        keys += all_keys(options, "objective.")
    repeats = (
        "target_tokenizer.",
        "model.stream_0.",
        "model.stream_1.",
        "data.train.",
        "data.valid.",
        "validation.tasks.data.",
    )
    assert [key for key in keys if f"| `{key}`" not in page and not key.startswith(repeats)] == []


def test_a_key_without_a_description_stops_the_page():
    assert config_reference.description(Sample, "described") == "Over two lines."
    with pytest.raises(
        config_reference.Undescribed, match=r"Sample\.undescribed has no description"
    ):
        config_reference.description(Sample, "undescribed")
