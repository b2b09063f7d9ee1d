"""TencentPretrain's fine-tuning and inference command lines."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import pretrainer
from pretrainer.objectives.config import ALIASES

from support import refused, succeed
from task_files import task_file
from tencent_files import config_file, word_list

pytestmark = pytest.mark.integration

DECODER = {"decoder": "transformer", "decoder_layers_num": 1, "tgt_embedding": ["word", "pos"]}
CONFIGS = {
    "text2text": DECODER,
    "speech2text": DECODER
    | {"embedding": ["speech", "pos"], "conv_channels": [8, 64], "max_audio_frames": 400},
    "image_classifier": {
        "embedding": ["patch", "pos"],
        "image_height": 16,
        "image_width": 16,
        "patch_size": 8,
    },
}
SCRIPTS = (
    "classifier classifier_multi_label classifier_siamese classifier_prompt classifier_mt "
    "regression dbqa simcse ner cmrc c3 chid text2text image_classifier speech2text"
)


def run(script, *flags):
    return succeed(
        "tencentpretrain",
        script,
        "--vocab_path",
        word_list(),
        "--config_path",
        "config.json",
        *flags,
    )


def task_flags(script, train):
    if script == "ner":
        tags = {
            x for line in train.read_text().splitlines()[1:] for x in line.split("\t")[1].split()
        }
        Path("tags.json").write_text(json.dumps({tag: n for n, tag in enumerate(sorted(tags))}))
        return ["--label2id_path", "tags.json", "--crf_target"]
    if script == "classifier_prompt":
        prompt = {
            "template": "[TEXT_A] it was [ANS]",
            "answer_words": {"good": "good", "bad": "bad"},
        }
        Path("prompts.json").write_text(json.dumps({"mood": prompt}))
        return ["--prompt_path", "prompts.json", "--prompt_id", "mood"]
    return []


@pytest.mark.parametrize("script", SCRIPTS.split())
def test_each_task_trains_and_predicts(script):
    task = ALIASES.get(script, script)
    config_file(**CONFIGS.get(task, {}))
    train, dev = task_file(task, "train", 24), task_file(task, "dev", 12)
    data = ["--train_path", train, "--dev_path", dev, "--test_path", dev]
    extra = task_flags(script, train)
    if task == "multi_task":
        data, dev = ["--dataset_path_list", "classifier", "animals"], "animals/dev.tsv"
    if task == "cloze":
        for part, path in (("train", train), ("dev", dev)):
            records = list(map(json.loads, path.read_text().splitlines()))
            Path(f"{part}.json").write_text(
                json.dumps({k: x for r in records for k, x in r.pop("answers").items()})
            )
            path.write_text("\n".join(map(json.dumps, records)))
        data = [*data[:4], "--train_answer_path", "train.json", "--dev_answer_path", "dev.json"]
    result = run(
        f"finetune/run_{script}.py",
        *data,
        *extra,
        "--epochs_num",
        1,
        "--output_model_path",
        "m.bin",
    )
    assert result["finished"] and result["model"] == "m.bin"
    if "--test_path" in data:
        assert result["test"]["loss"] == pytest.approx(result["valid"]["loss"], rel=1e-4)
    if script != "simcse":
        files = ["--load_model_path", "m.bin", "--test_path", dev, "--prediction_path", "p.txt"]
        beams = ["--beam_width", 1] if task == "speech2text" else []
        run(f"run_{'classifier' if script == 'dbqa' else script}_infer", *files, *extra, *beams)
        assert Path("p.txt").read_text() == pretrainer.predict("m.bin", dev)["text"]


def test_grid_search_and_cross_validation_scripts():
    config_file()
    train, dev = task_file("classifier", "train", 24), task_file("classifier", "dev", 12)
    lists = ["--batch_size_list", 8, "--learning_rate_list", 1e-9, 3e-3, "--epochs_num_list", 25]
    best = run(
        "run_classifier_grid",
        "--train_path",
        train,
        "--dev_path",
        dev,
        *lists,
        "--use_adv",
        "--fgm_epsilon",
        0.01,
    )
    assert len(best["trials"]) == 2 and best["settings"]["optim.lr"] == 3e-3
    flags = ["--folds_num", 2, "--train_features_path", "train.npy", "--output_model_path", "m.bin"]
    run("run_classifier_cv", "--train_path", train, *flags)
    flags = ["--folds_num", 2, "--test_features_path", "test.npy", "--load_model_path", "m.bin"]
    run("run_classifier_cv_infer", "--test_path", dev, "--labels_num", 2, *flags)
    per_fold = [
        [x["prob"] for x in pretrainer.predict(f"m-fold_{n}.bin", dev)["predictions"]]
        for n in range(2)
    ]
    assert np.load("train.npy").shape == (24, 2)
    np.testing.assert_allclose(np.load("test.npy"), np.mean(per_fold, 0), atol=1e-6)


@pytest.fixture
def model(reference):
    """The folder and flags of a TencentPretrain classifier, and its tensors without the head."""
    folder = reference / "models/classifier"
    flags = ["--config_path", folder / "config.json", "--vocab_path", folder / "vocab.txt"]
    state = torch.load(folder / "model.bin", weights_only=True)
    return folder, flags, {key: x for key, x in state.items() if not key.startswith("output")}


def infer(script, flags, name, data, *more):
    files = ["--load_model_path", name, "--test_path", data, "--prediction_path", "p.tsv"]
    succeed("tencentpretrain", f"run_{script}_infer", *flags, *files, *more)
    return [line.split("\t") for line in Path("p.tsv").read_text().splitlines()]


def test_an_imported_classifier_predicts_and_fine_tunes(model):
    folder, flags, _ = model
    Path("a.tsv").write_text(
        "label\ttext_a\ttext_b\n" + "0\tthe ferry\ta b\n1\tc d\te\n2\tf\tg h\n" * 2
    )
    header, first, *_ = infer(
        "classifier", flags, folder / "model.bin", "a.tsv", "--labels_num", 3, "--output_logits"
    )
    succeed("tencentpretrain", "import", folder / "model.bin", "out", *flags)
    pair = transformers.AutoTokenizer.from_pretrained("out")(
        "the ferry", "a b", return_tensors="pt"
    )
    expected = transformers.AutoModelForSequenceClassification.from_pretrained("out")(
        **pair
    ).logits[0]
    assert header == ["label", "logits"] and first[0] == str(int(expected.argmax()))
    assert list(map(float, first[1].split())) == pytest.approx(expected.tolist(), abs=1e-4)
    files = ["--load_model_path", "out", "--test_path", "a.tsv", "--prediction_path"]
    assert "--labels_num" in refused(
        "tencentpretrain", "run_classifier_infer", *files, "p", "--labels_num", 2
    )
    assert "--prediction_path" in refused(
        "tencentpretrain", "run_classifier_infer", *files, "a.tsv"
    )
    Path("b.tsv").write_text("label\ttext_a\ttext_b\n0\ta heron\tc\n")
    data = ["--train_path", "a.tsv", "--dev_path", "b.tsv", "--learning_rate", 1e-9]
    succeed(
        "tencentpretrain",
        "run_classifier",
        *flags,
        *data,
        "--pretrained_model_path",
        folder / "model.bin",
    )
    torch.testing.assert_close(
        *(load_file(f"{x}/model.safetensors") for x in ("out", "models/finetuned_model.bin"))
    )


def layer(name, outputs, inputs=32):
    return {f"{name}.weight": torch.randn(outputs, inputs), f"{name}.bias": torch.randn(outputs)}


def test_the_other_task_heads_are_imported(model):
    """Each head is compared with its formula, applied to the encoder's hidden states."""
    folder, flags, body = model
    succeed("tencentpretrain", "import", folder / "model.bin", "out", *flags)
    Path("a.tsv").write_text("text_a\ttext_b\nthe ferry\ta b\n")
    Path("b.tsv").write_text("text_a\nthe ferry\n")
    u, v = torch.tensor(
        pretrainer.embed("out", ["the ferry", "a b"], pooling="first")["embeddings"]
    )

    def linear(state, name, values):
        return state[f"{name}.weight"] @ values + state[f"{name}.bias"]

    state = body | layer("output_layer_1", 32) | layer("output_layer_2", 1)
    torch.save(state, "regression.bin")
    expected = linear(state, "output_layer_2", linear(state, "output_layer_1", u).tanh())
    assert float(infer("regression", flags, "regression.bin", "b.tsv")[1][0]) == pytest.approx(
        float(expected), abs=1e-3
    )

    state = body | {
        k: x
        for n in range(2)
        for k, x in (
            layer(f"output_layers_1.{n}", 32) | layer(f"output_layers_2.{n}", 2 + n)
        ).items()
    }
    torch.save(state, "mt.bin")
    actual = infer(
        "classifier_mt", flags, "mt.bin", "b.tsv", "--labels_num_list", 2, 3, "--output_logits"
    )[1][1]
    expected = linear(state, "output_layers_2.1", linear(state, "output_layers_1.1", u).tanh())
    assert list(map(float, actual.split("|")[1].split())) == pytest.approx(
        expected.tolist(), abs=1e-3
    )

    stream = json.loads((folder / "config.json").read_text())
    dual = {
        "embedding": ["dual"],
        "encoder": "dual",
        "stream_0": stream,
        "stream_1": stream,
        "tie_weights": True,
    }
    Path("dual.json").write_text(json.dumps(dual))
    state = {
        key.replace(".", f".{key.partition('.')[0]}_{n}.", 1): x
        for key, x in body.items()
        for n in range(2)
    }
    torch.save(state := state | layer("classifier", 2, 128), "siamese.bin")
    actual = infer(
        "classifier_siamese",
        [*flags, "--config_path", "dual.json"],
        "siamese.bin",
        "a.tsv",
        "--output_logits",
    )
    expected = linear(state, "classifier", torch.cat([u, v, (u - v).abs(), u * v]))
    assert list(map(float, actual[1][1].split())) == pytest.approx(expected.tolist(), abs=1e-3)

    Path("tags.json").write_text(json.dumps({"O": 0, "B-x": 1, "I-x": 2}))
    crf = {f"crf.{x}_transitions": 1e3 * torch.eye(4)[n] for x, n in (("start", 1), ("end", 2))}
    torch.save(
        body | layer("output_layer", 4) | crf | {"crf.transitions": torch.zeros(4, 4)}, "ner.bin"
    )
    assert infer("ner", flags, "ner.bin", "b.tsv", "--label2id_path", "tags.json", "--crf_target")[
        1
    ] == ["B-x I-x"]
