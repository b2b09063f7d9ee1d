"""Caches the features that are computed once per media item: VQ tokens or audio frames."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import Progress
from pretrainer.core.files import read_versioned, value_digest, write_versioned
from pretrainer.core.processes import usable_cores
from pretrainer.data.media.index import MediaIndex
from pretrainer.data.store.cache import cached
from pretrainer.data.store.token_shards import memory_map
from pretrainer.media.config import AudioFeatureConfig
from pretrainer.tokenization.processor import Processor

VERSION = 1
BATCH_PIXELS = 2**19


class FeatureCache:
    """Memory-mapped features by item. `values.bin` has all rows, and `ends.bin` the boundaries."""

    def __init__(self, folder: Path) -> None:
        manifest = read_versioned(folder / "manifest.json", "derived", VERSION)
        self.ends = memory_map(folder / "ends.bin", "<i8", manifest["items"] + 1)
        shape = int(self.ends[-1]), *manifest["row"]
        self._values = memory_map(
            folder / "values.bin", manifest["dtype"], math.prod(shape)
        ).reshape(shape)

    def __getitem__(self, item: int) -> np.ndarray:
        return self._values[self.ends[item] : self.ends[item + 1]]


def _write(
    title: str, count: int, compute_all: Callable[[], Iterable[np.ndarray]], folder: Path
) -> None:
    ends = [0]
    with (folder / "values.bin").open("wb") as file, Progress(title, count) as progress:
        for values in compute_all():
            file.write(values.tobytes())
            ends.append(ends[-1] + len(values))
            progress.update(len(ends) - 1)
    np.array(ends, "<i8").tofile(folder / "ends.bin")
    manifest = {"items": count, "row": values.shape[1:], "dtype": values.dtype.str}
    write_versioned(folder / "manifest.json", "derived", VERSION, manifest)


def _cached_features(
    index: MediaIndex, settings: Any, title: str, compute_all: Callable[[], Any]
) -> FeatureCache:
    key = value_digest(VERSION, index.fingerprint, settings)
    return cached(
        "derived", key, title.lower(), partial(_write, title, len(index), compute_all), FeatureCache
    )


def _parallel_batches(
    compute: Callable[[int], np.ndarray], count: int, batch_size: int
) -> Iterator[list[Any]]:
    with ThreadPoolExecutor(min(16, usable_cores())) as pool:
        for start in range(0, count, batch_size):
            yield list(pool.map(compute, range(start, min(start + batch_size, count))))


def audio_features(index: MediaIndex, config: AudioFeatureConfig) -> FeatureCache:
    """Return the log-mel frames of every audio item, computing them if they are not cached."""
    from pretrainer.media import audio

    def compute(item: int) -> np.ndarray:
        # The index has already validated the audio, so decode it with the most lenient settings.
        samples, rate = audio.decode(index.data(item), 2.0**20, version=1)
        return audio.log_mel_features(samples, rate, config).astype("<f2")

    def compute_all() -> Iterator[np.ndarray]:
        return (values for batch in _parallel_batches(compute, len(index), 64) for values in batch)

    return _cached_features(index, config.model_dump(), "Computing spectrograms", compute_all)


def vq_tokens(index: MediaIndex, processor: Processor, device: str) -> FeatureCache:
    """Return the VQ tokens of every image, computing them if they are not cached."""
    config, image_tokenizer = processor.image_config, processor.image_tokenizer
    assert config and image_tokenizer

    def compute_all() -> Iterator[np.ndarray]:
        import torch

        from pretrainer.media.images import resize_and_center_crop
        from pretrainer.parallel.device import pick_device

        vqgan = processor.load_vqgan(pick_device(device, "device"))
        batch_size = max(1, BATCH_PIXELS // math.prod(config.patches.size))
        for batch in _parallel_batches(
            lambda item: resize_and_center_crop(index.image(item), config), len(index), batch_size
        ):
            tokens = vqgan.encode(torch.from_numpy(np.stack(batch))).flatten(1)
            yield from tokens.cpu().numpy().astype("<i4")

    settings = image_tokenizer.codebook.digest, config.model_dump(exclude={"mean", "std"})
    return _cached_features(index, settings, "Computing VQ tokens", compute_all)
