import pytest

from pretrainer.data.media import image_tokenizer

from support import shared


@pytest.fixture(scope="session")
def reference():
    """The folder of TencentPretrain's configs, models and datasets, with the outputs it gave."""
    return shared("fixtures/tencentpretrain")


@pytest.fixture(autouse=True)
def _short_vqgan_training(monkeypatch):
    """No flag sets the VQGAN's steps, and these tests do not depend on its quality."""
    monkeypatch.setattr(image_tokenizer, "MAX_AUTO_STEPS", 2)
