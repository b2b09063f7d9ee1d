"""Classifying an image from its patches (Dosovitskiy et al., 2021)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Smoothing, Source
from pretrainer.objectives.cls import Classes, Labelled
from pretrainer.objectives.common.multimodal import Augmentation, MediaRows, OnImages


class ImageClassification(Labelled, OnImages):
    class Options(Classes, Augmentation, Smoothing):
        pass

    layout = "labelled_images"
    modality = "images"
    special_tokens = ()
    adds_special_tokens = False
    family = "vit"
    mask = "fully_visible"
    epochs = 30

    @property
    def fixed_length(self) -> bool:
        return True

    def source(self, records: TokenizedDataset) -> Source:
        return MediaRows(records, True, self.classes(records))

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        item, _, label = source[index]
        return {"inputs": self.places, "pixels": self.pixels(source, item, rng), "class": label}
