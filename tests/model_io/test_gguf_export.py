"""The GGUF export's options, its sources of weights, and what it does with damaged ones."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf_support import read_tensors
from safetensors.torch import load_file, save_file

import pretrainer
from pretrainer.core.files import temporary_name
from pretrainer.model_io.gguf import arrays, export
from pretrainer.model_io.gguf.encoding import encode

from support import (
    continued,
    random_hf_model,
    refused,
    succeed,
    thorough,
    train,
)

Q8_0 = gguf.GGMLQuantizationType.Q8_0
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def model(tokenizer):
    """A Llama folder whose feed-forward has 48 units, which is no multiple of 32."""
    random_hf_model("llama", "model", tokenizer)
    return Path("model")


def exported(source, name, **options):
    pretrainer.export(source, f"{name}.gguf", **{"quantize": "f32"} | options)
    return read_tensors(f"{name}.gguf")


def change_weights(folder, changes):
    weights = load_file(folder / "model.safetensors") | changes
    kept = {name: x.clone() for name, x in weights.items() if x is not None}
    save_file(kept, folder / "model.safetensors")


def files_here():
    return sorted(path.name for path in Path().iterdir())


def test_the_result_describes_the_file_which_holds_no_local_path(model):
    result = succeed("export", model.absolute(), "new/out.gguf")
    content = Path("new/out.gguf").read_bytes()
    assert result["path"] == "new/out.gguf" and result["modelfile"] == "new/Modelfile"
    assert (result["type"], result["bytes"], result["notes"]) == ("f16", len(content), [])
    assert str(Path.cwd().parent).encode() not in content + Path("new/Modelfile").read_bytes()


@pytest.mark.parametrize(
    ("options", "matrices", "head", "tolerance"),
    [
        (["--dtype", "bf16"], "BF16", "BF16", 2**-8),
        (["--quantize", "F16"], "F16", "F16", 2**-11),
        (["--quantize", "Q8_0"], "Q8_0", "Q8_0", 1 / 200),
        *((["--quantize", name], name.upper(), "Q8_0", 1 / 7) for name in ("q4_0", "q4_1")),
        *((["--quantize", name], name.upper(), "Q8_0", 1 / 15) for name in ("q5_0", "q5_1")),
    ],
)
def test_each_type_rounds_the_matrices_that_it_can_hold(model, options, matrices, head, tolerance):
    result = succeed("export", model, "out.gguf", *options)
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader("out.gguf").tensors}
    quantized = matrices.startswith("Q")
    assert (types["blk.0.attn_q.weight"], types["output.weight"]) == (matrices, head)
    assert types["blk.0.ffn_down.weight"] == ("F16" if quantized else matrices)
    assert types["output_norm.weight"] == "F32"
    assert ("2 tensors in f16" in "".join(result["notes"])) == quantized
    rounded = read_tensors("out.gguf")
    for name, exact in exported(model, "exact").items():
        assert (rounded[name] - exact).abs().max() <= tolerance * exact.abs().max()


def test_q8_0_has_the_bytes_of_the_reference_implementation():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(50, 96)) * 10 ** rng.uniform(-8, 3, (50, 1))).astype(np.float32)
    values[0] = 0
    values[1] = np.tile([127, *np.arange(-15, 16) + 0.5], 3)  # halves, which round away from zero
    assert encode("x", values, Q8_0).tobytes() == gguf.quantize(values, Q8_0).tobytes()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a b.gguf", "--quantize", "q4_k_m"], "llama-quantize 'a b-f16.gguf' 'a b.gguf' Q4_K_M"),
        (["out.gguf", "--quantize", "q8"], "q8_0"),
        (["out.gguf", "--quantize", "q8_0", "--dtype", "bf16"], "Remove --dtype"),
        (["out.gguf", "--adapter"], "Remove --adapter"),
        (["out.gguf", "--shard-size", "1GB"], "Remove --shard-size"),
        (["out", "--quantize", "q8_0"], "ends in .gguf"),
        (["model/config.json/out.gguf"], "Cannot write to"),
    ],
)
def test_options_that_do_not_fit_are_refused(model, args, message):
    assert message in refused("export", model, *args)
    assert files_here() == ["model"]


def test_an_existing_file_is_kept(model):
    Path("out.gguf").write_text("mine")
    assert "already exists" in refused("export", model, "out.gguf")
    assert Path("out.gguf").read_text() == "mine"


def test_a_file_that_appears_during_the_export_is_kept(model, monkeypatch):
    write_file = export.write_file

    def write_while_others_do(*args):
        assert "Another export is writing out.gguf" in refused("export", model, "out.gguf")
        Path("out.gguf").write_text("mine")
        write_file(*args)

    monkeypatch.setattr(export, "write_file", write_while_others_do)
    with pytest.raises(pretrainer.UserError, match="already exists"):
        pretrainer.export(model, "out.gguf")
    assert Path("out.gguf").read_text() == "mine" and files_here() == ["model", "out.gguf"]


def test_what_a_killed_export_left_is_deleted_by_the_next_one_to_that_name(model):
    others = temporary_name("v1.gguf")
    for name in (temporary_name("v[1].gguf"), ".v[1].gguf.lock", others):
        Path(name).touch()
    pretrainer.export(model, "v[1].gguf")
    assert files_here() == [others, "Modelfile", "model", "v[1].gguf"]


def test_a_gguf_file_is_not_taken_for_a_model():
    Path("f16.gguf").write_bytes(b"GGUF")
    message = refused("export", "f16.gguf", "q8.gguf", "--quantize", "q8_0")
    assert "writes but does not read. Name the run" in message


def test_a_tokenizer_and_rope_scaling_can_be_supplied(tokenizer):
    random_hf_model("llama", "bare", vocab_size=tokenizer.size)
    tokenizer.save(Path("tokenizer"))
    assert "--tokenizer" in refused("export", "bare", "out.gguf")
    options = ("--tokenizer", "tokenizer", "--rope-scaling", "{type: linear, factor: 4}")
    assert succeed("export", "bare", "out.gguf", *options)["context_length"] == 4 * 64
    assert gguf.GGUFReader("out.gguf").fields["llama.rope.scaling.factor"].contents() == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({DOWN: torch.full((32, 48), 1e5)}, "too large for f16. Use --quantize bf16"),
        ({DOWN: torch.full((32, 48), torch.nan)}, "not finite"),
        ({DOWN: torch.full((32, 48), -torch.inf)}, "not finite"),
        ({DOWN: torch.zeros(48, 32)}, f"{DOWN} has another shape"),
        ({DOWN: torch.zeros(32, 48, dtype=torch.int8)}, "the dtype I8"),
        ({DOWN: None}, f"it lacks {DOWN}"),
        ({DOWN.replace("weight", "bias"): torch.ones(32)}, "unexpected .*down_proj.bias"),
        ({DOWN.replace("1", "2"): torch.ones(32, 48)}, "unexpected model.layers.2"),
    ],
)
def test_weights_that_cannot_be_written_leave_no_file(model, changes, message):
    change_weights(model, changes)
    with pytest.raises(pretrainer.UserError, match=message):
        pretrainer.export(model, "out.gguf")
    assert files_here() == ["model"]


def test_a_stored_head_that_contradicts_the_tie_is_refused(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert "they differ" in refused("export", model, "out.gguf")


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_pickles_shards_and_small_blocks_give_the_same_tensors(tokenizer, monkeypatch, family):
    reference = random_hf_model(family, "plain", tokenizer, tie_word_embeddings=True).bfloat16()
    reference.save_pretrained("plain")
    expected = exported("plain", "plain")
    embeddings = reference.get_input_embeddings().weight.detach().float()
    assert torch.equal(expected["token_embd.weight"], embeddings)
    for name in ("pickled", "sharded"):
        shutil.copytree("plain", name, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(reference.state_dict(), "pickled/pytorch_model.bin")
    reference.save_pretrained("sharded", max_shard_size="20kB")
    monkeypatch.setattr(arrays, "BLOCK_VALUES", 5 * 32)  # blocks end in the middle of a head
    for name in ("pickled", "sharded"):
        torch.testing.assert_close(exported(name, name), expected, rtol=0, atol=0)


def assert_checkpoint_equals_export(run):
    checkpoint = max(Path(run, "checkpoints").glob("step-*"))
    expected = exported(Path(run, "model"), "from-export")
    torch.testing.assert_close(exported(checkpoint, "from-checkpoint"), expected)
    return expected


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "implementation"),
    [("gpt2", "transformers"), ("llama", "auto"), *thorough(("qwen3", "transformers"))],
)
def test_a_lora_checkpoint_is_merged_as_in_the_runs_export(
    corpus, tokenizer, family, implementation
):
    random_hf_model(family, "base", tokenizer)
    lora = ("model.lora={rank: 4, alpha: 6}", "optim.lr=0.02", "train.steps=4")
    continued("base", corpus, "run", f"model.implementation={implementation}", *lora)
    merged, name = assert_checkpoint_equals_export("run"), "blk.0.ffn_up.weight"
    assert (merged[name] - exported("base", "base")[name]).abs().max() > 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("split", ["parallel.shard=true", "parallel.tensor=2"])
def test_a_sharded_checkpoint_is_assembled(corpus, monkeypatch, split):
    train(corpus, "run", "train.steps=3", "parallel.processes=2", split)
    assert len(list(Path("run/checkpoints").glob("step-*/model*.safetensors"))) > 1
    monkeypatch.setattr(arrays, "BLOCK_VALUES", 5 * 32)
    assert_checkpoint_equals_export("run")


@pytest.mark.thorough
def test_a_run_on_an_object_store_is_exported(trained, s3):
    s3.put(str(trained), "bucket/run", recursive=True)
    torch.testing.assert_close(exported("s3://bucket/run", "remote"), exported(trained, "local"))
    assert "local disk" in refused("export", trained, "s3://bucket/out.gguf")


def test_no_tensor_is_held_whole(tokenizer):
    sizes = {"vocab_size": 20_000, "hidden_size": 512, "num_hidden_layers": 1}
    random_hf_model("llama", "model", tokenizer, tie_word_embeddings=True, **sizes)
    pretrainer.export("model", "first.gguf")  # this imports what the export needs
    tracemalloc.start()
    try:
        pretrainer.export("model", "out.gguf", quantize="q8_0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * 20_000 * 512 * 4


@pytest.mark.integration
def test_the_export_imports_neither_torch_nor_transformers(trained):
    script = """
import sys
from pretrainer.cli.main import main
assert [main(["export", model, f"{n}.gguf"]) for n, model in enumerate(sys.argv[1:])] == [0, 0]
assert not {"torch", "transformers"} & set(sys.modules)
"""
    checkpoint = max((trained / "checkpoints").glob("step-*"))
    subprocess.run([sys.executable, "-c", script, trained, checkpoint], check=True)
