"""Fixtures for all tests, and the `fast` marker."""

import os
import runpy
import signal
from pathlib import Path

import pytest

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in parallel, and their models are tiny
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or it builds a trial for each instruction set
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("support", "pickled")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not any(map(item.get_closest_marker, ("integration", "gpu", "thorough"))):
            item.add_marker("fast")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRETRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("TEST_CPU_PROFILES", str(tmp_path_factory.mktemp("profiles")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _shortcuts_and_preloads():
    """Take the shortcuts, and make the fork server import what each rank otherwise would."""
    import shortcuts
    import torch

    from pretrainer.training.launch import PRELOAD

    if torch.cuda.device_count():
        return  # `transformers` may initialise CUDA, which a forked process then cannot use
    families = ("qwen3", "llama", "gpt2", "bert", "modernbert", "t5")
    PRELOAD += [f"transformers.models.{name}.modeling_{name}" for name in families]
    PRELOAD += ["transformers.models.auto.tokenization_auto", "pyarrow", shortcuts.__name__]


@pytest.fixture
def no_shortcuts(monkeypatch):
    """Undo startup/shortcuts.py in this process."""
    from shortcuts import ORIGINALS

    for (module, name), value in ORIGINALS.items():
        monkeypatch.setattr(module, name, value)


@pytest.fixture(autouse=True)
def _temporary_working_folder(tmp_path, monkeypatch):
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


@pytest.fixture
def s3(monkeypatch):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "EC2_METADATA_DISABLED": "true",
        "DEFAULT_REGION": "us-east-1",
        **dict.fromkeys(("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"), "test"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    system = s3fs.S3FileSystem(use_listings_cache=False)
    system.mkdir("bucket")
    yield system
    for entry in system.call_s3("list_objects_v2", Bucket="bucket").get("Contents", ()):
        system.call_s3("delete_object", Bucket="bucket", Key=entry["Key"])
    system.rmdir("bucket")  # moto's buckets belong to the process, not the server
    server.stop()
