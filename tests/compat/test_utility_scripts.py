"""The command lines of TencentPretrain's `scripts/` folder."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import pretrainer

from pictures import media_corpus
from support import refused, succeed
from tencent_files import config_file, tencent_corpus, word_list


def script(name, *flags):
    return succeed("tencentpretrain", f"scripts/{name}.py", *flags)


def flags_of(folder):
    flags = ["--config_path", folder / "config.json", "--vocab_path", folder / "vocab.txt"]
    return [*flags, "--load_model_path", folder / "model.bin", "--test_path", "in.txt"]


def test_vocabularies_are_built_compared_and_adapted(reference):
    Path("corpus").write_text("b the b\nthe b zebra")
    script(
        "build_vocab", "--corpus_path", "corpus", "--delimiter", "space", "--output_path", "new.txt"
    )
    assert Path("new.txt").read_text().splitlines()[100:] == [
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "b",
        "the",
        "zebra",
    ]
    folder = reference / "models/gpt2"
    assert (
        script("diff_vocab", "--vocab_1", "new.txt", "--vocab_2", folder / "vocab.txt")[
            "only_first"
        ]
        == 1
    )
    flags = ["--old_vocab_path", folder / "vocab.txt", "--new_vocab_path", "new.txt"]
    script(
        "dynamic_vocab_adapter",
        *flags,
        "--old_model_path",
        folder / "model.bin",
        "--new_model_path",
        "a.bin",
    )
    for out, model, listed in (
        ("a", "a.bin", "new.txt"),
        ("old", folder / "model.bin", folder / "vocab.txt"),
    ):
        succeed(
            "tencentpretrain",
            "import",
            model,
            out,
            "--config_path",
            folder / "config.json",
            "--vocab_path",
            listed,
        )
    script("dynamic_vocab_adapter", *flags, "--old_model_path", "old", "--new_model_path", "b")
    torch.testing.assert_close(load_file("a/model.safetensors"), load_file("b/model.safetensors"))
    vectors = [pretrainer.embed(x, "the b")["embeddings"] for x in ("a", "old")]
    np.testing.assert_allclose(*vectors, atol=1e-6)


def test_tied_tensors_are_averaged_once():
    for value in (0, 4):
        tied = torch.full((2, 2), float(value))
        torch.save({"a": tied, "b": tied}, f"{value}.bin")
    script("average_models", "--model_list_path", "0.bin", "4.bin", "--output_model_path", "0.bin")
    assert [x.tolist() for x in load_file("0.bin/model.safetensors").values()] == [[[2, 2]] * 2] * 2
    assert Path("0.bin.old-1").is_file()


def test_an_encoder_fills_blanks_and_gives_vectors(reference):
    flags = flags_of(folder := reference / "models/bert")
    Path("in.txt").write_text("the a b\n\nc [MASK] d\n")
    script("cloze_test", *flags, "--prediction_path", "out", "--topn", 3)
    drawn, guesses, answer, _, typed, *_ = Path("out").read_text().splitlines()
    assert drawn.replace("[MASK]", answer.removeprefix("Correct answer: ")) == "the a b"
    assert len(guesses.split()) == 2 + 3 and typed == "c [MASK] d"
    script("extract_features", *flags, "--prediction_path", "out", "--whitening_size", 2)
    assert np.load("out").shape == (3, 2)
    embeddings = torch.load(folder / "model.bin", weights_only=True)[
        "embedding.word.embedding.weight"
    ]
    tokens = (folder / "vocab.txt").read_text().splitlines()
    script("extract_embeddings", *flags[2:6], "--word_embedding_path", "out")
    head, *rows = (line.split() for line in Path("out").read_text().splitlines())
    assert head == ["200", "32"] and torch.tensor([list(map(float, x[1:])) for x in rows]).equal(
        embeddings
    )
    best = script("topn_words_indep", *flags[2:])["nearest"][0][0]
    cosine = torch.cosine_similarity(
        embeddings[tokens.index("the")], embeddings[tokens.index(best["token"])], 0
    )
    assert best["score"] == pytest.approx(float(cosine), abs=1e-5)
    Path("in.txt").write_text("a\tthe a b\n")
    Path("some.txt").write_text("a\nb\nc\n")
    actual = script("topn_words_dep", *flags, "--cand_vocab_path", "some.txt")["nearest"][0]
    assert sorted(x["token"] for x in actual) == ["b", "c"]


@pytest.mark.parametrize(
    ("name", "model"), [("generate_lm", "llama"), ("generate_seq2seq_deepspeed", "bart")]
)
def test_every_line_is_continued_or_answered(reference, name, model):
    Path("in.txt").write_text("the a\nb c\n")
    lengths = ["--seq_length", 8, "--tgt_seq_length", 6]
    script(
        name,
        *flags_of(folder := reference / "models" / model),
        "--prediction_path",
        "out",
        "--top_k",
        1,
        *lengths,
    )
    succeed("tencentpretrain", "import", folder / "model.bin", "m", *flags_of(folder)[:4])
    lines = Path("out").read_text().splitlines()
    greedy = pretrainer.generate("m", "b c", max_new_tokens=5)["text"]
    assert lines[::2] == ["the a", "b c"]
    assert lines[3] == (f"b c{greedy}" if model == "llama" else greedy)


@pytest.mark.integration
def test_talk2face_writes_only_vq_tokens_or_only_text():
    config_file(
        mask="prefix",
        image_height=16,
        image_width=16,
        patch_size=8,
        image_tokenizer={"image_vocab_size": 8},
    )
    flags = [
        "--vocab_path",
        word_list(),
        "--corpus_path",
        tencent_corpus("dalle"),
        "--seq_length",
        24,
    ]
    succeed("tencentpretrain", "preprocess", *flags, "--data_processor", "dalle")
    flags = [*flags[:2], "--config_path", "config.json", "--total_steps", 1, "--batch_size", 2]
    succeed("tencentpretrain", "pretrain", *flags, "--output_model_path", "m")
    Path("in.txt").write_text("a heron\n")
    flags = ["--load_model_path", "m", "--samples_num", 2, "--text_prefix_path", "in.txt"]
    assert script("generate_talk2face", *flags, "--prompt", "to_image")["images"] == [
        "output-0.jpg",
        "output-1.jpg",
    ]
    assert Image.open("output-1.jpg").size == (16, 16)
    texts = script("generate_talk2face", *flags, "--image_prefix_path", "output-0.jpg")["texts"]
    assert [text[:7] for text in texts] == ["a heron"] * 2


def test_a_librispeech_folder_is_listed():
    media_corpus("transcribed", 2)
    Path("transcribed-0/a.trans.txt").write_text("0 ONE TWO\n1 THREE\n")
    flags = [
        "--input_path",
        "transcribed-0",
        "--output_file",
        "a.tsv",
        "--ext",
        "wav",
        "--add_column",
    ]
    script("prepare_librispeech_data", *flags)
    assert Path("a.tsv").read_text().splitlines()[:2] == [
        "text\twav_path",
        "one two\ttranscribed-0/0.wav",
    ]
    assert "LightGBM" in refused("tencentpretrain", "run_lgb")
