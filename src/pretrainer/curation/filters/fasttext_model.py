"""A language model from a user's fastText file, such as GlotLID or lid.176."""

import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.curation.filters.language_codes import language_code

_MAGIC = 793712314
_SUPERVISED = 3
_CENTROID_BYTES = 256 * 4  # for each dimension of a quantized matrix


def import_fasttext(key: str = "curate.language_model") -> Any:
    """Import `fasttext`. No extra installs it, since its packages overwrite each other's files."""
    try:
        import fasttext
    except ImportError:
        raise UserError(
            f"{key} needs the module `fasttext`. Install one of the packages that "
            "provide it, and only one, such as: pip install fasttext-predict"
        ) from None
    return fasttext


class FastTextModel:
    """Identifies the languages that a fastText classifier was trained on."""

    def __init__(self, path: Path) -> None:
        self._model = import_fasttext().load_model(str(path))

    def predict(self, texts: Sequence[str]) -> list[dict[str, float]]:
        """Return the probabilities of each text's likely languages."""
        results = []
        for text in texts:
            line = " ".join(text.encode(errors="ignore").decode().split()) + "\n"
            probabilities: dict[str, float] = {}
            # The wrapper around this method fails under NumPy 2 in several of the packages.
            for probability, label in self._model.f.predict(line, 8, 0.02, "replace"):
                language = _label_language(label)
                probabilities[language] = probabilities.get(language, 0) + probability
            results.append(probabilities)
        return results


def _label_language(label: str) -> str:
    name = label.removeprefix("__label__")
    # lid.176 uses Wikipedia's codes. In ISO 639, `als` is Albanian.
    return "gsw" if name == "als" else language_code(name)


def read_languages(path: Path) -> list[str]:
    return [_label_language(label) for label in read_labels(path, "curate.language_model")]


def read_labels(path: Path, key: str) -> list[str]:
    """Return the labels of a fastText classifier, and check that its file is whole.

    fastText itself checks nothing. It hangs on a file that was cut short, or fills in zeros.
    """
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _read_labels(data)
    except OSError as error:
        raise UserError(
            f"{key}: cannot read {path}: {error.strerror}. Name a local fastText file."
        ) from None
    except (ValueError, OverflowError, struct.error):
        raise UserError(
            f"{key}: {path} is not a whole fastText classifier. Name a .bin or "
            ".ftz file, or download it again."
        ) from None


def _read_labels(data: mmap.mmap) -> list[str]:
    """Read a file's labels, and step over the rest. Raise `ValueError` if it ends too early."""

    def read(layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, data.read(struct.calcsize("<" + layout)))

    def skip(size: int) -> None:
        data.seek(size, 1)

    magic, kind, entries, words, pruned = read("i32xi24xii12xq")
    if magic != _MAGIC or kind != _SUPERVISED:
        raise ValueError("not a classifier")
    labels = []
    for index in range(entries):
        end = data.find(b"\0")
        if index >= words:
            labels.append(data[data.tell() : end].decode(errors="replace"))
        data.seek(end)
        skip(10)  # the terminator, the entry's count and its type
    skip(8 * max(pruned, 0))
    is_quantized = True
    for _ in ("input matrix", "output matrix"):
        is_quantized &= read("?")[0]  # the output is quantized only if the input is too
        if is_quantized:
            has_norms, rows, columns, code_bytes = read("?qqi")
            skip(code_bytes + 16 + columns * _CENTROID_BYTES)
            if has_norms:
                skip(rows + 16 + _CENTROID_BYTES)
        else:
            rows, columns = read("qq")
            skip(4 * rows * columns)
    return labels
