"""One stack that writes an image's codes after its text, or the reverse (Ramesh et al., 2021)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Example
from pretrainer.media.config import ImageProcessorConfig
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Ids, Smoothing, concat_ids
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.tokenization.tokenizer import Tokenizer


def before_codes(tokenizer: Tokenizer, text: Ids, length: int) -> np.ndarray:
    """The text is padded to `length`, so that each patch always has the same position."""
    before, _, after = tokenizer.frame
    text = text[: (room := length - len(before) - len(after))]
    return concat_ids(
        before, text, [tokenizer.special.get("pad", after[-1])] * (room - len(text)), after
    )


def before_caption(tokenizer: Tokenizer, codes: Ids) -> np.ndarray:
    """Code c has the id that comes c after the text's last."""
    return concat_ids(tokenizer.frame.before, np.add(codes, tokenizer.size), tokenizer.frame.after)


class Drawing(MultimodalObjective):
    """Only what is written is scored. Held out, that is always the image."""

    class Options(Smoothing):
        caption_rate: float = Field(default=0.25, ge=0, lt=1)
        """The share of the examples that go from codes to text."""

    layout = "captioned_images"
    needs_image_tokenizer = True
    keeps_aspect_ratio = True
    family = "dalle"
    mask = "causal_with_prefix"
    epochs = 20
    dropout = 0.1

    def widths(self) -> dict[str, int]:
        assert isinstance(self.tokenizer.medium, ImageProcessorConfig)
        return {"inputs": self.seq_len + self.tokenizer.medium.patches.count}

    def needs(self, name: str) -> ModelRequirements:
        assert self.tokenizer.codebook is not None
        size = self.tokenizer.size + self.tokenizer.codebook.size
        return replace(super().needs(name), vocab_size=size)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (item, text, _), tokenizer = source[index], self.tokenizer
        codes = source.records.derived[item]
        if source.training and rng.random() < self.options.caption_rate:
            given, rest = (
                before_caption(tokenizer, codes),
                concat_ids(text[: self.room], self.frame.after),
            )
        else:
            given, rest = before_codes(tokenizer, text, self.seq_len), codes + tokenizer.size
        row = concat_ids(given, rest)[: self.widths()["inputs"] + 1]
        written = np.arange(len(row)) >= len(given)
        return {
            "inputs": row[:-1],
            "segments": written[:-1].astype(np.int64),
            "labels": np.where(written, row, IGNORE)[1:],
        }

    @cached_property
    def _vqgan(self) -> Any:
        from pretrainer.data.media.features import open_vqgan

        return open_vqgan(self.tokenizer)

    def drawn(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the image whose codes are among `ids`."""
        import torch

        assert isinstance(self.tokenizer.medium, ImageProcessorConfig)
        codes = torch.tensor(ids) - self.tokenizer.size
        return self._vqgan.decode(codes[codes >= 0].view(1, *self.tokenizer.medium.patches.grid))[
            0
        ].numpy()

    def text_of(self, example: Example) -> dict[str, Any]:
        kept = np.less(example["inputs"], self.tokenizer.size)
        return {key: np.compress(kept, example[key]).tolist() for key in ("inputs", "labels")}

    def pictures_of(self, example: Example) -> dict[str, np.ndarray]:
        return {"its codes": self.drawn(concat_ids(example["inputs"], example["labels"][-1:]))}
