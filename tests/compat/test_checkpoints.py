"""Imported TencentPretrain checkpoints compute what they computed in TencentPretrain."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights
from pretrainer.models.model import sequence_batch

from support import command, refused, succeed

MODELS = (
    "bert albert classifier gpt2 llama lstm gatedcnn bilstm t5 bart transformer s2t vit clip vilt"
)


def import_args(folder, out="out", model=None):
    argv = ["--config_path", folder / "config.json"]
    if (folder / "vocab.txt").exists():
        argv += ["--vocab_path", folder / "vocab.txt"]
    return ["tencentpretrain", "import", model or folder / "model.bin", out, *argv]


def weights_of(out):
    return load_weights(find_model(out)).weights()


def batch_of(expected, name):
    """Turn the inputs that TencentPretrain was given into a Pretrainer batch."""
    real = expected["seg"] > 0
    batch = {
        "inputs": expected.get("input_ids", 0 * expected["seg"]),
        "inputs.lengths": real.sum(1),
    }
    batch["segments"] = (expected["seg"] - 1).clamp(min=0)
    if name == "vilt":  # Pretrainer pads after the image
        order = (~real).byte().argsort(dim=1, stable=True)
        inputs = torch.cat([batch["inputs"], torch.zeros(2, 17, dtype=torch.long)], 1)
        batch |= {"inputs": inputs.gather(1, order), "segments": batch["segments"].gather(1, order)}
    if name == "clip":
        batch["pair_inputs"] = 0 * expected["image_seg"]
    if name == "s2t":
        batch |= {"frames": expected["features"], "frames.lengths": expected["feature_lengths"]}
    if "tgt_seg" in expected:
        batch["decoder_inputs"] = expected["tgt_input_ids"]
        batch["decoder_inputs.lengths"] = expected["tgt_seg"].sum(1)
    if "pixels" in expected:
        batch["pixels"] = expected["pixels"].permute(0, 2, 3, 1)
    return batch


@pytest.mark.parametrize("name", MODELS.split())
@torch.no_grad()
@pytest.mark.integration
def test_each_model_gives_the_outputs_of_tencentpretrain(reference, name):
    folder = reference / "models" / name
    extra = ["--seq_length=24"] if name == "vilt" else []
    assert succeed(*import_args(folder), *extra)["path"] == "out"
    model = load_weights(find_model("out"))
    expected = load_file(folder / "expected.safetensors")
    batch = batch_of(expected, name)
    outputs = model(batch, returns="logits")
    computed = {"encoder_hidden": model.encode(sequence_batch(batch))}
    names = {"sp": "sp_logits", "backward": "backward_logits"}
    computed |= {names.get(head, "logits"): values for head, values in outputs.items()}
    if name == "clip":
        vectors, scale = computed["logits"]
        computed["logits"] = scale * vectors[:, 0] @ vectors[:, 1].T
        computed["image_hidden"] = model.encode(sequence_batch(batch, "pair_inputs"), second=True)
    assert {
        key for key in expected if key.endswith("logits") and "unpadded" not in key
    } <= computed.keys()
    for key, values in computed.items():
        side = "image_seg" if key == "image_hidden" else "seg"
        side = "tgt_seg" if key == "logits" and "tgt_seg" in expected else side
        for row, real in enumerate(expected[side] > 0):
            actual, target = values[row], expected[key][row]
            if actual.ndim == 2:
                actual, target = actual[: real.sum()], target[real]
            if row and f"unpadded_{key}" in expected:
                target = expected[f"unpadded_{key}"][0][: len(actual)]
            torch.testing.assert_close(
                actual, target, atol=1e-4, rtol=0, msg=lambda x, key=key: f"{key}: {x}"
            )


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("bert", "MaskedLM"),
        ("albert", "MaskedLM"),
        ("classifier", "SequenceClassification"),
        ("gpt2", "CausalLM"),
        ("llama", "CausalLM"),
    ],
)
@torch.no_grad()
def test_transformers_gives_the_same_outputs(reference, name, auto_class):
    succeed(*import_args(folder := reference / "models" / name))
    model = getattr(transformers, f"AutoModelFor{auto_class}").from_pretrained("out")
    expected = load_file(folder / "expected.safetensors")
    extra = {} if auto_class == "CausalLM" else {"token_type_ids": expected["seg"][:1] - 1}
    actual = model(expected["input_ids"][:1], **extra).logits
    torch.testing.assert_close(actual, expected["logits"][:1], atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained("out")("")["input_ids"] == [101, 102]


def test_legacy_names_split_files_and_deepspeed_folders_import_the_same_weights(reference):
    succeed(*import_args(folder := reference / "models/bert", "plain"))
    state = torch.load(folder / "model.bin", weights_only=True)
    older = dict(state)
    for new, old in (
        *(("word.embedding", "word_embedding"), ("pos.embedding", "position_embedding")),
        *(("seg.embedding", "segment_embedding"), ("mlm.linear", "mlm_linear")),
        *(("mlm.layer_norm", "layer_norm"), ("sp.linear", "nsp_linear")),
    ):
        older = {key.replace(new, old): value for key, value in older.items()}
    torch.save(older, "older.bin", _use_new_zipfile_serialization=False)
    weight_map = {key: f"tencentpretrain_model-{n % 3}.bin" for n, key in enumerate(state)}
    Path("blocks").mkdir()
    for file in set(weight_map.values()):
        torch.save({key: state[key] for key in state if weight_map[key] == file}, f"blocks/{file}")
    Path("blocks/tencentpretrain_model.bin.index.json").write_text(
        json.dumps({"weight_map": weight_map})
    )
    Path("deepspeed/9").mkdir(parents=True)
    Path("deepspeed/latest").write_text("9")
    torch.save({"module": state, "global_steps": 9}, "deepspeed/9/mp_rank_00_model_states.pt")
    save_file({key: x.clone() for key, x in state.items()}, "safe.bin")
    flags = ["--input_model_path", "older.bin", "--output_model_path", "resaved", "--block_size", 1]
    succeed("tencentpretrain", "convert_model_into_blocks", *flags)
    for name in ("older.bin", "blocks", "deepspeed", "safe.bin", "resaved"):
        succeed(*import_args(folder, f"{name}-out", name))
        torch.testing.assert_close(weights_of(f"{name}-out"), weights_of("plain"), rtol=0, atol=0)
    shutil.copy("deepspeed/9/mp_rank_00_model_states.pt", "deepspeed/9/mp_rank_01_model_states.pt")
    assert "sharded by rank" in refused(*import_args(folder, "x", "deepspeed"))


def test_adapters_are_merged_before_the_rows_are_reordered(reference):
    folder = reference / "models/llama"
    layer = "encoder.transformer.1.self_attn.linear_layers.0"
    state = torch.load(folder / "model.bin", weights_only=True)
    down, up = torch.randn(4, 32), torch.randn(32, 4)
    torch.save({f"{layer}.lora_A": down, f"{layer}.lora_B": up}, "lora.bin")
    torch.save(state | {f"{layer}.weight": state[f"{layer}.weight"] + 2 * up @ down}, "merged.bin")
    succeed(
        *import_args(folder, "a"), "--lora_pretrained_model_path", "lora.bin", "--lora_alpha", 8
    )
    succeed(*import_args(folder, "b", "merged.bin"))
    torch.testing.assert_close(weights_of("a"), weights_of("b"))
    assert "adapts" in refused(*import_args(folder, "c", "lora.bin"))


def test_a_tied_t5_is_scaled_as_transformers_expects(reference):
    state = torch.load((folder := reference / "models/t5") / "model.bin", weights_only=True)
    embedding = state["target.lm.output_layer.weight"] = state["embedding.word.embedding.weight"]
    torch.save(state, "tied.bin")
    succeed(*import_args(folder, "out", "tied.bin"))
    model = transformers.T5ForConditionalGeneration.from_pretrained("out")
    expected = load_file(folder / "expected.safetensors")
    actual = model(
        expected["input_ids"][:1], decoder_input_ids=expected["tgt_input_ids"][:1]
    ).logits
    torch.testing.assert_close(
        actual, expected["decoder_hidden"][:1] @ embedding.T, atol=1e-4, rtol=0
    )


def test_a_mismatch_between_config_and_checkpoint_is_named(reference):
    argv = import_args(folder := reference / "models/bert")
    assert "it lacks encoder.transformer.2." in refused(*argv, "--layers_num", 3)
    assert "the unused encoder.transformer.1." in refused(*argv, "--layers_num=1")
    assert "has the shape (80, 32)" in refused(*argv, "--feedforward_size", 64)
    Path("short.txt").write_text("[PAD]\n[UNK]\n")
    assert "200 rows" in refused(*argv, "--vocab_path", "short.txt")
    assert "ALiBi" in command(*import_args(folder, "bloom"), "--alibi_position_embedding").err
    torch.save(
        torch.load(folder / "model.bin", weights_only=True) | {"step": torch.ones(1)}, "more.bin"
    )
    assert "Not importing step." in command(*import_args(folder, "more", "more.bin")).err
    Path("code.bin").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    assert "code.bin" in refused(*import_args(folder, "out", "code.bin"))
    assert not Path("ran").exists() and not Path("out").exists()
