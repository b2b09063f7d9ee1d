"""ViT, BEiT, CLIP, ViLT and Speech2Text, compared with `transformers` from the raw file on."""

import json
from pathlib import Path

import jiwer
import numpy as np
import pytest
import sentencepiece
import soundfile
import torch
import transformers
from PIL import Image

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.train import train_tokenizer

from pictures import media_corpus
from support import (
    command,
    continue_args,
    corpus_for,
    hub_model,
    refused,
    shared,
    stories,
    succeed,
    train,
)

pytestmark = pytest.mark.integration

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
IMAGES = SIZES | {"image_size": 16, "patch_size": 4}
LABELS = ["a red square", "a blue ring", "a black bar"]


@pytest.fixture
def photos():
    """Images whose size and aspect ratio differ from every model's."""
    media_corpus("images", 3, seed=7, size=(37, 22))
    return sorted(map(str, Path("images-7").iterdir()))


def assert_predicts_as(pipeline, model, photos, *args, **options):
    native = succeed("predict", model, *(f"--data={photo}" for photo in photos), *args)[
        "predictions"
    ]
    for result, reference in zip(native, pipeline(photos, **options), strict=True):
        expected = {x["label"]: x["score"] for x in reference}
        assert {x["label"]: x["score"] for x in result["top"]} == pytest.approx(expected, abs=1e-4)
    return native


def train_model(name, *args):
    train(corpus_for(name), "run", f"objective={name}", "train.steps=30", *args)
    return "run/model"


def test_vit_predictions_match_the_pipeline(photos):
    assert_predicts_as(
        transformers.pipeline("image-classification", train_model("vit")), "run", photos
    )
    assert not Path("run/model/tokenizer.json").exists()


def test_a_grey_vit_has_a_processor_that_runs(photos):
    folder = train_model("vit", "image.channels=1", "train.steps=5")
    given = transformers.AutoImageProcessor.from_pretrained(folder)(
        Image.open(photos[0]).convert("L"), return_tensors="pt"
    )
    reference = transformers.ViTForImageClassification.from_pretrained(folder)(**given).logits
    (native,) = succeed("predict", "run", "--data", photos[0])["predictions"]
    assert native["score"] == pytest.approx(reference.softmax(-1).max().item(), abs=2e-3)


def test_clip_predictions_and_embeddings_match_transformers(photos):
    pipeline = transformers.pipeline("zero-shot-image-classification", train_model("clip"))
    args = ["--labels", *LABELS, "--template", "{} again"]
    options = {"hypothesis_template": "{} again"}
    assert_predicts_as(pipeline, "run", photos, *args, candidate_labels=LABELS, **options)
    processor = transformers.AutoProcessor.from_pretrained("run/model")
    given = processor(
        text=LABELS, images=list(map(Image.open, photos)), padding=True, return_tensors="pt"
    )
    reference = pipeline.model(**given)
    for args, expected in (
        (LABELS, reference.text_embeds),
        (["--images=images-7"], reference.image_embeds),
    ):
        native = torch.tensor(succeed("embed", "run", *args)["embeddings"])
        torch.testing.assert_close(native, expected, rtol=1e-4, atol=1e-4)


def test_vilt_scores_match_the_transformers_retrieval_class(photos):
    reference = transformers.ViltForImageAndTextRetrieval.from_pretrained(
        folder := train_model("vilt")
    )
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def pipeline(photos):
        for photo in map(Image.open, photos):
            given = processor(images=[photo] * 3, text=LABELS, padding=True, return_tensors="pt")
            scores = reference(**given).logits[:, 0].softmax(0).tolist()
            yield [{"label": x, "score": y} for x, y in zip(LABELS, scores, strict=True)]

    assert_predicts_as(pipeline, "run", photos, "--labels", *LABELS)
    _, result = transformers.ViltForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not result["missing_keys"]


