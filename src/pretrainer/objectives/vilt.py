"""One encoder of a text and an image: masked words, and whether they match (Kim et al., 2021)."""

from typing import Any

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.masked_lm import Masked
from pretrainer.objectives.common.masking import Masking
from pretrainer.objectives.common.multimodal import Augmentation, MediaRows, OnImages

MAX_DRAWS = 16


class _Twice(MediaRows):
    """Held out, each text comes once with its image and once with another."""

    def __len__(self) -> int:
        return 2 * len(self.records)


class Matching(Masked, OnImages):
    """Class 1 is a match. Words are masked either way, but scored only beside their own image."""

    class Options(Masking, Augmentation):
        pass

    layout = "captioned_images"
    modality = "text with images"
    heads = ("mlm", "sp")
    keeps_aspect_ratio = True
    family = "vilt"
    epochs = 60

    def widths(self) -> dict[str, int]:
        return {"inputs": self.seq_len + len(self.places)}

    def _predictions(self) -> list[tuple[str, str, str]]:
        return [("mlm", "labels", "_mlm"), ("sp", "class", "_match")]

    def validation_source(self, records: TokenizedDataset) -> Source:
        return _Twice(records, training=False)

    def check(self, records: Any) -> None:
        if len(np.unique(records.items)) < 2:
            raise UserError(f"{records.name} has one image, so none can be a wrong one. Add more.")

    def _other_image(
        self, source: Any, item: int, text: np.ndarray, rng: np.random.Generator
    ) -> int:
        for row in rng.integers(len(source.records), size=MAX_DRAWS):
            other, its_text, _ = source[row]
            if other != item and not np.array_equal(text, its_text):
                return other
        return (item + 1) % len(source.records.catalogue)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        turn, row = divmod(index, len(source.records))
        matches = rng.random() < 0.5 if source.training else turn
        item, text, _ = source[row]
        words = self.masker.mask(self.framed(text[: self.room]), rng)
        item = item if matches else self._other_image(source, item, text, rng)
        labels = concat_ids(words["labels"], self.places + IGNORE)
        return {
            "inputs": concat_ids(words["inputs"], self.places),
            "segments": concat_ids(0 * words["inputs"], self.places + 1),
            "pixels": self.pixels(source, item, rng),
            "labels": labels if matches else np.full_like(labels, IGNORE),
            "class": int(matches),
        }

    def text_of(self, example: Example) -> dict[str, Any]:
        return {key: example[key][: -len(self.places)] for key in ("inputs", "labels")}
