"""`convert` turns a folder of pickles into safetensors, or refuses and leaves no output."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pretrainer.conversion import convert
from pretrainer.model_io.weight_reader import FolderWeights

from pickled import assert_equal, read_back
from support import command, refused, succeed

FIRST, SECOND = (f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2))
INDEX = "pytorch_model.bin.index.json"


def read_files(folder):
    return {
        x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()
    }


def assert_refused(folder):
    """Check that `inspect` and `convert` refuse the folder and leave no file. Return the error."""
    before = set(Path().iterdir())
    inspection = command("inspect", folder, "--json")
    assert inspection.status == 2 and json.loads(inspection.out)["verdict"] == "unreadable"
    message = refused("convert", folder, "out")
    assert set(Path().iterdir()) == before
    return message


def test_a_folder_stays_a_folder_and_its_source_is_untouched(sharded):
    (sharded / "step-1").mkdir()
    (sharded / "step-1" / "notes").write_bytes(pickle.dumps({"a": 1}))
    (sharded / ".git").mkdir()
    (sharded / ".git" / "object").write_bytes(pickle.dumps(1))
    (sharded / "last").symlink_to("step-1")
    before = read_files(sharded)
    result = succeed("convert", sharded, "out")
    assert read_files(sharded) == before and "Left out: " in result["notes"][0]
    assert set(read_files(Path("out"))) == {
        *("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "README.md"),
        *("model.safetensors.index.json", "pytorch_model.json", "step-1/notes.json"),
    }
    assert result["files"][SECOND] == ["model-00002-of-00002.safetensors"]
    assert load_file("out/model-00002-of-00002.safetensors")["w2"].tolist() == [2, 2, 2]


TIED = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 1}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 8, "num_layers": 1, "d_ff": 8, "d_kv": 2}),
    "bert": (
        "BertForMaskedLM",
        {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8},
    ),
    "biogpt": ("BioGptForCausalLM", {"hidden_size": 16, "num_hidden_layers": 1}),
}


@pytest.mark.parametrize("model_type", TIED)
def test_tied_embeddings_stay_tied(model_type):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=20, **TIED[model_type][1])
    model = getattr(transformers, TIED[model_type][0])(config)
    config.save_pretrained("source")
    torch.save(model.state_dict(), "source/pytorch_model.bin")
    succeed("convert", "source", "out")
    loaded, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_equal(loaded.state_dict(), model.state_dict())
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    copies = sum(
        x.shape[0] == 20 and x.ndim == 2 for x in load_file("out/model.safetensors").values()
    )
    assert copies == (2 if model_type == "biogpt" else 1)  # BioGPT's head has an unusual name


def test_shared_tensors_are_stored_twice_if_the_config_unties_them():
    weight = torch.ones(2, 2)
    transformers.LlamaConfig(tie_word_embeddings=False).save_pretrained("source")
    torch.save(
        {"embed_tokens.weight": weight, "lm_head.weight": weight}, "source/pytorch_model.bin"
    )
    succeed("convert", "source", "out")
    assert len(load_file("out/model.safetensors")) == 2


def test_a_model_type_that_is_untied_by_default_keeps_its_output_head():
    weight = torch.ones(2, 2)
    Path("source").mkdir()
    Path("source/config.json").write_text('{"model_type": "llama"}')
    weight.main_grad = torch.zeros(1)
    weights = {"embed_tokens.weight": weight, "lm_head.weight": weight}
    torch.save(weights, "source/pytorch_model.bin")
    succeed("convert", "source", "out")
    assert load_file("out/model.safetensors").keys() == weights.keys()
    assert "lm_head.weight/main_grad" in load_file("out/pytorch_model.extra.safetensors")


def test_the_index_of_weights_that_were_not_downloaded_is_left_out(sharded):
    stale = {"weight_map": {"w1": "model-00001-of-00001.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert "model.safetensors.index.json" in succeed("convert", sharded, "out")["notes"][0]
    assert list(FolderWeights(sharded, "")) == list(FolderWeights(Path("out"), "")) == ["w1", "w2"]


def test_no_file_takes_the_name_of_another():
    Path("source").mkdir()
    for number, name in enumerate(("pytorch_model.bin", "a.pt", "A.bin", "config.pkl")):
        torch.save({"w": torch.tensor(number)}, f"source/{name}")
    save_file({"w": torch.tensor(9)}, "source/model.safetensors")
    Path("source/config.json").write_text("{}")
    assert "safetensors beside it already" in succeed("convert", "source", "out")["notes"][0]
    values = {x.stem: load_file(x)["w"].item() for x in Path("out").glob("*.safetensors")}
    assert values == {"model": 9, "pytorch_model": 0, "a.pt": 1, "A": 2, "config.pkl": 3}
    assert Path("out/config.json").read_text() == "{}"
    Path("source/config.pkl.json").touch()
    assert "config.pkl: other files have the names" in refused("convert", "source", "other")


def test_a_missing_shard_is_refused(sharded):
    (sharded / SECOND).unlink()
    assert f"{SECOND}: it is missing, though {INDEX} lists it" in assert_refused(sharded)
    (sharded / INDEX).unlink()
    assert f"{SECOND}: it is missing" in assert_refused(sharded)


@pytest.mark.parametrize("shard", ["../outside.bin", "/outside.bin", "..\\outside.bin", 7])
def test_an_index_that_points_outside_the_folder_is_refused(sharded, shard):
    torch.save({"w": torch.ones(1)}, "outside.bin")
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    assert "not a file inside its folder" in assert_refused(sharded)


@pytest.mark.parametrize("target", ["secret", "elsewhere"])
def test_a_link_that_points_outside_the_folder_is_refused(sharded, target):
    Path("secret").write_text("mine")
    Path("elsewhere").mkdir()
    (sharded / "link").symlink_to(f"../{target}")
    assert "source/link: it is a link that leaves the folder" in assert_refused(sharded)
    succeed("convert", sharded, "out", "--exclude", "link")
    assert not os.path.lexists("out/link")


def test_shards_that_contradict_their_index_are_refused(sharded):
    torch.save({"w1": torch.ones(1), "w2": torch.ones(1)}, sharded / SECOND)
    assert f"'w1' is in both {FIRST} and {SECOND}" in assert_refused(sharded)
    torch.save({"w3": torch.ones(1)}, sharded / SECOND)
    assert f"puts the tensor 'w2' in {SECOND}, which lacks it" in assert_refused(sharded)


def test_a_pipe_or_an_empty_checkpoint_is_refused(sharded):
    os.mkfifo(sharded / "pipe")
    (sharded / "optimizer.pt").touch()
    assert "optimizer.pt: it is empty" in (message := assert_refused(sharded)) and "pipe" in message


def test_corrupt_tensor_data_is_refused_and_leaves_no_output(sharded):
    content = (sharded / SECOND).read_bytes()
    (sharded / SECOND).write_bytes(content.replace(b"\0\0\0@" * 3, b"\0\0\0A" * 3))
    assert f"{SECOND}: it is corrupt" in assert_refused(sharded)


def test_out_must_be_new_and_outside_the_source(sharded):
    assert "is inside source" in refused("convert", sharded, sharded / "safe")
    Path("out").mkdir()
    Path("out/mine").touch()
    assert "already exists" in refused("convert", sharded, "out")
    assert "does not exist" in refused("convert", "typo.bin", "new")
    assert not (sharded / "safe").exists() and os.listdir("out") == ["mine"]


def test_a_full_or_faulty_disk_leaves_nothing(sharded, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    def flipped(path, *more, reads_back=convert._reads_back):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
        return reads_back(path, *more)

    for name, fault, fragment in (
        ("fsync", full, "No space"),
        ("_reads_back", flipped, "read back"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(convert, name, fault)
            result = command("convert", sharded, "out")
        assert result.status == 1 and fragment in result.err and os.listdir() == ["source"]
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "has 10 bytes free" in refused("convert", sharded, "out")


def trainer_folder(model, groups):
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    for parameter in (x for group in groups for x in group):
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    Path("source").mkdir()
    Path("source/trainer_state.json").write_text("{}")
    torch.save(model.state_dict(), "source/pytorch_model.bin")
    torch.save(optimizer.state_dict(), "source/optimizer.pt")
    return succeed("convert", "source", "out")["notes"][0], read_back("out", "optimizer")[1]


def test_optimizer_state_gets_parameter_names_when_norms_are_not_decayed():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    note, metadata = trainer_folder(model, [[model[0].weight], list(model.parameters())[1:]])
    assert metadata["parameters"] == [["0.weight"], ["0.bias", "1.weight", "1.bias"]]
    assert "optimizer" not in note and "the random states" in note


def test_the_flat_state_of_one_rank_is_not_given_names():
    note, metadata = trainer_folder(
        torch.nn.Linear(2, 3, False), [[torch.nn.Parameter(torch.ones(3))]]
    )
    assert "parameters" not in metadata and "one FSDP rank" in note