def test_beit_matches_transformers_and_fine_tunes_as_a_classifier(photos):
    reference = transformers.BeitForMaskedImageModeling.from_pretrained(
        folder := train_model("beit")
    )
    given = transformers.AutoImageProcessor.from_pretrained(folder)(photos, return_tensors="pt")
    expected = reference.layernorm(reference.beit(**given).last_hidden_state[:, 1:].mean(1))
    native = succeed("embed", "run", "--images=images-7", "--pooling=first")["embeddings"]
    torch.testing.assert_close(torch.tensor(native), expected, rtol=1e-4, atol=1e-4)
    succeed(*continue_args("run", corpus_for("vit"), "tuned", "objective=vit", "train.steps=9"))
    assert_predicts_as(
        transformers.pipeline("image-classification", "tuned/model"), "tuned", photos
    )


def test_speech2text_transcripts_match_transformers_and_wer_matches_jiwer():
    folder, held_out = (
        train_model("s2t", "train.steps=120", "train.batch_size=8"),
        corpus_for("s2t", 24, 1),
    )
    pipeline = transformers.pipeline("automatic-speech-recognition", folder)
    transcripts, paths = zip(
        *(line.split("\t") for line in held_out.read_text().splitlines()), strict=True
    )
    for beams in (3, 1):
        native = succeed("predict", "run", "--data", held_out, "--beams", beams)["predictions"]
        options = {"generate_kwargs": {"num_beams": beams, "early_stopping": True}}
        reference = [
            pipeline(soundfile.read(x, dtype="float32")[0], **options)["text"].strip()
            for x in paths
        ]
        assert [(x["source"], x["text"]) for x in native] == list(
            zip(paths, reference, strict=True)
        )
    assert len(set(reference)) > 1
    scores = succeed("eval", "run", "--data", held_out)
    assert scores["wer"] == pytest.approx(jiwer.wer(list(transcripts), reference))


def save_base_model(name, config, processor, tokenizer=None):
    torch.manual_seed(0)
    model = getattr(transformers, name)(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape)
    for part in (model, processor):
        part.save_pretrained("base")
    if tokenizer:
        tokenizer.save(Path("base"))
    return model.eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViTModel", {}),
        ("ViTForImageClassification", {"image_size": [16, 24], "num_labels": 3}),
        ("BeitForImageClassification", {"use_relative_position_bias": True}),
        ("BeitForImageClassification", {"use_mean_pooling": False, "layer_scale_init_value": 0.0}),
        (
            "BeitForMaskedImageModeling",
            {"use_shared_relative_position_bias": True, "use_mask_token": True},
        ),
        ("BeitModel", {"use_absolute_position_embeddings": True}),
    ],
)
def test_a_third_party_image_model_imports_trains_and_exports(name, settings, photos):
    config = getattr(transformers, name).config_class(**IMAGES | settings)
    size = dict(
        zip(("height", "width"), np.broadcast_to(config.image_size, 2).tolist(), strict=True)
    )
    processor_class = (
        transformers.ViTImageProcessorPil if name[0] == "V" else transformers.BeitImageProcessorPil
    )
    save_base_model(name, config, processor_class(size=size))
    assert succeed("export", "base", "copy")["logit_difference"] < 1e-4
    if "Classification" in name:
        assert_predicts_as(transformers.pipeline("image-classification", "base"), "base", photos)
    succeed(*continue_args("base", corpus_for("vit"), "run", "objective=vit", "train.steps=2"))
    assert_predicts_as(transformers.pipeline("image-classification", "run/model"), "run", photos)


def test_third_party_clip_with_differently_sized_encoders_trains(photos):
    tokenizer = train_tokenizer(stories(20), "bpe", 300, ["cls", "pad", "sep"])
    text = (
        SIZES
        | {"vocab_size": 300, "num_hidden_layers": 1, "hidden_size": 16}
        | Processor(tokenizer).config_ids
    )
    config = transformers.CLIPConfig(text_config=text, vision_config=IMAGES, projection_dim=12)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    save_base_model("CLIPModel", config, processor, tokenizer)
    succeed(*continue_args("base", corpus_for("clip"), "run", "objective=clip", "train.steps=2"))
    for model in ("base", "run/model"):
        pipeline = transformers.pipeline("zero-shot-image-classification", model)
        options = {"candidate_labels": LABELS, "hypothesis_template": "{}"}
        assert_predicts_as(pipeline, model, photos, "--labels", *LABELS, **options)


