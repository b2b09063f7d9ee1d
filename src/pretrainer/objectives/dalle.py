"""DALL-E: a decoder that generates VQ tokens from text, or the reverse (Ramesh et al., 2021)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Example
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Ids, concat_ids
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.objectives.traits import Requirements
from pretrainer.tokenization.tokenizer import Tokenizer


def image_prompt(tokenizer: Tokenizer, text: Ids, length: int) -> np.ndarray:
    """Return the prompt from which an image is generated.

    The text is padded to `length`, so that each patch always has the same position.
    """
    before, _, after = tokenizer.special_template
    room = length - len(before) - len(after)
    text = text[:room]
    padding = [tokenizer.special_ids.get("pad", after[-1])] * (room - len(text))
    return concat_ids(before, text, padding, after)


def caption_prompt(tokenizer: Tokenizer, vq_tokens: Ids) -> np.ndarray:
    """Return the prompt for captioning an image. VQ token ids follow the text vocabulary."""
    before, _, after = tokenizer.special_template
    return concat_ids(before, np.add(vq_tokens, tokenizer.size), after)


class TextToImage(MultimodalObjective):
    """A prefix LM on text and VQ tokens. Validation always scores the image, given the text."""

    class Options(SmoothingOptions):
        caption_rate: float = Field(default=0.25, ge=0, lt=1)
        """The fraction of examples that generate the text from the image."""

    layout = "captioned_images"
    requirements = Requirements(needs_image_tokenizer=True, keeps_aspect_ratio=True)
    family = "dalle"
    mask = "causal_with_prefix"
    epochs = 20
    dropout = 0.1

    def max_lengths(self) -> dict[str, int]:
        return {"inputs": self.seq_len + self.processor.patches.count}

    def model_requirements(self, name: str) -> ModelRequirements:
        size = self.tokenizer.size + self.processor.codebook_size
        return replace(super().model_requirements(name), vocab_size=size)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        item, text, _ = source[index]
        tokenizer = self.tokenizer
        vq_tokens = source.dataset.features[item]
        if source.training and rng.random() < self.options.caption_rate:
            prefix = caption_prompt(tokenizer, vq_tokens)
            target = concat_ids(text[: self.room], self.special_template.after)
        else:
            prefix = image_prompt(tokenizer, text, self.seq_len)
            target = vq_tokens + tokenizer.size
        row = concat_ids(prefix, target)[: self.max_lengths()["inputs"] + 1]
        is_target = np.arange(len(row)) >= len(prefix)
        return {
            "inputs": row[:-1],
            "segments": is_target[:-1].astype(np.int64),
            "labels": np.where(is_target, row, IGNORE)[1:],
        }

    @cached_property
    def _vqgan(self) -> Any:
        return self.processor.load_vqgan()

    def decode_image(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Decode the VQ tokens among `ids` into an image."""
        import torch

        vq_tokens = torch.tensor(ids) - self.tokenizer.size
        grid = vq_tokens[vq_tokens >= 0].view(1, *self.processor.patches.grid)
        return self._vqgan.decode(grid)[0].numpy()

    def text_part(self, example: Example) -> dict[str, Any]:
        kept = np.less(example["inputs"], self.tokenizer.size)
        return {key: np.compress(kept, example[key]).tolist() for key in ("inputs", "labels")}

    def display_images(self, example: Example) -> dict[str, np.ndarray]:
        ids = concat_ids(example["inputs"], example["labels"][-1:])
        return {"its codes": self.decode_image(ids)}
