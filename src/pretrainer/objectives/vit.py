"""ViT: image classification from patches (Dosovitskiy et al., 2021)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source
from pretrainer.objectives.cls import ClassOptions, LabelledObjective
from pretrainer.objectives.common.multimodal import AugmentationOptions, ImageObjective, MediaRows
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.objectives.traits import Requirements


class ImageClassification(LabelledObjective, ImageObjective):
    class Options(ClassOptions, AugmentationOptions, SmoothingOptions):
        pass

    layout = "labelled_images"
    special_tokens = ()
    requirements = Requirements(modality="images", adds_special_tokens=False)
    family = "vit"
    mask = "fully_visible"
    epochs = 30

    @property
    def fixed_length(self) -> bool:
        return True

    def source(self, records: TokenizedDataset) -> Source:
        return MediaRows(records, True, self.class_ids(records))

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        item, _, label = source[index]
        return {"inputs": self.image_ids, "pixels": self.pixels(source, item, rng), "class": label}
