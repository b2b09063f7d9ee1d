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


def import_words(folder, out="out", model=None):
    words = ["--config_path", folder / "config.json"]
    words += ["--vocab_path", folder / "vocab.txt"] * (folder / "vocab.txt").exists()
    return ["tencentpretrain", "import", model or folder / "model.bin", out, *words]


def weights_of(out):
    return load_weights(find_model(out)).weights()


def batch_of(expected, name):
    real, pixels = expected["seg"] > 0, expected.get("pixels")
    batch = {
        "inputs": expected.get("input_ids", 0 * expected["seg"]),
        "inputs.lengths": real.sum(1),
    }
    batch["segments"] = (expected["seg"] - 1).clamp(min=0)
    if name == "vilt":  # our rows have their padding after the image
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
    return batch | ({} if pixels is None else {"pixels": pixels.permute(0, 2, 3, 1)})


@pytest.mark.parametrize("name", MODELS.split())
@torch.no_grad()
def test_each_model_gives_that_tools_outputs(theirs, name):
    folder = theirs / "models" / name
    assert succeed(*import_words(folder), *["--seq_length=24"] * (name == "vilt"))["path"] == "out"
    model, expected = load_weights(find_model("out")), load_file(folder / "expected.safetensors")
    outputs = model(batch := batch_of(expected, name), returns="logits")
    ours = {"encoder_hidden": model.encode(sequence_batch(batch))}
    names = {"sp": "sp_logits", "backward": "backward_logits"}
    ours |= {names.get(head, "logits"): values for head, values in outputs.items()}
    if name == "clip":
        vectors, scale = ours["logits"]
        ours["logits"] = scale * vectors[:, 0] @ vectors[:, 1].T
        ours["image_hidden"] = model.encode(sequence_batch(batch, "pair_inputs"), second=True)
    assert {
        key for key in expected if key.endswith("logits") and "unpadded" not in key
    } <= ours.keys()
    for key, values in ours.items():
        side = "image_seg" if key == "image_hidden" else "seg"
        side = "tgt_seg" if key == "logits" and "tgt_seg" in expected else side
        for row, real in enumerate(expected[side] > 0):
            found, true = values[row], expected[key][row]
            if found.ndim == 2:
                found, true = found[: real.sum()], true[real]
            if row and f"unpadded_{key}" in expected:
                true = expected[f"unpadded_{key}"][0][: len(found)]
            torch.testing.assert_close(
                found, true, atol=1e-4, rtol=0, msg=lambda x, key=key: f"{key}: {x}"
            )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bert", "MaskedLM"),
        ("albert", "MaskedLM"),
        ("classifier", "SequenceClassification"),
        ("gpt2", "CausalLM"),
        ("llama", "CausalLM"),
    ],
)
@torch.no_grad()
def test_transformers_gives_them_too(theirs, name, kind):
    succeed(*import_words(folder := theirs / "models" / name))
    model, expected = (
        getattr(transformers, f"AutoModelFor{kind}").from_pretrained("out"),
        load_file(folder / "expected.safetensors"),
    )
    more = {} if kind == "CausalLM" else {"token_type_ids": expected["seg"][:1] - 1}
    found = model(expected["input_ids"][:1], **more).logits
    torch.testing.assert_close(found, expected["logits"][:1], atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained("out")("")["input_ids"] == [101, 102]


def test_older_names_blocks_and_deepspeeds_folder_hold_the_same_model(theirs):
    succeed(*import_words(folder := theirs / "models/bert", "plain"))
    state = torch.load(folder / "model.bin", weights_only=True)
    older = dict(state)
    for new, old in (
        *(("word.embedding", "word_embedding"), ("pos.embedding", "position_embedding")),
        *(("seg.embedding", "segment_embedding"), ("mlm.linear", "mlm_linear")),
        *(("mlm.layer_norm", "layer_norm"), ("sp.linear", "nsp_linear")),
    ):
        older = {key.replace(new, old): value for key, value in older.items()}
    torch.save(older, "older.bin", _use_new_zipfile_serialization=False)
    homes = {key: f"tencentpretrain_model-{n % 3}.bin" for n, key in enumerate(state)}
    Path("blocks").mkdir()
    for file in set(homes.values()):
        torch.save({key: state[key] for key in state if homes[key] == file}, f"blocks/{file}")
    Path("blocks/tencentpretrain_model.bin.index.json").write_text(
        json.dumps({"weight_map": homes})
    )
    Path("deepspeed/9").mkdir(parents=True)
    Path("deepspeed/latest").write_text("9")
    torch.save({"module": state, "global_steps": 9}, "deepspeed/9/mp_rank_00_model_states.pt")
    save_file({key: x.clone() for key, x in state.items()}, "safe.bin")
    flags = ["--input_model_path", "older.bin", "--output_model_path", "ours", "--block_size", 1]
    succeed("tencentpretrain", "convert_model_into_blocks", *flags)
    for name in ("older.bin", "blocks", "deepspeed", "safe.bin", "ours"):
        succeed(*import_words(folder, f"{name}-out", name))
        torch.testing.assert_close(weights_of(f"{name}-out"), weights_of("plain"), rtol=0, atol=0)
    shutil.copy("deepspeed/9/mp_rank_00_model_states.pt", "deepspeed/9/mp_rank_01_model_states.pt")
    assert "in pieces" in refused(*import_words(folder, "x", "deepspeed"))


def test_adapters_are_merged_before_the_rows_are_reordered(theirs):
    folder, layer = theirs / "models/llama", "encoder.transformer.1.self_attn.linear_layers.0"
    state, down, up = (
        torch.load(folder / "model.bin", weights_only=True),
        torch.randn(4, 32),
        torch.randn(32, 4),
    )
    torch.save({f"{layer}.lora_A": down, f"{layer}.lora_B": up}, "lora.bin")
    torch.save(state | {f"{layer}.weight": state[f"{layer}.weight"] + 2 * up @ down}, "merged.bin")
    succeed(
        *import_words(folder, "a"), "--lora_pretrained_model_path", "lora.bin", "--lora_alpha", 8
    )
    succeed(*import_words(folder, "b", "merged.bin"))
    torch.testing.assert_close(weights_of("a"), weights_of("b"))
    assert "adapts" in refused(*import_words(folder, "c", "lora.bin"))


def test_a_tied_t5_is_scaled_as_transformers_expects(theirs):
    state = torch.load((folder := theirs / "models/t5") / "model.bin", weights_only=True)
    table = state["target.lm.output_layer.weight"] = state["embedding.word.embedding.weight"]
    torch.save(state, "tied.bin")
    succeed(*import_words(folder, "out", "tied.bin"))
    model, expected = (
        transformers.T5ForConditionalGeneration.from_pretrained("out"),
        load_file(folder / "expected.safetensors"),
    )
    found = model(expected["input_ids"][:1], decoder_input_ids=expected["tgt_input_ids"][:1]).logits
    torch.testing.assert_close(found, expected["decoder_hidden"][:1] @ table.T, atol=1e-4, rtol=0)


def test_what_does_not_match_is_named(theirs):
    words = import_words(folder := theirs / "models/bert")
    assert "it lacks encoder.transformer.2." in refused(*words, "--layers_num", 3)
    assert "the unused encoder.transformer.1." in refused(*words, "--layers_num=1")
    assert "has the shape (80, 32)" in refused(*words, "--feedforward_size", 64)
    Path("short.txt").write_text("[PAD]\n[UNK]\n")
    assert "200 rows" in refused(*words, "--vocab_path", "short.txt")
    assert "ALiBi" in command(*import_words(folder, "bloom"), "--alibi_position_embedding").err
    torch.save(
        torch.load(folder / "model.bin", weights_only=True) | {"step": torch.ones(1)}, "more.bin"
    )
    assert "Not importing step." in command(*import_words(folder, "more", "more.bin")).err
    Path("code.bin").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    assert "code.bin" in refused(*import_words(folder, "out", "code.bin"))
    assert not Path("ran").exists() and not Path("out").exists()
