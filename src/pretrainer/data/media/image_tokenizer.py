"""An image tokenizer as a tokenizer's files, and training one on a run's images."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from pretrainer.core.config import value_or
from pretrainer.core.console import notice
from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.data.media.index import MediaIndex
from pretrainer.data.sampling.shuffle import Shuffler
from pretrainer.data.store.cache import cached
from pretrainer.media.config import Codebook, ImageProcessorConfig, ImageTokenizerConfig
from pretrainer.media.images import fitted
from pretrainer.parallel.device import reproducible
from pretrainer.tokenization.image.train import train_vqgan
from pretrainer.tokenization.image.vqgan import Vqgan, new_weights
from pretrainer.tokenization.tokenizer import CODEBOOK, CODEBOOK_VERSION, IMAGE_WEIGHTS

PATCHES_AT_ONCE = 2048
MAX_AUTO_STEPS = 1000


def as_files(vqgan: Vqgan) -> dict[str, bytes]:
    weights = save({k: x.detach().cpu().contiguous() for k, x in vqgan.weights.items()})
    about = Codebook(
        size=len(vqgan.table),
        patch_size=vqgan.patch_size,
        channels=vqgan.channels,
        digest=hashlib.sha256(weights).hexdigest(),
    )
    record = {"format": "pretrainer-codebook", "version": CODEBOOK_VERSION, **about.model_dump()}
    return {IMAGE_WEIGHTS: weights, CODEBOOK: json.dumps(record, indent=2).encode()}


def read_files(folder: Path) -> dict[str, bytes]:
    try:
        return {name: (folder / name).read_bytes() for name in (IMAGE_WEIGHTS, CODEBOOK)}
    except FileNotFoundError as error:
        raise DamagedFile(f"{error.filename} is missing.") from None


def learn_image_tokenizer(
    corpora: Sequence[MediaIndex],
    trained: Sequence[np.ndarray],
    config: ImageTokenizerConfig,
    pictures: ImageProcessorConfig,
    device: torch.device,
) -> dict[str, bytes]:
    """`trained` has the numbers of each catalogue's items that are not kept for validation."""
    patches, sizes = pictures.patches, list(map(len, trained))
    batch_size = max(4, PATCHES_AT_ONCE // patches.count)
    steps = value_or(config.steps, min(MAX_AUTO_STEPS, max(30, 20 * sum(sizes) // batch_size)))
    codes = value_or(config.vocab_size, 256 if sum(sizes) < 20_000 else 1024)
    width = value_or(config.width, 64 if patches.patch_size <= 8 else 128)

    def batch(step: int) -> torch.Tensor:
        picks = map(order, range(step * batch_size, (step + 1) * batch_size))
        least = 2 * max(patches.size)
        images = (corpora[part].image(trained[part][number], least) for part, number in picks)
        pixels = [fitted(image, pictures) for image in images]
        return torch.from_numpy(np.stack(pixels))

    def build(folder: Path) -> None:
        notice(f"Training an image tokenizer of {codes:,} codes, in {steps:,} steps")
        generator = torch.Generator().manual_seed(0)
        weights = new_weights(
            torch.cat(list(map(batch, range(8)))), patches.patch_size, codes, width, generator
        )
        vqgan = Vqgan({name: weight.to(device) for name, weight in weights.items()})
        with reproducible(device, True):
            torch.default_generator.manual_seed(0)
            train_vqgan(vqgan, batch, steps, generator)
        for name, content in as_files(vqgan).items():
            (folder / name).write_bytes(content)

    order = Shuffler(sizes, None, 0)
    sources = [(x.fingerprint, own.tolist()) for x, own in zip(corpora, trained, strict=True)]
    key = value_digest(
        "images", CODEBOOK_VERSION, sources, pictures.model_dump(), steps, codes, width
    )
    return cached("tokenizers", key, "training this image tokenizer", build, read_files)
