"""Uploads to the Hub and its refusals, tested against a stand-in on loopback."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from support import continued, final_weights, random_hf_model, succeed, train_args

pytestmark = pytest.mark.integration


def test_a_model_is_pushed_privately_with_its_card(hub, trained):
    result = hub.run("push", trained, "acme/model")
    assert result["private"] and hub.private
    sent = {path.name: path.read_bytes() for path in hub.folder.iterdir()}
    assert sent == {path.name: path.read_bytes() for path in (trained / "model").iterdir()}
    card = sent["README.md"].decode()
    assert all(x in card for x in ("stories.txt", "optim.lr", "bits per byte", "150 steps"))
    assert not any(str(trained.parents[1]).encode() in content for content in sent.values())

    hub.private = False
    for name in ("model-v1", "target", "2_Dense", "2024_v1", "onnx"):
        (hub.folder / name).mkdir()
    earlier = [
        "2_Dense/model.safetensors",
        "model-00001-of-00002.safetensors",
        "onnx/model.onnx",
        "special_tokens_map.json",
        "target/tokenizer.json",
    ]
    for name in (*earlier, "model-v1/model.safetensors", "2024_v1/model.safetensors", "notes.md"):
        (hub.folder / name).write_bytes(b"old")
    assert "--public" in hub.run("push", trained, "acme/model", status=2)["error"]
    hub.run("push", trained, "acme/model", "--public")
    assert sorted(hub.commits[-1]["removed"]) == earlier


def test_a_model_replaces_an_adapter_and_never_the_other_way(hub, trained):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text("{}")
    Path("adapter/adapter_model.bin").write_bytes(b"old")
    assert "pretrainer convert" in hub.run("push", "adapter", "acme/model", status=2)["error"]
    Path("adapter/adapter_model.safetensors").write_bytes(b"new")
    assert "OWNER/NAME" in hub.run("push", "adapter", "acme/my model", status=2)["error"]
    hub.run("push", "adapter", "acme/model")
    hub.run("push", trained, "acme/model", "--public")
    assert sorted(hub.commits[-1]["removed"]) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert "stays private" in hub.stderr
    assert "a whole model" in hub.run("push", "adapter", "acme/model", status=2)["error"]


@pytest.mark.thorough
def test_each_save_is_pushed_and_a_refusal_comes_before_training(hub, corpus):
    shutil.copy(corpus, odd := "a|<b>[c](d).txt")
    args = train_args(odd, "run", "train.steps=6", "hub={repo: acme/model, every_save: true}")
    hub.run(*args, "train.stop_at=2")
    assert json.loads((hub.folder / "pretrainer.json").read_text())["training"]["step"] == 2
    assert hub.private and "a&#124;&#60;b&#62;" in (hub.folder / "README.md").read_text()
    hub.refusal = 403, ""
    assert "hf auth login" in hub.run(*args, status=2)["error"] and "step 3/" not in hub.stderr
    hub.refusal = None
    (hub.folder / "README.md").write_text("Our own card")
    (hub.folder / "tf_model.h5").write_text("An older model")
    assert hub.run(*args)["url"]
    assert (hub.folder / "README.md").read_text() == "Our own card"
    assert (hub.folder / "PRETRAINER.md").exists() and not (hub.folder / "tf_model.h5").exists()
    torch.testing.assert_close(
        load_file(hub.folder / "model.safetensors"), final_weights(Path("run"))
    )


def test_a_pull_request_replaces_the_pickles_alone(hub):
    hub.folder.mkdir()
    (hub.folder / "README.md").write_text("Ours\n")
    assert "no pickle" in hub.run("push", "--replace-pickles", "acme/model", status=2)["error"]
    torch.save({"w": torch.arange(3.0)}, hub.folder / "pytorch_model.bin")
    assert hub.run("push", "--replace-pickles", "acme/model")["url"].endswith("/discussions/1")
    (commit,) = hub.commits
    assert commit["proposed"] and commit["removed"] == ["pytorch_model.bin"]
    assert commit["added"].keys() == {"model.safetensors", "pytorch_model.json"}
    assert load(commit["added"]["model.safetensors"])["w"].tolist() == [0, 1, 2]


def test_a_gated_model_a_missing_one_and_no_network_each_name_their_fix(hub):
    args = ["generate", "acme/model", "Hello"]
    hub.refusal = 403, "GatedRepo"
    assert "is gated. Accept its terms" in hub.run(*args, status=2)["error"]
    hub.refusal = 404, "RepoNotFound"
    assert "Check the name" in hub.run(*args, status=2)["error"]
    hub.environment["HF_HUB_OFFLINE"] = "1"
    assert "Check the network" in hub.run(*args, status=2)["error"]


def test_a_mirror_that_lacks_the_latest_commit_still_serves_the_model(hub, corpus):
    succeed(*train_args(corpus, "run", "train.steps=1"))
    shutil.copytree("run/model", hub.folder)
    hub.head = "de" * 20
    args = ["Hello", "--temperature", "0"]
    local_text = succeed("generate", "run", *args)["text"]
    assert hub.run("generate", "acme/model", *args)["text"] == local_text
    hub.run("convert", "acme/model", "copy")
    torch.testing.assert_close(load_file("copy/model.safetensors"), final_weights(Path("run")))
    hub.environment["HF_HUB_OFFLINE"] = "1"
    assert hub.run("generate", "acme/model", *args)["text"] == local_text


def test_a_pushed_adapter_holds_no_local_path(hub, corpus, tokenizer):
    random_hf_model("llama", "base", tokenizer)
    continued(Path("base").absolute(), corpus, "run", "model.lora=2", "train.steps=1")
    succeed("export", "run", "adapter", "--adapter")
    hub.run("push", "adapter", "acme/model")
    sent = hub.commits[-1]["added"]
    assert "adapter_config.json" in sent and not any(b"pytest-" in x for x in sent.values())
