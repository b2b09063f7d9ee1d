"""The weights of a model folder, whether they are safetensors or pickles."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.conversion import shard_index
from pretrainer.conversion.hf_trainer import float_shapes
from pretrainer.conversion.scan import survey
from pretrainer.conversion.sources import Origin, opened
from pretrainer.core.errors import UserError
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.data import tensor_bytes
from pretrainer.pickles.limits import Unreadable

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"
SAFE = ("model.safetensors", INDEX)
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def listed_shards(index: Path) -> list[str]:
    """A file that is no index lists none. If it should be one, the survey says what is wrong."""
    if shard_index.INDEX.search(index.name) and isinstance(source := opened(index), Source):
        with suppress(Unreadable):
            return shard_index.read_index(index.name, source).shards
    return []


def _origin(folder: Path, name: str) -> Origin:
    """Take the first form of the weights of which more than an index is there."""
    if folder == Path(name) / "model":  # messages name a run's files by their whole paths
        name = str(folder)
    choices = []
    for first in (x for x in (*SAFE, *PICKLED) if (folder / x).exists()):
        listed = listed_shards(folder / first)
        files = {x: opened(folder / x) for x in (first, *listed) if (folder / x).exists()}
        choices.append((bool(listed) and len(files) == 1, files))
    if not choices:
        raise UserError(
            f"{name} has neither {SAFE[0]} nor {PICKLED[0]}, nor an index of either. "
            "Copy the model's weights into it."
        )
    return Origin(name, "folder", min(choices, key=lambda choice: choice[0])[1])


def pickled_tensor(view: Any, place: str) -> "Tensor":
    import torch

    tensor = torch.empty(view.shape, dtype=getattr(torch, view.dtype.name))
    if view.size:
        target, at = tensor.reshape(-1).view(torch.uint8).numpy().data, 0
        try:
            for piece in tensor_bytes(view):
                target[at : at + len(piece)], at = piece, at + len(piece)
        except Unreadable as error:
            raise UserError(f"{place}: {error}") from None
    return tensor


class FolderWeights(Mapping[str, "Tensor"]):
    """Only the lists of tensors are read at first, which needs no torch; then one at a time."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._survey = folder, survey(_origin(folder, name))
        self._survey.require_readable()
        findings = self._survey.findings
        self._homes = {  # a key with a slash is that of something attached to a weight
            key: file for file, found in findings.items() for key in found.tensors if "/" not in key
        }
        self._safe: dict[str, Mapping[str, Tensor]] = {}

    def __getitem__(self, key: str) -> "Tensor":
        from pretrainer.checkpoint.tensors import StoredTensors

        file = self._homes[key]
        pickled = self._survey.findings[file].pickled
        if pickled is None or pickled.tree is None:
            if file not in self._safe:
                self._safe[file] = StoredTensors([self._folder / file])
            return self._safe[file][key]
        return pickled_tensor(pickled.tree.tensors[key], self._survey.origin.place(file))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        findings = self._survey.findings
        return {key: tuple(findings[file].tensors[key].shape) for key, file in self._homes.items()}

    @property
    def main_dtype(self) -> str:
        """The name in PyTorch of the dtype that most of the entries have."""
        entries: Counter[str] = Counter()
        for key, file in self._homes.items():
            tensor = self._survey.findings[file].tensors[key]
            entries[tensor.dtype] += math.prod(tensor.shape)
        floats = [name for name, _ in entries.most_common() if "float" in name]
        return floats[0] if floats else "float32"

    def pickled_order(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes in the model's own order, which only pickles keep."""
        pickles = (finding.pickled for finding in self._survey.findings.values())
        return float_shapes(x.tree for x in pickles if x and x.tree)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
