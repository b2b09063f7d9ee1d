"""Bringing each image's vector near its text's, and far from the others' (Radford et al., 2021)."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.data.sampling.collate import Arrays, Example, real_tokens
from pretrainer.objectives.common.multimodal import Augmentation, OnImages

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements

POOL = 1000  # held-out pairs among which each seeks its own, at most
MARK = 6  # bytes


def _marks(*sides: np.ndarray) -> np.ndarray:
    """These tell which examples share a text, and which an image."""
    digests = (hashlib.sha256(side.tobytes()).digest()[:MARK] for side in sides)
    return np.frombuffer(b"".join(digests), np.uint8)


class Contrastive(OnImages):
    Options = Augmentation
    layout = "captioned_images"
    modality = "text beside images"
    heads = ("clr",)
    dual_encoder = True
    is_contrastive = True
    keeps_aspect_ratio = True
    longest_text = 77
    family = "clip"
    epochs = 40

    def widths(self) -> dict[str, int]:
        return {"inputs": self.seq_len, "pair_inputs": len(self.places)}

    def needs(self, name: str) -> ModelRequirements:
        """CLIPModel reads a text at its first closing token, and takes the id 2 for the largest."""
        before, _, after = self.frame
        found = after == [self.tokenizer.end_id] != [2] and after[0] not in before
        return replace(super().needs(name), export_blocker=None if found else "this closing token")

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        item, text, _ = source[index]
        inputs, pixels = self.framed(text[: self.room]), self.pixels(source, item, rng)
        example = {"inputs": inputs, "pair_inputs": self.places, "pixels": pixels}
        return example if source.training else example | {"marks": _marks(inputs, pixels)}

    def text_of(self, example: Example) -> dict[str, Any]:
        return {"inputs": example["inputs"]}

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        batch = super().collate(examples, fixed)
        batch.pop("pair_inputs.lengths", None)  # no patch is padding
        return batch

    def counts(self, batch: Arrays) -> dict[str, int]:
        tokens = real_tokens(batch, "inputs") + batch["pair_inputs"].size
        return {"tokens": tokens, **dict.fromkeys(("loss", "acc"), len(batch["inputs"]))}

    def step(
        self,
        model: ModelBase,
        micro_batches: Iterable[Batch],
        counts: Mapping[str, int],
        backward: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        from pretrainer.nn.contrastive_loss import contrastive_step

        return contrastive_step(
            lambda x: model(x)["clr"], list(micro_batches), counts["loss"], backward
        )

    def example_rows(self, model: ModelBase, batch: Batch) -> Tensor:
        """Each row is the text's vector, the image's, the scale, and the marks."""
        import torch

        vectors, scale = model(batch)["clr"]
        return torch.cat([vectors.flatten(1), scale.expand(len(vectors), 1), batch["marks"]], 1)

    def compared(self, rows: np.ndarray) -> dict[str, float]:
        import torch

        from pretrainer.nn.contrastive_loss import retrieval_sums

        values, pools, sums = torch.from_numpy(rows), -(-len(rows) // POOL), Counter[str]()
        for pool in range(pools):
            vectors, scales, marks = values[pool::pools].tensor_split([-2 * MARK - 1, -2 * MARK], 1)
            vectors, marks = (x.unflatten(1, (2, -1)) for x in (vectors, marks))
            sums.update(retrieval_sums(vectors, scales[0, 0], marks))
        means = {name: total / len(rows) for name, total in sums.items()}
        return means | {"candidates": round(means["candidates"])}

    def uniform_loss(self, model: ModelBase) -> float:
        """A confident model's held-out loss passes a guess's while it still ranks far better."""
        return math.inf
