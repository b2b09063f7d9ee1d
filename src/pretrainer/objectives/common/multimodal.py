"""The base classes of the objectives on images and audio."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section
from pretrainer.core.console import warn
from pretrainer.data.media.prepare import MediaDataset
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_max, record_sum
from pretrainer.media.config import ImageProcessorConfig
from pretrainer.models.requirements import ModelRequirements
from pretrainer.objectives.base import Objective, Source, without_keys
from pretrainer.objectives.common.lengths import text_lengths


class AugmentationOptions(Section):
    crop: float = Field(default=0.6, gt=0, le=1)
    """The minimum fraction of an image's area that a random crop keeps. 1 turns cropping off."""
    flip: bool = False
    """Whether to flip half of the images horizontally."""


class MediaRows:
    """A source of (index of the image or audio file, text token ids, class index)."""

    def __init__(
        self, dataset: TokenizedDataset, training: bool, classes: Sequence[int] = ()
    ) -> None:
        assert isinstance(dataset, MediaDataset)
        self.dataset = dataset
        self.training = training
        self.class_ids = classes

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> tuple[int, Any, Any]:
        dataset = self.dataset
        text = dataset.texts[row] if len(dataset.texts) else None
        return int(dataset.items[row]), text, self.class_ids and self.class_ids[dataset.marks[row]]


def _is_too_long(dataset: TokenizedDataset, rows: np.ndarray, room: int) -> np.ndarray:
    return text_lengths(dataset, rows) > room


class MultimodalObjective(Objective):
    """An objective whose records are images or audio files, each with an optional text or label."""

    max_auto_seq_len: ClassVar[int] = 128  # the limit on `data.seq_len=auto`

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        lengths = (record_max(dataset, text_lengths) for dataset in datasets)
        longest = max(lengths, default=cls.max_auto_seq_len)
        # Leave room for special tokens, and round up to a multiple of 8.
        return min(-(-int(longest + 5) // 8) * 8, cls.max_auto_seq_len)

    def source(self, records: TokenizedDataset) -> Source:
        return MediaRows(records, training=True)

    def validation_source(self, dataset: TokenizedDataset) -> Source:
        source: Any = self.source(dataset)
        source.training = False
        return source

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        return {"truncated": record_sum(dataset, _is_too_long, self.room)}

    def text_part(self, example: Example) -> dict[str, Any]:
        """Return an example's tokens and labels, without the image or audio positions."""
        return {}

    def display_images(self, example: Example) -> dict[str, np.ndarray]:
        """Return the images that `preview` and the report show for an example, by caption."""
        return {"image": example["pixels"]}


class ImageObjective(MultimodalObjective):
    """An objective on images. Examples have uint8 `pixels`.

    `image_ids` are placeholder token ids: one for the class token and one for each patch.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self.processor.image_config is not None
        self.image_config = self.processor.image_config
        self.patches = self.image_config.patches
        self.image_ids = np.zeros(1 + self.patches.count, np.int64)
        if self.schema.companion != "text":
            self.seq_len = len(self.image_ids)

    def check_training_data(self, dataset: TokenizedDataset) -> None:
        if self.data.seq_len not in ("auto", self.seq_len):
            warn("data.seq_len has no effect. image.size and patch_size set the length.")

    def model_requirements(self, name: str) -> ModelRequirements:
        required = super().model_requirements(name)
        return replace(required, positions=self.seq_len, patches=self.patches)

    def pixels(self, source: Any, item: int, rng: np.random.Generator) -> np.ndarray:
        """Load and resize an image, with random cropping and flipping during training."""
        from pretrainer.media.images import random_resized_crop, resize_and_center_crop

        min_area = getattr(self.options, "crop", 1)
        index = source.dataset.media_index
        if source.training and min_area < 1:
            # Load the image large enough that a small crop is still sharp.
            size = round(max(self.patches.size) / max(min_area, 0.25) ** 0.5)
            pixels = random_resized_crop(index.image(item, size), self.image_config, min_area, rng)
        else:
            pixels = resize_and_center_crop(index.image(item), self.image_config)
        flip = source.training and getattr(self.options, "flip", False) and rng.random() < 0.5
        return pixels[:, ::-1] if flip else pixels

    @cached_property
    def normalization(self) -> Arrays:
        return pixel_normalization(self.image_config)

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        rest = [without_keys(example, "pixels") for example in examples]
        pixels = np.stack([example["pixels"] for example in examples])
        return super().collate(rest, fixed) | {"pixels": pixels} | self.normalization


def pixel_normalization(image_config: ImageProcessorConfig) -> Arrays:
    """Return the batch entries with which the model normalises uint8 pixels."""
    channels = image_config.patches.channels
    mean, std = np.array(image_config.mean[:channels]), np.array(image_config.std[:channels])
    return {
        "pixels.scale": (1 / 255 / std).astype(np.float32),
        "pixels.shift": (-mean / std).astype(np.float32),
    }
