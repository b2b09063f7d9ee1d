"""Converting a real `transformers` Trainer checkpoint, checked against its recorded values."""

import hashlib
import json
import random
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights

from pickled import Inert, assert_equal, read_back
from support import logits, shared, succeed


@pytest.fixture(scope="module")
def source():
    return shared("fixtures/legacy-llama-run")


@pytest.fixture(scope="module")
def expected(source):
    return json.loads((source / "expected.json").read_text())


@pytest.fixture(scope="module")
def out(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted")
    result = succeed("convert", source, out)
    assert result["pickles"] == 17 and "the schedule's function" in result["notes"][0]
    return out


def test_inspect_lists_each_files_imports_and_verdict(source, expected):
    files = succeed("inspect", source)["files"]
    assert {name: file["imports"] for name, file in files.items()} == expected["imports"]
    assert files.pop("training_args.bin")["verdict"] == "unknown classes, kept inert"
    assert {file["verdict"] for file in files.values()} == {"plain data"}


def test_no_pickle_is_left_and_other_files_are_carried_over(source, out):
    assert succeed("inspect", out, "--fail-on", "pickle")["pickles"] == 0
    for name in ("config.json", "tokenizer.model", "trainer_state.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not (out / "pytorch_model.bin.index.json").exists()


def test_converted_tensors_match_the_recorded_hashes(out, expected):
    weight_map = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    tensors = {key: load_file(out / name)[key].numpy() for key, name in weight_map.items()}
    assert expected["tensors"] == {
        key: {"shape": [*x.shape], "dtype": x.dtype.name, "sha256": hashlib.sha256(x).hexdigest()}
        for key, x in tensors.items()
    }


@torch.no_grad()
def test_logits_in_transformers_and_straight_from_the_pickles(source, out, expected):
    forward = expected["forward"]
    tokens, reference = torch.tensor([forward["input_ids"]]), torch.tensor([forward["logits"]])
    hf_logits = AutoModelForCausalLM.from_pretrained(out, use_safetensors=True)(tokens).logits
    for actual in (hf_logits, logits(load_weights(find_model(str(source))), tokens)):
        torch.testing.assert_close(actual, reference, rtol=0, atol=forward["atol"])


def test_training_arguments_are_preserved(out, expected):
    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return value.args[0] if isinstance(value, Inert) else value

    arguments, reference = read_back(out, "training_args")[0], expected["training_args"]
    assert arguments.name == reference["class"]
    assert arguments.state["__cached__setup_devices"] == torch.device(reference["device"])
    assert {key: plain(arguments.state[key]) for key in reference["values"]} == reference["values"]


def test_optimizer_and_scheduler_states_are_preserved(source, out, expected):
    for name in ("optimizer", "scheduler"):
        reference = torch.load(source / f"{name}.pt", map_location="cpu", weights_only=True)
        assert_equal(read_back(out, name)[0], reference)
    assert read_back(out, "optimizer")[1]["parameters"] == expected["optimizer_param_groups"]


def test_each_ranks_rng_state_is_preserved(out, expected):
    for name, draws in expected["rng_next_draws"].items():
        state = read_back(out, name.removesuffix(".pth"))[0]
        python, numpy = random.Random(), np.random.RandomState()
        python.setstate(state["python"])
        numpy.set_state(state["numpy"])
        seed, offset = struct.unpack("<qq", state["cuda"].numpy()[-16:])
        assert draws == {
            "python_random": python.random(),
            "numpy_random": numpy.random(),
            "torch_rand": torch.rand(1, generator=torch.Generator().set_state(state["cpu"])).item(),
            "cuda_state_bytes": len(state["cuda"]),
            "cuda_seed": seed,
            "cuda_offset": offset,
        }
