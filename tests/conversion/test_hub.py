"""Inspecting, converting and loading pickled weights, locally and from a stand-in Hub."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pretrainer

from pickled import assert_equal
from support import final_weights, refused, succeed

pytestmark = pytest.mark.integration


def test_inspect_downloads_no_weights(sharded, hub):
    weights = {f"layer.{n}": torch.zeros(2**17) for n in range(20)}
    torch.save(weights, sharded / "zip.pt")
    torch.save(weights, sharded / "stream.pt", _use_new_zipfile_serialization=False)
    save_file(weights, sharded / "safe.safetensors")
    remote, local = hub.run("inspect", "acme/model"), succeed("inspect", sharded)
    assert hub.sent < 600_000  # of 31 MB
    assert remote["files"]["zip.pt"]["checksums"] == "unchecked"
    for result in (remote, local):
        for file in result["files"].values():
            del file["checksums"]
    assert remote["files"] == local["files"]
    assert remote["fix"] == "pretrainer convert acme/model model-safetensors"
    hub.serves_ranges = False
    assert "does not serve parts" in hub.run("inspect", "acme/model", status=1)["error"]


def test_convert_from_the_hub_and_from_its_cache(sharded, hub):
    hub.run("convert", "acme/model", "remote")
    (snapshot,) = Path("hub-home").glob("**/snapshots/*")
    succeed("convert", snapshot, "cached")
    succeed("convert", sharded, "local")
    contents = [
        {x.name: x.read_bytes() for x in Path(y).iterdir()} for y in ("remote", "cached", "local")
    ]
    assert contents[0] == contents[1] == contents[2]


def test_a_broken_or_unknown_model_is_refused_before_any_download(sharded, hub):
    next(sharded.glob("*00002.bin")).unlink()
    assert "it is missing" in hub.run("convert", "acme/model", "out", status=2)["error"]
    assert "did not return it" in hub.run("inspect", "acme/typo", status=2)["error"]
    assert not Path("out").exists() and not list(Path().glob("hub-home/**/blobs/*"))


def pickled_copy(trained):
    pretrainer.export(trained, "source")
    torch.save(load_file("source/model.safetensors"), "source/pytorch_model.bin")
    for name in ("model.safetensors", "pretrainer.json"):
        Path("source", name).unlink()


def test_a_run_continues_from_pickled_weights_that_torch_never_opens(trained, corpus, monkeypatch):
    pickled_copy(trained)
    monkeypatch.setattr(torch, "load", None)
    keys = [f"data.train={corpus}", "train.steps=2", "train.batch_size=2", "optim.lr=0.001"]
    keys += ["data.seq_len=32"]
    for name, model in (("pickled", "source"), ("safe", trained / "model")):
        succeed("train", *keys, f"model.path={model}", f"out={name}")
    assert_equal(final_weights(Path("pickled")), final_weights(Path("safe")))
    Path("source/pytorch_model.bin").write_bytes(Path("source/pytorch_model.bin").read_bytes()[:-9])
    assert "pytorch_model.bin: it is cut short" in refused("generate", "source", "The")


def test_a_hub_model_with_only_pickled_weights_generates(trained, hub):
    pickled_copy(trained)
    assert hub.run("generate", "acme/model", "No.") == succeed("generate", trained, "No.")
