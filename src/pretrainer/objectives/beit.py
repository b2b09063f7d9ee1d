"""BEiT: predict the VQ tokens of an image's masked patches (Bao et al., 2022)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.data.sampling.collate import Example
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.common.multimodal import ImageObjective
from pretrainer.objectives.traits import Requirements

MIN_ASPECT = 0.3  # a block's height over its width, or the reverse
MAX_MISSES = 10


def block_mask(
    grid: tuple[int, int], count: int, min_block: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a flat mask of `count` patches, made of rectangles of about `min_block` or more.

    Once rectangles no longer fit, the remaining patches are drawn singly.
    """
    mask = np.zeros(grid, bool)
    misses = 0
    while (remaining := count - int(mask.sum())) and misses < MAX_MISSES:
        area_draw, aspect_draw, top_draw, left_draw = rng.random(4).tolist()
        area = min_block + area_draw * max(0, remaining - min_block)
        aspect = MIN_ASPECT ** (2 * aspect_draw - 1)
        height = min(max(1, round(math.sqrt(area * aspect))), grid[0])
        width = min(max(1, round(math.sqrt(area / aspect))), grid[1])
        top = int(top_draw * (grid[0] - height + 1))
        start = int(left_draw * (grid[1] - width + 1))
        block = mask[top : top + height, start : start + width]
        if 0 < block.size - block.sum() <= remaining:
            block[:] = True
        else:
            misses += 1
    mask.flat[rng.choice(np.flatnonzero(~mask), remaining, replace=False)] = True
    return mask.ravel()


def grey_out(pixels: np.ndarray, masked: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Return the image with its masked patches in grey, for display."""
    side = pixels.shape[0] // grid[0]
    hidden = masked.reshape(grid).repeat(side, 0).repeat(side, 1)
    return np.where(hidden[..., None], np.uint8(128), pixels[: len(hidden), : hidden.shape[1]])


class MaskedImages(ImageObjective):
    """Masked image modelling. There are no random crops, since VQ tokens are computed once."""

    class Options(Section):
        mask_rate: float = Field(default=0.4, gt=0, lt=1)
        """The fraction of patches that is masked."""
        block_size: Count | Auto = "auto"
        """The minimum number of patches in a masked rectangle. `auto` is 16 per 196 patches."""

    layout = "images"
    heads = ("mlm",)
    special_tokens = ()
    requirements = Requirements(
        modality="images", adds_special_tokens=False, needs_image_tokenizer=True
    )
    family = "beit"
    epochs = 15

    @property
    def fixed_length(self) -> bool:
        return True

    def model_requirements(self, name: str) -> ModelRequirements:
        size = self.processor.codebook_size
        return replace(super().model_requirements(name), target_vocab_size=size)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        item = source[index][0]
        count = self.patches.count
        paper_block = max(1, round(count * 16 / 196))
        min_block = value_or(self.options.block_size, paper_block)
        num_masked = max(1, round(self.options.mask_rate * count))
        mask = block_mask(self.patches.grid, num_masked, min_block, rng)
        inputs = self.image_ids.copy()
        inputs[1:] = mask
        labels = np.full(1 + count, IGNORE)
        labels[1:][mask] = source.dataset.features[item][mask]
        return {"inputs": inputs, "pixels": self.pixels(source, item, rng), "labels": labels}

    def display_images(self, example: Example) -> dict[str, np.ndarray]:
        masked = grey_out(example["pixels"], example["inputs"][1:] > 0, self.patches.grid)
        return {"image": example["pixels"], "masked": masked}
