"""ViLT: masked language modelling and image-text matching in one encoder (Kim et al., 2021)."""

from typing import Any

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_sum
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import MaskingOptions
from pretrainer.objectives.common.multimodal import AugmentationOptions, ImageObjective, MediaRows
from pretrainer.objectives.traits import Requirements

MAX_DRAWS = 16


def _differs_from_first_image(dataset: Any, rows: np.ndarray) -> np.ndarray:
    return dataset.items[rows] != dataset.items[0]


class _BothMatches(MediaRows):
    """A validation source with each text twice: with a wrong image, and with its own."""

    def __len__(self) -> int:
        return 2 * len(self.dataset)


class ImageTextMatching(MaskedLMObjective, ImageObjective):
    """Class 1 is a match. Text is always masked, but is scored only with its own image."""

    class Options(MaskingOptions, AugmentationOptions):
        pass

    layout = "captioned_images"
    heads = ("mlm", "sp")
    requirements = Requirements(modality="text with images", keeps_aspect_ratio=True)
    family = "vilt"
    epochs = 60

    def max_lengths(self) -> dict[str, int]:
        return {"inputs": self.seq_len + len(self.image_ids)}

    def _scored_outputs(self) -> list[tuple[str, str, str]]:
        return [("mlm", "labels", "_mlm"), ("sp", "class", "_match")]

    def validation_source(self, dataset: TokenizedDataset) -> Source:
        return _BothMatches(dataset, training=False)

    def check_training_data(self, dataset: Any) -> None:
        if not record_sum(dataset, _differs_from_first_image):
            raise UserError(f"{dataset.name} has one image, so none can be a wrong one. Add more.")

    def _other_image(
        self, source: Any, item: int, text: np.ndarray, rng: np.random.Generator
    ) -> int:
        for row in rng.integers(len(source.dataset), size=MAX_DRAWS):
            other, other_text, _ = source[row]
            if other != item and not np.array_equal(text, other_text):
                return other
        return (item + 1) % len(source.dataset.media_index)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        repeat, row = divmod(index, len(source.dataset))
        matches = rng.random() < 0.5 if source.training else repeat
        item, text, _ = source[row]
        masked = self.masker.mask(self.framed(text[: self.room]), rng)
        item = item if matches else self._other_image(source, item, text, rng)
        labels = concat_ids(masked["labels"], self.image_ids + IGNORE)
        return {
            "inputs": concat_ids(masked["inputs"], self.image_ids),
            "segments": concat_ids(np.zeros_like(masked["inputs"]), self.image_ids + 1),
            "pixels": self.pixels(source, item, rng),
            "labels": labels if matches else np.full_like(labels, IGNORE),
            "class": int(matches),
        }

    def text_part(self, example: Example) -> dict[str, Any]:
        return {key: example[key][: -len(self.image_ids)] for key in ("inputs", "labels")}
