"""What one file is and holds. `inspect`, `convert` and the loading of weights all start here."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pretrainer.conversion.safe_files import Listed, read_header
from pretrainer.pickles import data
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.reader import Pickled, read_pickled
from pretrainer.pickles.sniff import HEAD, PICKLES, sniff
from pretrainer.pickles.sources import Source
from pretrainer.pickles.verdicts import judge

# A file with such a name is never passed as harmless just because it has no known format.
_CHECKPOINT = re.compile(r"\.(bin|pt|pth|ckpt|pkl|pickle|joblib|safetensors)(\.\w{2,4})?$", re.I)
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".yml", ".log", ".csv", ".md5", ".lock")
_UNPACK = "Unpack it, and name what comes out."
_REFUSALS = {
    "lfs": ("it is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its clone."),
    "tar": ("it is a tar archive, which may hold pickles", _UNPACK),
    "7z": ("it is a 7z archive, which may hold pickles", _UNPACK),
    "compressed": ("it is a compressed pickle or archive", _UNPACK),
}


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
        found = set(map(judge, self.pickled.imports if self.pickled else ()))
        found |= {"unreadable"} if self.error else set()
        return next((x for x in ("code", "unreadable", "unknown") if x in found), "plain")

    def verify(self) -> None:
        """Read all that has a checksum."""
        try:
            for extent in self.pickled.extents if self.pickled and not self.error else ():
                data.verify(extent)
        except Unreadable as error:
            self.error = str(error)


def _named_as_checkpoint(name: str) -> bool:
    return bool(_CHECKPOINT.search(name)) and PurePosixPath(name).suffix not in _TEXT_SUFFIXES


def _read(finding: Finding, source: Source, expected: bool) -> None:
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
    if finding.format == "other" and expected:
        what = "it is neither a pickle nor safetensors" if source.size else "it is empty"
        raise Unreadable(what, "If it should be a checkpoint, fetch it again.")


def examine(name: str, source: Source | Unreadable, expected: bool | None = None) -> Finding:
    """Unless told whether a checkpoint is `expected`, go by the name."""
    if isinstance(source, Unreadable):
        return Finding("unknown", error=str(source))
    finding = Finding("unknown", source)
    try:
        _read(finding, source, _named_as_checkpoint(name) if expected is None else expected)
    except Unreadable as error:
        finding.error = str(error)
    except OSError as error:
        finding.error = f"it cannot be read: {error.strerror}. Make it readable."
    if finding.format == "ggml" or (finding.format == "other" and finding.error):
        finding.format = "unknown" if finding.error else "other"
    return finding
