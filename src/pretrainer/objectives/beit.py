"""Predicting the codes of an image's masked patches (Bao et al., 2022)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.data.sampling.collate import Example
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.common.multimodal import OnImages

FLATTEST = 0.3  # a block's height over its width, or the reverse
MAX_MISSES = 10


def block_mask(
    grid: tuple[int, int], count: int, least: int, rng: np.random.Generator
) -> np.ndarray:
    """Choose `count` patches, in rectangles of about `least` or more while those still fit."""
    mask, misses = np.zeros(grid, bool), 0
    while (left := count - int(mask.sum())) and misses < MAX_MISSES:
        size, shape, down, across = rng.random(4).tolist()
        area, aspect = least + size * max(0, left - least), FLATTEST ** (2 * shape - 1)
        sides = (math.sqrt(area * aspect), math.sqrt(area / aspect))
        high, wide = (min(max(1, round(x)), most) for x, most in zip(sides, grid, strict=True))
        top, start = int(down * (grid[0] - high + 1)), int(across * (grid[1] - wide + 1))
        block = mask[top : top + high, start : start + wide]
        if 0 < block.size - block.sum() <= left:
            block[:] = True
        else:
            misses += 1
    mask.flat[rng.choice(np.flatnonzero(~mask), left, replace=False)] = True
    return mask.ravel()


def greyed(pixels: np.ndarray, masked: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    side = pixels.shape[0] // grid[0]
    hidden = masked.reshape(grid).repeat(side, 0).repeat(side, 1)
    return np.where(hidden[..., None], np.uint8(128), pixels[: len(hidden), : hidden.shape[1]])


class MaskedImages(OnImages):
    """An image is not cropped, since its codes are computed once."""

    class Options(Section):
        mask_rate: float = Field(default=0.4, gt=0, lt=1)
        """The share of the patches that is masked."""
        block_size: Count | Auto = "auto"
        """The fewest patches in a masked rectangle. `auto` is 16 of 196, in proportion."""

    layout = "images"
    modality = "images"
    heads = ("mlm",)
    special_tokens = ()
    adds_special_tokens = False
    needs_image_tokenizer = True
    family = "beit"
    epochs = 15

    @property
    def fixed_length(self) -> bool:
        return True

    def needs(self, name: str) -> ModelRequirements:
        assert self.tokenizer.codebook is not None
        return replace(super().needs(name), target_vocab_size=self.tokenizer.codebook.size)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        item, count = source[index][0], self.patches.count
        least = value_or(
            self.options.block_size, max(1, round(count * 16 / 196))
        )  # as in the paper
        hidden = max(1, round(self.options.mask_rate * count))
        inputs, labels = self.places.copy(), np.full(1 + count, IGNORE)
        inputs[1:] = mask = block_mask(self.patches.grid, hidden, least, rng)
        labels[1:][mask] = source.records.derived[item][mask]
        return {"inputs": inputs, "pixels": self.pixels(source, item, rng), "labels": labels}

    def pictures_of(self, example: Example) -> dict[str, np.ndarray]:
        masked = greyed(example["pixels"], example["inputs"][1:] > 0, self.patches.grid)
        return {"image": example["pixels"], "masked": masked}
