"""Trains a VQGAN image tokenizer on a run's images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pretrainer.core.config import value_or
from pretrainer.core.console import notice
from pretrainer.core.files import DamagedFile, value_digest, write_files
from pretrainer.data.media.index import MediaIndex
from pretrainer.data.sampling.shuffle import Shuffler
from pretrainer.data.store.cache import cached
from pretrainer.media.config import ImageProcessorConfig, ImageTokenizerConfig
from pretrainer.media.images import resize_and_center_crop
from pretrainer.parallel.device import reproducible
from pretrainer.tokenization.image.train import train_vqgan
from pretrainer.tokenization.image.vqgan import Vqgan, init_vqgan_weights
from pretrainer.tokenization.processor import CODEBOOK_VERSION, ImageTokenizer

BATCH_PATCHES = 2048
MAX_AUTO_STEPS = 1000


def _read_cached(folder: Path) -> ImageTokenizer:
    try:
        return ImageTokenizer.read(folder)
    except FileNotFoundError as error:
        raise DamagedFile(f"{error.filename} is missing.") from None


def train_image_tokenizer(
    corpora: Sequence[MediaIndex],
    trained: Sequence[np.ndarray],
    config: ImageTokenizerConfig,
    processor_config: ImageProcessorConfig,
    device: torch.device,
) -> ImageTokenizer:
    """Train a VQGAN, or find it in the cache.

    `trained` has, for each corpus, the numbers of the items that are not held out.
    """
    patches = processor_config.patches
    sizes = list(map(len, trained))
    batch_size = max(4, BATCH_PATCHES // patches.count)
    steps = value_or(config.steps, min(MAX_AUTO_STEPS, max(30, 20 * sum(sizes) // batch_size)))
    vocab_size = value_or(config.vocab_size, 256 if sum(sizes) < 20_000 else 1024)
    hidden_size = value_or(config.width, 64 if patches.patch_size <= 8 else 128)

    def load_batch(step: int) -> torch.Tensor:
        picks = map(order, range(step * batch_size, (step + 1) * batch_size))
        min_size = 2 * max(patches.size)
        images = (corpora[part].image(trained[part][number], min_size) for part, number in picks)
        pixels = [resize_and_center_crop(image, processor_config) for image in images]
        return torch.from_numpy(np.stack(pixels))

    def build(folder: Path) -> None:
        notice(f"Training an image tokenizer of {vocab_size:,} VQ tokens, in {steps:,} steps")
        generator = torch.Generator().manual_seed(0)
        sample = torch.cat(list(map(load_batch, range(8))))
        weights = init_vqgan_weights(sample, patches.patch_size, vocab_size, hidden_size, generator)
        vqgan = Vqgan({name: weight.to(device) for name, weight in weights.items()})
        with reproducible(device, True):
            torch.default_generator.manual_seed(0)
            train_vqgan(vqgan, load_batch, steps, generator)
        write_files(ImageTokenizer.from_vqgan(vqgan).files, folder)

    order = Shuffler(sizes, None, 0)
    sources = [
        (index.fingerprint, items.tolist()) for index, items in zip(corpora, trained, strict=True)
    ]
    settings = processor_config.model_dump(), steps, vocab_size, hidden_size
    key = value_digest("images", CODEBOOK_VERSION, sources, *settings)
    return cached("tokenizers", key, "training this image tokenizer", build, _read_cached)
