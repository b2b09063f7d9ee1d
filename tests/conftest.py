import gc
import os
import signal

import pytest

gc.set_threshold(100_000)  # a full collection walks all of torch and transformers
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in parallel, and their models are tiny
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("support", "pickled")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRETRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _ranks_start_warm():
    """The server that forks the ranks lasts, so let it import what the logit check needs too."""
    from pretrainer.training.launch import PRELOAD

    families = ("llama", "gpt2", "bert", "t5")
    PRELOAD += [f"transformers.models.{name}.modeling_{name}" for name in families]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETRAINER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from support import stories

    path = tmp_path_factory.mktemp("corpus") / "stories.txt"
    path.write_text("\n".join(stories(120)) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A finished run that has learnt the stories' grammar. Tests must not change it."""
    from support import train

    out = tmp_path_factory.mktemp("trained") / "run"
    train(corpus, out, "train.steps=150", "checkpoint.every=100")
    return out


@pytest.fixture(scope="session")
def tokenizer():
    from pretrainer.tokenization.train import train_tokenizer

    from support import stories

    return train_tokenizer(stories(120), "bpe", 320)


@pytest.fixture
def hub(tmp_path):
    from stand_in_hub import serve

    yield from serve(tmp_path)
