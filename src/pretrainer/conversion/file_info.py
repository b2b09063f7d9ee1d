"""What one file is and holds. `inspect`, `convert` and the loading of weights all start here."""

import re
from dataclasses import dataclass, field

from pretrainer.conversion.safetensors import Listed, read_header
from pretrainer.pickles import data
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.reader import Pickled, read_pickled
from pretrainer.pickles.sniff import HEAD, PACKED, PICKLES, UNPACK, sniff

# A file with such a name is never passed as harmless just because it has no known format.
_CHECKPOINT = re.compile(
    r"\.(bin|pt|pth|ckpt|pkl|pickle|joblib|safetensors)(\.(gz|bz2|xz|z|zst|lz4|zip|tar|\d+))?$",
    re.I,
)
_UNPICKLED = re.compile(
    r"(^|/)(\w*pytorch_model|adapter_model|training_args|optimizer|scheduler)[^/]*$"
)
_OPENVINO = re.compile(r"(^|/)openvino[^/]*\.bin$")  # raw weights, without a mark
_REFUSALS = {
    "lfs": ("it is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its clone."),
    **{kind: (f"it is {what}", UNPACK) for kind, what in PACKED.items()},
}
_DISTRIBUTED = (
    "it is a part of a distributed checkpoint, which is not read. Where you trust it, join its "
    "parts with torch.distributed.checkpoint.format_utils."
)


@dataclass
class Finding:
    format: str
    source: Source | None = None
    pickled: Pickled | None = None
    tensors: dict[str, Listed] = field(default_factory=dict)
    error: str | None = None

    @property
    def verdict(self) -> str:
        """A loader runs a broken pickle up to its break, so code outranks an error."""
        found = set(self.pickled.imports.values() if self.pickled else ())
        found |= {"unreadable"} if self.error else set()
        return next((x for x in ("code", "unreadable", "unknown") if x in found), "plain")

    def verify(self) -> None:
        """Read all that has a checksum."""
        try:
            for extent in self.pickled.extents if self.pickled and not self.error else ():
                data.verify(extent)
        except Unreadable as error:
            self.error = str(error)


def _read(finding: Finding, name: str, source: Source, expected: bool) -> None:
    head = source.upto(0, HEAD)
    finding.format = kind = sniff(head, source.size)
    if kind in _REFUSALS:
        raise Unreadable(*_REFUSALS[kind])
    if kind == "safetensors":
        finding.tensors = read_header(source)
    elif kind in PICKLES:
        pickled = read_pickled(source, head)
        finding.format, finding.error = pickled.format, pickled.error
        finding.pickled = None if pickled.format == "other" else pickled
        for key, tensor in pickled.tree.tensors.items() if pickled.tree else ():
            finding.tensors[key] = Listed(tensor.dtype.name, tensor.shape, tensor.size)
    if kind == "foreign":
        finding.format, expected = "other", expected and bool(_UNPICKLED.search(name))
    if finding.format == "other" and expected:
        finding.format, what = (
            "unknown",
            "neither a pickle nor safetensors" if source.size else "empty",
        )
        fix = "If it should be a checkpoint, fetch it again."
        raise Unreadable(f"it is {what}", "Name its folder." if name.endswith(".json") else fix)


def examine(name: str, source: Source | Unreadable, expected: bool = False) -> Finding:
    """A checkpoint is `expected` also where the name says so."""
    if isinstance(source, Unreadable):
        return Finding("unknown", error=str(source))
    finding = Finding("unknown", source)
    expected = expected or bool(_CHECKPOINT.search(name) and not _OPENVINO.search(name))
    try:
        _read(finding, name, source, expected)
    except Unreadable as error:
        finding.error = str(error)
    except OSError as error:
        finding.error = f"it cannot be read: {error.strerror}. Make it readable."
    if finding.error and name.endswith(".distcp"):
        finding.error = _DISTRIBUTED
    return finding