def test_third_party_vilt_gains_a_head_for_matching():
    tokenizer = train_tokenizer(stories(20), "bert", 200, ["cls", "pad", "sep", "mask"])
    config = transformers.ViltConfig(**IMAGES, vocab_size=tokenizer.size)
    save_base_model(
        "ViltForMaskedLM",
        config,
        transformers.ViltImageProcessorPil(size={"shortest_edge": 16}),
        tokenizer,
    )
    args = continue_args("base", corpus_for("vilt"), "run", "objective=vilt", "train.steps=2")
    assert "has no sp head" in command(*args).err
    assert find_model("run").hf_config["architectures"] == ["ViltForImageAndTextRetrieval"]


def test_third_party_speech2text_keeps_its_tokenizer_and_trains():
    options = {"model_prefix": "pieces", "vocab_size": 60, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(stories(60)), **options)
    pieces = [line.split("\t")[0] for line in Path("pieces.vocab").read_text().splitlines()]
    names = ["<s>", "<pad>", "</s>", "<unk>", *reversed(pieces[3:])]
    Path("ids.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
    tokenizer = transformers.Speech2TextTokenizer("ids.json", "pieces.model")
    sizes = {
        f"{stack}_{key}": x
        for stack in ("encoder", "decoder")
        for key, x in (("layers", 1), ("ffn_dim", 48))
    }
    config = transformers.Speech2TextConfig(vocab_size=61, d_model=32, conv_channels=24, **sizes)
    processor = transformers.Speech2TextProcessor(
        transformers.Speech2TextFeatureExtractor(), tokenizer
    )
    save_base_model("Speech2TextForConditionalGeneration", config, processor)
    native, text = find_model("base").require_tokenizer(), stories(1)[0]
    assert native.encode(text) + native.special_template.after == tokenizer(text)["input_ids"]
    assert native.decoder_start_ids == [2]
    succeed(*continue_args("base", corpus_for("s2t"), "run", "objective=s2t", "train.steps=2"))
    assert find_model("run").hf_config["model_type"] == "speech_to_text"


@pytest.mark.thorough
def test_a_real_vit_matches_transformers_on_photographs():
    folder, photos = hub_model("google/vit-base-patch16-224"), shared("data/images/photos")
    photos = [str(photos / name) for name in ("chelsea.png", "portrait_6.jpg", "camera.png")]
    result = assert_predicts_as(
        transformers.pipeline("image-classification", str(folder)), folder, photos
    )
    assert (
        "cat" in result[0]["label"] and len(set(find_model(str(folder)).arch.head.labels)) == 1000
    )


def test_a_model_without_a_transformers_class_is_saved_in_the_native_format(photos):
    train_model("vit", "model.positions=rotary", "train.steps=3")
    assert (
        json.loads(Path("run/model/config.json").read_text())["format"] == "pretrainer-architecture"
    )
    native, stored = (
        succeed("predict", x, "--data=images-7") for x in ("run", "run/checkpoints/step-3")
    )
    assert native == stored
    assert "reads images, and the objective lm" in refused(
        *continue_args("run", corpus_for("lm"), "b")
    )
    assert "`pretrainer predict`" in refused("generate", "run", "A heron")
    args = ["tokenizer", "extend", "run", "more", "--data", corpus_for("lm"), "--add", 5]
    assert "a model of text alone" in refused(*args)
    assert "cannot compare" in refused("predict", "run", "--data=images-7", "--labels", "a", "b")
    Path("run/model/preprocessor_config.json").unlink()
    assert "has no preprocessor_config.json" in refused("predict", "run/model", "--data=images-7")
