"""Inference on images and audio, shared by `predict`, `generate` and `embed`."""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, writable_folder

if TYPE_CHECKING:
    from pretrainer.data.discovery.corpus_files import CorpusFiles
    from pretrainer.inference.config import GenerationOptions, PredictOptions
    from pretrainer.model_io.load.pretrained import PretrainedSource
    from pretrainer.tokenization.processor import Processor

Files = Name | Sequence[Name]


def locate_media(
    files: Files, source: "PretrainedSource", key: str, reading: Mapping[str, Any] | None = None
) -> list["CorpusFiles"]:
    """Find the image or audio files that `files` names. `key` is the option to name in errors."""
    from pretrainer.data.config import DataConfig
    from pretrainer.data.discovery.locate import locate, with_split

    config = DataConfig.parse({"valid": files, **source.data_settings, **(reading or {})}, "data.")
    layout: Any = "recordings" if source.arch.embedding.speech else "images"
    return [locate(corpus, key, layout) for corpus in with_split(config.corpora("valid"), "all")]


def load_for_inference(source: "PretrainedSource", device: str) -> tuple[Any, "Processor"]:
    """Load the model's weights onto `device`, and return the model and its processor."""
    processor = source.require_processor()
    from pretrainer.model_io.load.weights import load_weights
    from pretrainer.parallel.device import pick_device

    return load_weights(source, pick_device(device, "device")), processor


def _require_media_head(source: "PretrainedSource", labels: Sequence[str]) -> None:
    """Check that the model classifies images or transcribes audio, and that `labels` suit it."""
    arch = source.arch
    matches_texts = arch.modality == "text beside images" or (
        arch.embedding.patches and "sp" in arch.head.kinds
    )
    classifies = arch.embedding.patches and arch.head.labels
    if not (matches_texts or arch.embedding.speech or classifies):
        raise UserError(
            f"{source.name} neither classifies images nor transcribes audio, as `predict` needs. "
            "Use another model, or `pretrainer embed`."
        )
    if matches_texts and len(labels) < 2:
        raise UserError(f"--labels: {source.name} has no classes of its own. Name two or more.")
    if labels and not matches_texts:
        raise UserError(f"--labels: {source.name} cannot compare images with texts. Remove it.")


def predict_media(
    source: "PretrainedSource",
    data: Files,
    options: "PredictOptions",
    beams: int,
    device: str,
    reading: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Classify each image, or transcribe each audio file, and return one prediction for each."""
    from pretrainer.inference.config import GenerationOptions

    decoding = GenerationOptions.parse({"beams": beams})
    _require_media_head(source, options.labels)
    corpora = locate_media(data, source, "--data", reading)
    model, processor = load_for_inference(source, device)
    from pretrainer.inference.media_inputs import read_media_batches
    from pretrainer.inference.transcribe import transcribe
    from pretrainer.inference.vision import classify_images

    if not source.arch.embedding.speech:
        return classify_images(model, processor, corpora, options)
    predictions = []
    for names, audio in read_media_batches(corpora, processor):
        texts = transcribe(model, processor.input_tokenizer, audio, decoding)
        predictions += [
            {"source": name, "text": text} for name, text in zip(names, texts, strict=True)
        ]
    return predictions


def save_images(contents: Sequence[bytes], out: Name, stem: str = "image") -> list[str]:
    """Write PNG files named `STEM-N.png` into `out`, skipping existing names. Return the paths."""
    folder = writable_folder(user_path(out), "Name another with --out.")
    candidates = (folder / f"{stem}-{number}.png" for number in count(1))
    paths = []
    for content in contents:
        path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        with path.open("xb") as file:
            file.write(content)
        paths.append(str(path))
    return paths


def draw_or_caption(
    source: "PretrainedSource",
    texts: Sequence[str],
    images: Files | None,
    out: Name | None,
    options: "GenerationOptions",
    device: str,
) -> dict[str, Any]:
    """Caption `images` with a `dalle` model, or else generate an image for each text."""
    if images and out:
        raise UserError("--out takes the images that are drawn, and none is. Remove it.")
    corpora = locate_media(images, source, "--images") if images else []
    model, processor = load_for_inference(source, device)
    from pretrainer.inference.image_generation import caption_images, generate_images
    from pretrainer.media.images import encode_png

    if corpora:
        captions = [result["text"] for result in caption_images(model, processor, corpora, options)]
        return {"text": captions[0], "texts": captions, "continues": False}
    prompts = [processor.input_tokenizer.encode(text) for text in texts]
    generated = generate_images(model, processor, prompts, source.seq_len, options)
    paths = save_images(list(map(encode_png, generated)), out or ".")
    return {"text": paths[0], "texts": paths, "images": paths, "continues": False}
