"""Which files of a Hub model are downloaded, against a stand-in on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stand_in_hub import COMMIT
from support import continue_args, random_hf_model

pytestmark = pytest.mark.integration

FETCH = """from pretrainer.model_io.load.locate import fetch_model
print(fetch_model("acme/model", True, False))"""


def index(*shards):
    return json.dumps({"weight_map": {f"layer.{n}": name for n, name in enumerate(shards)}})


def fetched(hub, files):
    for name, content in ({"config.json": "{}"} | files).items():
        (hub.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (hub.folder / name).write_text(content)
    folder = subprocess.check_output([sys.executable, "-c", FETCH], env=hub.environment, text=True)
    paths = (x for x in Path(folder.strip()).rglob("*") if x.is_file())
    return {x.relative_to(folder.strip()).as_posix() for x in paths} - {"config.json"}


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        (
            {"model.safetensors.index.json": index("part[1].safetensors")}
            | {"part[1].safetensors": "w"},
            {"model.fp16.safetensors": "w", "pytorch_model.bin": "w", "onnx/config.json": "{}"},
        ),
        (
            {"model.safetensors.index.json": index("gone.safetensors")}
            | {"pytorch_model.bin.index.json": index("a.bin"), "a.bin": "w"},
            {"training_args.bin": "w"},
        ),
        (
            {"pretrainer.json": "{}", "model.safetensors": "w", "target/tokenizer.json": "{}"},
            {"older/model.safetensors": "w"},
        ),
    ],
    ids=["shards of any name", "an index without its shards", "the target side's tokenizer"],
)
def test_a_model_gets_the_files_that_it_needs_and_no_others(needed, unneeded, hub):
    assert fetched(hub, needed | unneeded) == needed.keys()


def test_a_hub_outage_and_an_unwritable_cache_are_not_blamed_on_the_name(hub, corpus):
    hub.folder.mkdir()
    (hub.folder / "tokenizer.json").write_text("{}")
    args = ["prepare", f"data.train={corpus}", "tokenizer.path=acme/model"]
    hub.refusal = 500, ""
    assert "cannot be reached" in hub.run(*args, status=1)["error"]
    hub.refusal, hub.environment["HF_HUB_CACHE"] = None, str(corpus / "cache")
    assert "Set HF_HOME" in hub.run(*args, status=1)["error"]


def test_a_mistyped_path_and_planning_a_model_send_no_hub_request(hub):
    assert "does not exist" in hub.run("generate", "runs/x", "Hi", status=2)["error"]
    sizes = ["model.layers=24", "model.width=32", "model.heads=2", "train.steps=1"]
    hub.run("plan", "model.family=gpt_neo", *sizes)
    assert hub.sent == 0


def test_a_run_stores_the_commit_of_its_base(hub, corpus, tokenizer):
    random_hf_model("llama", hub.folder, tokenizer)
    hub.run(*continue_args("acme/model", corpus, "run", "train.steps=2", "train.stop_at=1"))
    assert f"path: acme/model@{COMMIT}" in Path("run/config.yaml").read_text()
