"""CLIP: a contrastive loss between image and text embeddings (Radford et al., 2021)."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.data.sampling.collate import Arrays, Example, count_tokens
from pretrainer.objectives.common.multimodal import AugmentationOptions, ImageObjective
from pretrainer.objectives.traits import Requirements

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements

MAX_CANDIDATES = 1000  # validation ranks each pair among at most this many
DIGEST_BYTES = 6


def _digests(*sides: np.ndarray) -> np.ndarray:
    """Hash the text and the image, so that validation can recognise duplicates of either."""
    digests = (hashlib.sha256(side.tobytes()).digest()[:DIGEST_BYTES] for side in sides)
    return np.frombuffer(b"".join(digests), np.uint8)


class Contrastive(ImageObjective):
    Options = AugmentationOptions
    layout = "captioned_images"
    heads = ("clr",)
    requirements = Requirements(
        modality="text beside images",
        dual_encoder=True,
        is_contrastive=True,
        keeps_aspect_ratio=True,
    )
    max_auto_seq_len = 77
    family = "clip"
    epochs = 40

    def max_lengths(self) -> dict[str, int]:
        return {"inputs": self.seq_len, "pair_inputs": len(self.image_ids)}

    def model_requirements(self, name: str) -> ModelRequirements:
        # CLIPModel pools at the first EOS token, or at the largest id if the EOS id is 2.
        before, _, after = self.special_template
        eos = self.tokenizer.end_id
        pools_at_end = after == [eos] and eos != 2 and eos not in before
        blocker = None if pools_at_end else "this closing token"
        return replace(super().model_requirements(name), export_blocker=blocker)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        item, text, _ = source[index]
        inputs = self.framed(text[: self.room])
        pixels = self.pixels(source, item, rng)
        example = {"inputs": inputs, "pair_inputs": self.image_ids, "pixels": pixels}
        return example if source.training else example | {"marks": _digests(inputs, pixels)}

    def text_part(self, example: Example) -> dict[str, Any]:
        return {"inputs": example["inputs"]}

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        batch = super().collate(examples, fixed)
        batch.pop("pair_inputs.lengths", None)  # no patch is padding
        return batch

    def counts(self, batch: Arrays) -> dict[str, int]:
        tokens = count_tokens(batch, "inputs") + batch["pair_inputs"].size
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
            lambda batch: model(batch)["clr"], list(micro_batches), counts["loss"], backward
        )

    def per_example_outputs(self, model: ModelBase, batch: Batch) -> Tensor:
        """Concatenate each example's text embedding, image embedding, logit scale and digests."""
        import torch

        vectors, scale = model(batch)["clr"]
        return torch.cat([vectors.flatten(1), scale.expand(len(vectors), 1), batch["marks"]], 1)

    def contrastive_metrics(self, outputs: np.ndarray) -> dict[str, float]:
        import torch

        from pretrainer.nn.contrastive_loss import retrieval_sums

        num_pools = -(-len(outputs) // MAX_CANDIDATES)
        sums = Counter[str]()
        for start in range(num_pools):
            pool = torch.from_numpy(outputs)[start::num_pools]
            vectors, scales, digests = pool.tensor_split(
                [-2 * DIGEST_BYTES - 1, -2 * DIGEST_BYTES], 1
            )
            vectors, digests = vectors.unflatten(1, (2, -1)), digests.unflatten(1, (2, -1))
            sums.update(retrieval_sums(vectors, scales[0, 0], digests))
        means = {name: total / len(outputs) for name, total in sums.items()}
        return means | {"candidates": round(means["candidates"])}

    def uniform_loss(self, model: ModelBase) -> float:
        """Return no bound: an overconfident model can rank well with a worse loss than guessing."""
        return math.inf
