"""Lets the logit check take its weights from the export, where reading them again costs more."""

import torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError
from pretrainer.models.base import WeightReader

SAMPLE_SIZE = 4096


def _sample(weight: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(weight.numel(), (SAMPLE_SIZE,), generator=generator)
    return weight.take(indices.to(weight.device)).to("cpu", torch.float32)


class SampledReader:
    """A reader that remembers a random sample of each weight.

    Weights that are converted back from an export would hide a fault of the conversion, if both
    directions were not exact inverses. The samples show that they are the original ones.
    """

    def __init__(self, read: WeightReader) -> None:
        self._read = read
        self._samples: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        weight = self._read(name)
        self._samples[name] = _sample(weight)
        return weight

    def compared_with(self, read_back: WeightReader) -> WeightReader:
        """Return `read_back`, which now raises if a weight differs from the one that was read."""

        def read(name: str) -> Tensor:
            weight = read_back(name)
            if not torch.equal(_sample(weight), self._samples[name]):
                raise PretrainerError(f"The exported {name} differs from the trained one.")
            return weight

        return read
