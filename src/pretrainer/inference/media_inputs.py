"""Reads users' images and audio files in order, and turns them into a model's inputs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.decode import decode_rows
from pretrainer.data.media.reader import MediaReader
from pretrainer.objectives.common.multimodal import pixel_normalization
from pretrainer.parallel.device import to_device
from pretrainer.tokenization.processor import Processor

BATCH_SIZE = 32


def _media_decoder(processor: Processor, max_seconds: float) -> Callable[[bytes], np.ndarray]:
    """Return a function from a file's bytes to its audio frames or its resized pixels."""
    if audio_config := processor.audio_config:
        from pretrainer.media import audio

        return lambda data: audio.log_mel_features(*audio.decode(data, max_seconds), audio_config)
    from pretrainer.media import images

    image_config = processor.image_config
    assert image_config is not None
    return lambda data: images.resize_and_center_crop(images.decode(data), image_config)


def read_media_batches(
    corpora: Sequence[CorpusFiles], processor: Processor
) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Yield batches of names and of pixels or audio frames. A name is a file's or a row's."""
    for files in corpora:
        reader = MediaReader(files, "recordings" if processor.audio_config else "images")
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
    pixels: Sequence[np.ndarray], processor: Processor, device: Any
) -> dict[str, Tensor]:
    """Return the batch that an image model reads, with a placeholder token for each patch."""
    assert processor.image_config is not None
    placeholders = np.zeros((len(pixels), 1 + processor.patches.count), np.int64)
    arrays = {"inputs": placeholders, "pixels": np.stack(pixels)}
    return to_device(arrays | pixel_normalization(processor.image_config), device)
