"""What the objectives on images and audio have in common."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section
from pretrainer.core.console import notice
from pretrainer.data.media.prepare import MediaDataset
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.media.config import ImageProcessorConfig
from pretrainer.models.requirements import ModelRequirements
from pretrainer.objectives.base import Objective, Source

LONGEST_CAPTION = 128


class Augmentation(Section):
    crop: float = Field(default=0.6, gt=0, le=1)
    """The least share of an image's area that a random crop keeps. 1 turns it off."""
    flip: bool = False
    """Mirror half of the images."""


class MediaRows:
    """Each row is (item, text, number of its label)."""

    def __init__(
        self, records: TokenizedDataset, training: bool, classes: Sequence[int] = ()
    ) -> None:
        assert isinstance(records, MediaDataset)
        self.records, self.training, self.classes = records, training, classes

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int) -> tuple[int, Any, Any]:
        records = self.records
        text = records.texts[row] if len(records.texts) else None
        return int(records.items[row]), text, self.classes and self.classes[records.marks[row]]


def text_lengths(records: TokenizedDataset) -> np.ndarray:
    return np.diff(records.texts.offsets)


class MultimodalObjective(Objective):
    longest_text: ClassVar[int] = LONGEST_CAPTION  # under `auto`

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        longest = max((text_lengths(x).max(initial=0) for x in records), default=cls.longest_text)
        return min(-(-int(longest + 5) // 8) * 8, cls.longest_text)

    def source(self, records: TokenizedDataset) -> Source:
        return MediaRows(records, training=True)

    def validation_source(self, records: TokenizedDataset) -> Source:
        source: Any = self.source(records)
        source.training = False
        return source

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        return {"truncated": int((text_lengths(records) > self.room).sum())}

    def text_of(self, example: Example) -> dict[str, Any]:
        """Return an example's tokens and labels, without those that are no text."""
        return {}

    def pictures_of(self, example: Example) -> dict[str, np.ndarray]:
        """Return what `preview` and the report show of an example, as pixels."""
        return {"image": example["pixels"]}


class OnImages(MultimodalObjective):
    """Examples have `pixels`, as bytes, and a token for the class vector and for each patch."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        pictures = self.tokenizer.medium
        assert isinstance(pictures, ImageProcessorConfig)
        self.pictures, self.patches = pictures, pictures.patches
        self.places = np.zeros(1 + self.patches.count, np.int64)
        if schema_of(self.layout).companion != "text":
            self.seq_len = len(self.places)

    def check(self, records: TokenizedDataset) -> None:
        if self.data.seq_len not in ("auto", self.seq_len):
            notice("Warning: data.seq_len has no effect. image.size and patch_size set the length.")

    def needs(self, name: str) -> ModelRequirements:
        return replace(super().needs(name), positions=self.seq_len, patches=self.patches)

    def pixels(self, source: Any, item: int, rng: np.random.Generator) -> np.ndarray:
        from pretrainer.media.images import cropped, fitted

        least, items = getattr(self.options, "crop", 1), source.records.catalogue
        if source.training and least < 1:
            sharp = round(max(self.patches.size) / max(least, 0.25) ** 0.5)
            pixels = cropped(items.image(item, sharp), self.pictures, least, rng)
        else:
            pixels = fitted(items.image(item), self.pictures)
        flips = source.training and getattr(self.options, "flip", False) and rng.random() < 0.5
        return pixels[:, ::-1] if flips else pixels

    @cached_property
    def normalization(self) -> Arrays:
        return normalization(self.pictures)

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        rest = [{key: x for key, x in example.items() if key != "pixels"} for example in examples]
        pixels = np.stack([example["pixels"] for example in examples])
        return super().collate(rest, fixed) | {"pixels": pixels} | self.normalization


def normalization(pictures: ImageProcessorConfig) -> Arrays:
    """Return the entries of a batch with which a model normalises its bytes."""
    mean, std = (np.array(x[: pictures.patches.channels]) for x in (pictures.mean, pictures.std))
    return {
        "pixels.scale": (1 / 255 / std).astype(np.float32),
        "pixels.shift": (-mean / std).astype(np.float32),
    }
