"""Reads users' images and audio files in order, and turns them into a model's inputs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.decode import decode_rows
from pretrainer.data.media.reader import MediaReader
from pretrainer.media.config import AudioFeatureConfig, ImageProcessorConfig
from pretrainer.objectives.common.multimodal import pixel_normalization
from pretrainer.parallel.device import to_device

BATCH_SIZE = 32


def _media_decoder(processor: ImageProcessorConfig | AudioFeatureConfig, max_seconds: float) -> Any:
    """Return a function from a file's bytes to its audio frames or its resized pixels."""
    if isinstance(processor, AudioFeatureConfig):
        from pretrainer.media import audio

        return lambda data: audio.log_mel_features(*audio.decode(data, max_seconds), processor)
    from pretrainer.media import images

    return lambda data: images.resize_and_center_crop(images.decode(data), processor)


def _layout(processor: ImageProcessorConfig | AudioFeatureConfig) -> Layout:
    return "recordings" if isinstance(processor, AudioFeatureConfig) else "images"


def read_media_batches(
    corpora: Sequence[CorpusFiles], processor: ImageProcessorConfig | AudioFeatureConfig
) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Yield batches of names and of pixels or audio frames. A name is a file's or a row's."""
    for files in corpora:
        reader = MediaReader(files, _layout(processor))
        rows = decode_rows(reader, _media_decoder(processor, files.corpus.max_seconds))
        count = 0
        with Progress("Reading", files.size) as progress:
            while batch := list(islice(rows, BATCH_SIZE)):
                yield [row.name or row.place for row, _ in batch], [values for _, values in batch]
                count += len(batch)
                progress.update(reader.position, f"{count:,} rows")
        for reason, skipped in reader.skips.skipped.items():
            notice(f"Skipped {skipped:,}: {reason} (first: {reader.skips.first_skipped[reason]})")
        for remark in reader.skips.remarks:
            if remark.startswith("Warning"):
                notice(remark)
        if not count:
            raise UserError(f"{files.corpus.path} has no {reader.modality}. Name files that do.")


def image_batch(
    pixels: Sequence[np.ndarray], processor: ImageProcessorConfig, device: Any
) -> dict[str, Tensor]:
    """Return the batch that an image model reads, with a placeholder token for each patch."""
    placeholders = np.zeros((len(pixels), 1 + processor.patches.count), np.int64)
    arrays = {"inputs": placeholders, "pixels": np.stack(pixels)}
    return to_device(arrays | pixel_normalization(processor), device)
