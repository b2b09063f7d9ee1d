"""Using a model on images and recordings."""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, writable_folder

if TYPE_CHECKING:
    from pretrainer.data.discovery.corpus_files import CorpusFiles
    from pretrainer.inference.config import Decoding, Predicting
    from pretrainer.model_io.load.pretrained import PretrainedSource

Files = Name | Sequence[Name]


def located_media(
    files: Files, saved: "PretrainedSource", key: str, reading: Mapping[str, Any] | None = None
) -> list["CorpusFiles"]:
    from pretrainer.data.config import DataConfig
    from pretrainer.data.discovery.locate import for_split, locate

    config = DataConfig.parse({"valid": files, **saved.reading, **(reading or {})}, "data.")
    layout: Any = "recordings" if saved.arch.embedding.speech else "images"
    return [locate(corpus, key, layout) for corpus in for_split(config.corpora("valid"), "all")]


def loaded(saved: "PretrainedSource", device: str) -> tuple[Any, Any]:
    """Return the model and its tokenizer."""
    tokenizer = saved.require_tokenizer()
    from pretrainer.model_io.load.weights import load_weights
    from pretrainer.parallel.device import pick_device

    return load_weights(saved, pick_device(device, "device")), tokenizer


def _require_task(saved: "PretrainedSource", labels: Sequence[str]) -> None:
    arch = saved.arch
    compares = arch.modality == "text beside images" or (
        arch.embedding.patches and "sp" in arch.head.kinds
    )
    if not (compares or arch.embedding.speech or (arch.embedding.patches and arch.head.labels)):
        raise UserError(
            f"{saved.name} neither classifies images nor transcribes audio, as `predict` needs. "
            "Use another model, or `pretrainer embed`."
        )
    if compares and len(labels) < 2:
        raise UserError(f"--labels: {saved.name} has no classes of its own. Name two or more.")
    if labels and not compares:
        raise UserError(f"--labels: {saved.name} cannot compare images with texts. Remove it.")


def perceive(
    saved: "PretrainedSource",
    data: Files,
    options: "Predicting",
    beams: int,
    device: str,
    reading: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Classify each image, or transcribe each recording."""
    from pretrainer.inference.config import Decoding

    decoding = Decoding.parse({"beams": beams})
    _require_task(saved, options.labels)
    corpora = located_media(data, saved, "--data", reading)
    network, tokenizer = loaded(saved, device)
    from pretrainer.inference.media_inputs import in_batches
    from pretrainer.inference.transcribe import transcribe
    from pretrainer.inference.vision import classify_images

    if not saved.arch.embedding.speech:
        return classify_images(network, tokenizer, corpora, options)
    found = []
    for names, recordings in in_batches(corpora, tokenizer.medium):
        texts = transcribe(network, tokenizer, recordings, decoding)
        found += [{"source": name, "text": x} for name, x in zip(names, texts, strict=True)]
    return found


def save_images(contents: Sequence[bytes], out: Name, stem: str = "image") -> list[str]:
    """Write PNG files into a folder, under numbers that it does not have yet."""
    folder, paths = writable_folder(user_path(out), "Name another with --out."), []
    names = (folder / f"{stem}-{number}.png" for number in count(1))
    for content in contents:
        with (path := next(x for x in names if not os.path.lexists(x))).open("xb") as file:
            file.write(content)
        paths.append(str(path))
    return paths


def draw_or_caption(
    saved: "PretrainedSource",
    texts: Sequence[str],
    images: Files | None,
    out: Name | None,
    options: "Decoding",
    device: str,
) -> dict[str, Any]:
    if images and out:
        raise UserError("--out takes the images that are drawn, and none is. Remove it.")
    corpora = located_media(images, saved, "--images") if images else []
    model, tokenizer = loaded(saved, device)
    from pretrainer.inference.image_generation import caption, draw
    from pretrainer.media.images import png

    if corpora:
        written = [found["text"] for found in caption(model, tokenizer, corpora, options)]
        return {"text": written[0], "texts": written, "continues": False}
    drawn = draw(model, tokenizer, list(map(tokenizer.encode, texts)), saved.seq_len, options)
    paths = save_images(list(map(png, drawn)), out or ".")
    return {"text": paths[0], "texts": paths, "images": paths, "continues": False}
