"""What is computed once for each item of a catalogue: an image's codes, or a recording's frames."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.console import Progress
from pretrainer.core.files import read_record, value_digest, write_record
from pretrainer.data.media.index import MediaIndex
from pretrainer.data.store.cache import cached
from pretrainer.data.store.token_shards import mapped
from pretrainer.media.config import AudioFeatureConfig, ImageProcessorConfig
from pretrainer.parallel.launchers import usable_cores
from pretrainer.tokenization.tokenizer import IMAGE_WEIGHTS, Tokenizer

if TYPE_CHECKING:
    from pretrainer.tokenization.image.vqgan import Vqgan

VERSION = 1
PIXELS_AT_ONCE = 2**19


class FeatureCache:
    """`values.bin` has the rows of all the items, and `ends.bin` where each item's end."""

    def __init__(self, folder: Path) -> None:
        about = read_record(folder / "manifest.json", "derived", VERSION)
        self.ends = mapped(folder / "ends.bin", "<i8", about["items"] + 1)
        size = int(self.ends[-1]), *about["row"]
        self._values = mapped(folder / "values.bin", about["dtype"], math.prod(size)).reshape(size)

    def __getitem__(self, item: int) -> np.ndarray:
        return self._values[self.ends[item] : self.ends[item + 1]]


def _write(title: str, count: int, each: Callable[[], Iterable[np.ndarray]], folder: Path) -> None:
    ends = [0]
    with (folder / "values.bin").open("wb") as file, Progress(title, count) as progress:
        for values in each():
            file.write(values.tobytes())
            ends.append(ends[-1] + len(values))
            progress.update(len(ends) - 1)
    np.array(ends, "<i8").tofile(folder / "ends.bin")
    about = {"items": count, "row": values.shape[1:], "dtype": values.dtype.str}
    write_record(folder / "manifest.json", "derived", VERSION, about)


def _derived(items: MediaIndex, how: Any, title: str, each: Callable[[], Any]) -> FeatureCache:
    key = value_digest(VERSION, items.fingerprint, how)
    return cached(
        "derived", key, title.lower(), partial(_write, title, len(items), each), FeatureCache
    )


def _on_all_cores(make: Callable[[int], np.ndarray], count: int, size: int) -> Iterator[list[Any]]:
    with ThreadPoolExecutor(min(16, usable_cores())) as pool:
        for start in range(0, count, size):
            yield list(pool.map(make, range(start, min(start + size, count))))


def frames(items: MediaIndex, sounds: AudioFeatureConfig) -> FeatureCache:
    from pretrainer.media import audio

    def one(item: int) -> np.ndarray:  # the catalogue has checked it, under its own version
        return audio.frames(*audio.decode(items.data(item), 2.0**20, version=1), sounds).astype(
            "<f2"
        )

    def each() -> Iterator[np.ndarray]:
        return (values for some in _on_all_cores(one, len(items), 64) for values in some)

    return _derived(items, sounds.model_dump(), "Computing spectrograms", each)


def open_vqgan(tokenizer: Tokenizer, device: Any = "cpu") -> "Vqgan":
    from safetensors.torch import load

    from pretrainer.tokenization.image.vqgan import Vqgan

    return Vqgan({k: x.to(device) for k, x in load(tokenizer.files[IMAGE_WEIGHTS]).items()})


def codes(
    items: MediaIndex, tokenizer: Tokenizer, pictures: ImageProcessorConfig, device: str
) -> FeatureCache:
    def each() -> Iterator[np.ndarray]:
        import torch

        from pretrainer.media.images import fitted
        from pretrainer.parallel.device import pick_device

        vqgan = open_vqgan(tokenizer, pick_device(device, "device"))
        size = max(1, PIXELS_AT_ONCE // math.prod(pictures.patches.size))
        for some in _on_all_cores(lambda n: fitted(items.image(n), pictures), len(items), size):
            found = vqgan.encode(torch.from_numpy(np.stack(some))).flatten(1)
            yield from found.cpu().numpy().astype("<i4")

    assert tokenizer.codebook is not None
    how = tokenizer.codebook.digest, pictures.model_dump(exclude={"mean", "std"})
    return _derived(items, how, "Computing image codes", each)
