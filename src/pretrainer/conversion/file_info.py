"""Identifying one file's format and tensors, for `inspect`, `convert` and loading weights."""

import re
from dataclasses import dataclass, field

from pretrainer.conversion.safetensors import TensorInfo, list_tensors
from pretrainer.pickles import data
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.reader import PickleInfo, read_pickle
from pretrainer.pickles.sniff import (
    HEAD_BYTES,
    PACKED_FORMATS,
    PICKLE_FORMATS,
    UNPACK_ADVICE,
    sniff,
)

# A file with such a name is never passed as harmless just because it has no known format.
_CHECKPOINT = re.compile(
    r"\.(bin|pt|pth|ckpt|pkl|pickle|joblib|safetensors)(\.(gz|bz2|xz|z|zst|lz4|zip|tar|\d+))?$",
    re.I,
)
# `transformers` unpickles files with these names, so even a known other format is suspect there.
_ALWAYS_UNPICKLED = re.compile(
    r"(^|/)(\w*pytorch_model|adapter_model|training_args|optimizer|scheduler)[^/]*$"
)
_OPENVINO = re.compile(r"(^|/)openvino[^/]*\.bin$")  # raw weights, without magic bytes
_REFUSALS = {
    "lfs": ("it is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its clone."),
    **{
        file_format: (f"it is {what}", UNPACK_ADVICE)
        for file_format, what in PACKED_FORMATS.items()
    },
}
_DISTRIBUTED = (
    "it is a part of a distributed checkpoint, which is not read. Where you trust it, join its "
    "parts with torch.distributed.checkpoint.format_utils."
)


@dataclass
class FileInfo:
    """One file's format, its tensors, and the reason if it is unreadable."""

    format: str
    source: Source | None = None
    pickled: PickleInfo | None = None
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    error: str | None = None

    @property
    def verdict(self) -> str:
        """The file's worst verdict, as a key of VERDICTS.

        `code` outranks `unreadable`, since an unpickler runs a broken pickle until it fails.
        """
        verdicts = set(self.pickled.imports.values() if self.pickled else ())
        if "code" in verdicts:
            return "code"
        if self.error:
            return "unreadable"
        return "unknown" if "unknown" in verdicts else "plain"

    def verify(self) -> None:
        """Check every checksum in the file, and store a failure in `error`."""
        if self.error or not self.pickled:
            return
        try:
            for extent in self.pickled.extents:
                data.verify(extent)
        except Unreadable as error:
            self.error = str(error)


def _read(info: FileInfo, name: str, source: Source, expected: bool) -> None:
    head = source.read_up_to(0, HEAD_BYTES)
    info.format = file_format = sniff(head, source.size)
    if file_format in _REFUSALS:
        raise Unreadable(*_REFUSALS[file_format])
    if file_format == "safetensors":
        info.tensors = list_tensors(source)
    elif file_format in PICKLE_FORMATS:
        pickled = read_pickle(source, head)
        info.format = pickled.format
        info.error = pickled.error
        info.pickled = None if pickled.format == "other" else pickled
        if pickled.tree:
            for key, tensor in pickled.tree.tensors.items():
                info.tensors[key] = TensorInfo(tensor.dtype.name, tensor.shape, tensor.size)
    if file_format == "foreign":
        info.format = "other"
        expected = expected and bool(_ALWAYS_UNPICKLED.search(name))
    if info.format == "other" and expected:
        info.format = "unknown"
        what = "neither a pickle nor safetensors" if source.size else "empty"
        fix = "If it should be a checkpoint, fetch it again."
        raise Unreadable(f"it is {what}", "Name its folder." if name.endswith(".json") else fix)


def read_file_info(name: str, source: Source | Unreadable, expected: bool = False) -> FileInfo:
    """Identify a file and list its tensors. A failure is stored in the result, not raised.

    An unknown format is an error if a checkpoint is `expected`, or if the name suggests one.
    """
    if isinstance(source, Unreadable):
        return FileInfo("unknown", error=str(source))
    info = FileInfo("unknown", source)
    expected = expected or bool(_CHECKPOINT.search(name) and not _OPENVINO.search(name))
    try:
        _read(info, name, source, expected)
    except Unreadable as error:
        info.error = str(error)
    except OSError as error:
        info.error = f"it cannot be read: {error.strerror}. Make it readable."
    if info.error and name.endswith(".distcp"):
        info.error = _DISTRIBUTED
    return info
