"""Users' images and recordings, in order, as a model takes them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.decode import decoded
from pretrainer.data.media.reader import MediaReader
from pretrainer.media.config import AudioFeatureConfig, ImageProcessorConfig
from pretrainer.objectives.common.multimodal import normalization
from pretrainer.parallel.device import to_device

AT_ONCE = 32


def _decoder(medium: ImageProcessorConfig | AudioFeatureConfig, most_seconds: float) -> Any:
    if isinstance(medium, AudioFeatureConfig):
        from pretrainer.media import audio

        return lambda data: audio.frames(*audio.decode(data, most_seconds), medium)
    from pretrainer.media import images

    return lambda data: images.fitted(images.decode(data), medium)


def layout_of(medium: ImageProcessorConfig | AudioFeatureConfig) -> Layout:
    return "recordings" if isinstance(medium, AudioFeatureConfig) else "images"


def in_batches(
    corpora: Sequence[CorpusFiles], medium: ImageProcessorConfig | AudioFeatureConfig
) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Yield pixels or frames, a few at a time, each with its file's name or else its row's."""
    for located in corpora:
        reader = MediaReader(located, layout_of(medium))
        rows, count = decoded(reader, _decoder(medium, located.corpus.max_seconds)), 0
        with Progress("Reading", located.size) as progress:
            while some := list(islice(rows, AT_ONCE)):
                yield [row.name or row.place for row, _ in some], [values for _, values in some]
                progress.update(reader.position, f"{(count := count + len(some)):,} rows")
        for reason, skipped in reader.skips.skipped.items():
            notice(f"Skipped {skipped:,}: {reason} (first: {reader.skips.first_skipped[reason]})")
        for remark in reader.skips.remarks:
            if remark.startswith("Warning"):
                notice(remark)
        if not count:
            raise UserError(f"{located.corpus.path} has no {reader.medium}. Name files that do.")


def image_batch(
    pixels: Sequence[np.ndarray], pictures: ImageProcessorConfig, device: Any
) -> dict[str, Tensor]:
    places = np.zeros((len(pixels), 1 + pictures.patches.count), np.int64)
    return to_device(
        {"inputs": places, "pixels": np.stack(pixels)} | normalization(pictures), device
    )
