"""Reads the weights of a model folder, from safetensors or from pickles."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.conversion import shard_index
from pretrainer.conversion.hf_trainer import float_shapes
from pretrainer.conversion.scan import scan_files
from pretrainer.conversion.sources import Origin, open_source
from pretrainer.core.errors import UserError
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.data import tensor_bytes
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.values import TensorView

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"
SAFE = ("model.safetensors", INDEX)
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def listed_shards(index: Path) -> list[str]:
    """Return the shard files that an index lists, or none if it is missing or unreadable.

    The error for a damaged index comes later, from `survey`.
    """
    if shard_index.INDEX.search(index.name) and isinstance(source := open_source(index), Source):
        with suppress(Unreadable):
            return shard_index.read_index(index.name, source).shards
    return []


def _weight_files(folder: Path, name: str) -> Origin:
    """Choose the files to read: safetensors before pickles, and an index without shards last."""
    if folder == Path(name) / "model":  # messages name a run's files by their full paths
        name = str(folder)
    choices = []
    for first in (*SAFE, *PICKLED):
        if not (folder / first).exists():
            continue
        shards = listed_shards(folder / first)
        files = {
            file: open_source(folder / file)
            for file in (first, *shards)
            if (folder / file).exists()
        }
        only_index = bool(shards) and len(files) == 1
        choices.append((only_index, files))
    if not choices:
        raise UserError(
            f"{name} has neither {SAFE[0]} nor {PICKLED[0]}, nor an index of either. "
            "Copy the model's weights into it."
        )
    return Origin(name, "folder", min(choices, key=lambda choice: choice[0])[1])


def read_pickled_bytes(view: TensorView, target: memoryview, place: str) -> None:
    """Fill `target` with one tensor's bytes out of a pickle. `place` names the file in errors."""
    offset = 0
    try:
        for chunk in tensor_bytes(view):
            target[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
    except Unreadable as error:
        raise UserError(f"{place}: {error}") from None


def read_pickled_tensor(view: Any, place: str) -> "Tensor":
    """Read one tensor out of a pickle. `place` names the file in errors."""
    import torch

    tensor = torch.empty(view.shape, dtype=getattr(torch, view.dtype.name))
    if view.size:
        read_pickled_bytes(view, tensor.reshape(-1).view(torch.uint8).numpy().data, place)
    return tensor


class FolderWeights(Mapping[str, "Tensor"]):
    """A lazy state dict over a model folder, which reads each tensor when it is looked up.

    Listing the names and shapes does not import torch.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._survey = scan_files(_weight_files(folder, name))
        self._survey.require_readable()
        findings = self._survey.file_infos
        self._file_of = {  # a key with a slash names an attribute of a weight, not a weight
            key: file for file, info in findings.items() for key in info.tensors if "/" not in key
        }
        self._safetensors: dict[str, Mapping[str, Tensor]] = {}

    def __getitem__(self, key: str) -> "Tensor":
        from pretrainer.checkpoint.tensors import StoredTensors

        file = self._file_of[key]
        pickled = self._survey.file_infos[file].pickled
        if pickled is None or pickled.tree is None:
            if file not in self._safetensors:
                self._safetensors[file] = StoredTensors([self._folder / file])
            return self._safetensors[file][key]
        return read_pickled_tensor(
            pickled.tree.tensors[key], self._survey.origin.display_path(file)
        )

    @property
    def files(self) -> list[Path]:
        return [self._folder / file for file in sorted(set(self._file_of.values()))]

    @property
    def safetensors_files(self) -> list[Path]:
        infos = self._survey.file_infos.items()
        return [self._folder / file for file, info in infos if info.format == "safetensors"]

    def pickled_views(self) -> dict[str, tuple[TensorView, str]]:
        """Return each tensor that a pickle holds, unread, and the name of its file for errors."""
        views = {}
        for key, file in self._file_of.items():
            if (pickled := self._survey.file_infos[file].pickled) and pickled.tree:
                views[key] = pickled.tree.tensors[key], self._survey.origin.display_path(file)
        return views

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        findings = self._survey.file_infos
        return {
            key: tuple(findings[file].tensors[key].shape) for key, file in self._file_of.items()
        }

    @property
    def main_dtype(self) -> str:
        """The PyTorch name of the floating-point dtype that most parameters have."""
        counts: Counter[str] = Counter()
        for key, file in self._file_of.items():
            tensor = self._survey.file_infos[file].tensors[key]
            counts[tensor.dtype] += math.prod(tensor.shape)
        floats = [name for name, _ in counts.most_common() if "float" in name]
        return floats[0] if floats else "float32"

    def pickled_order(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes in the order of the model's parameters, which only pickles keep."""
        pickles = (finding.pickled for finding in self._survey.file_infos.values())
        return float_shapes(pickle.tree for pickle in pickles if pickle and pickle.tree)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)
