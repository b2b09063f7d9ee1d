"""Writes and reads safetensors files."""

import errno
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError, first_line
from pretrainer.core.files import DamagedFile


def require_finite(name: str, tensor: Tensor) -> None:
    """Raise an error if a tensor that is about to be saved holds an infinity or a NaN."""
    if not tensor.numel() or not tensor.is_floating_point():
        return
    if tensor.itemsize == 1:  # float8 has no `aminmax`
        tensor = tensor.float()
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise PretrainerError(
            f"{name} is not finite, so it was not saved. Train again with a lower optim.lr."
        )


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """Write `tensors`, refusing values that are not finite.

    safetensors writes several keys of `metadata` in a random order, so give at most one: equal
    tensors then have equal checksums.
    """
    for name, tensor in tensors.items():
        require_finite(name, tensor)
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file private to its owner
    try:
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(contiguous, path, metadata=dict(metadata) or {"format": "pt"})
    except safetensors.SafetensorError as error:
        code = re.search(r"([\w /]+) \(os error (\d+)\)", str(error))
        number, reason = (int(code[2]), code[1].strip()) if code else (errno.EIO, str(error))
        raise OSError(number, reason, str(path)) from None
    path.chmod(mode)


class StoredTensors(Mapping[str, Tensor]):
    """The tensors in some safetensors files. They are memory-mapped, and read only where used."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, "pt")
            except (safetensors.SafetensorError, OSError) as error:
                raise DamagedFile(
                    f"{path} is missing or damaged ({first_line(error)}). Fetch it again."
                ) from None
            self._files |= dict.fromkeys(file.keys(), file)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
