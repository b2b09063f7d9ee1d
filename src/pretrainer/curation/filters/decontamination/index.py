"""The index of evaluation n-grams: a safetensors file that every worker maps."""

import mmap
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from pretrainer.core.safetensors_header import read_header
from pretrainer.curation.filters.decontamination.ngrams import (
    LENGTHS,
    PIECE_OVERLAP,
    find_anchors,
)
from pretrainer.curation.filters.letters import Letters, batches_of_pieces, split_letters
from pretrainer.engine.task_files import input_file

SLOTS_PER_NGRAM = 16
MAX_SLOT_BITS = 26
_DTYPES = {"U8": "u1", "U32": "<u4", "U64": "<u8"}


def encode_index(ngrams: np.ndarray, places: Sequence[str]) -> bytes:
    """Return the content of the index. Of equal n-grams, the first gives the place."""
    hashes, firsts = np.unique(ngrams["hash"], return_index=True)
    slots = 2 ** min(MAX_SLOT_BITS, (SLOTS_PER_NGRAM * len(hashes)).bit_length())
    lengths = np.zeros(slots, np.uint32)
    np.bitwise_or.at(lengths, ngrams["anchor"] % slots, np.uint32(1) << ngrams["length"])
    names = [place.encode(errors="replace") for place in places]
    return safetensors.numpy.save(
        {
            "lengths": lengths,  # for each anchor's slot, a bit for each of `LENGTHS` that occurs
            "hashes": hashes,
            "places": ngrams["place"][firsts],
            "names": np.frombuffer(b"".join(names), np.uint8),
            "name_starts": np.cumsum([0, *map(len, names)], dtype=np.uint64),
        }
    )


class NgramIndex:
    """Finds evaluation n-grams in texts. Most words cost one look-up, which finds no anchor."""

    def __init__(self, path: Path) -> None:
        # The mapping of a downloaded copy stays valid after the copy is deleted.
        with input_file(path) as local, local.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        header = read_header(lambda start, length: data[start : start + length])
        self._arrays = {
            name: np.frombuffer(data, _DTYPES[x.dtype], x.shape[0], header.data_start + x.start)
            for name, x in header.tensors.items()
        }

    def find(self, texts: Sequence[str]) -> dict[int, str]:
        """Return the number of each text that has an n-gram, with the place of its first one."""
        found: dict[int, str] = {}
        for pieces in batches_of_pieces(texts, PIECE_OVERLAP):
            numbers, rows = self._matches(split_letters([piece.text for piece in pieces]))
            numbers, firsts = np.unique(numbers, return_index=True)
            for number, row in zip(numbers.tolist(), rows[firsts].tolist(), strict=True):
                found.setdefault(pieces[number].owner, self._place(row))
        return found

    def _matches(self, letters: Letters) -> tuple[np.ndarray, np.ndarray]:
        """Return the text and the index row of each match, in the order of the words."""
        slots, known = self._arrays["lengths"], self._arrays["hashes"]
        anchors, anchor_lengths = find_anchors(letters)
        masks = slots.take((anchors & (len(slots) - 1)).astype(np.intp))
        words = np.flatnonzero(masks)
        bits = np.unpackbits(masks[words].view(np.uint8), bitorder="little").view(bool)
        candidates, lengths = np.divmod(np.flatnonzero(bits), len(LENGTHS))
        words, lengths = words[candidates], LENGTHS[lengths]
        texts, starts = letters.text_of_word[words], letters.word_starts[words]
        # An anchor that reaches into the next text must not decide anything.
        needed = np.maximum(lengths, anchor_lengths[words])
        fits = starts + needed <= letters.word_starts[letters.bounds[texts + 1]]
        hashes = letters.hash_spans(starts[fits], starts[fits] + lengths[fits])
        rows = np.minimum(known.searchsorted(hashes), len(known) - 1)
        is_known = known[rows] == hashes
        return texts[fits][is_known], rows[is_known]

    def _place(self, row: int) -> str:
        number = int(self._arrays["places"][row])
        start, stop = self._arrays["name_starts"][number : number + 2]
        return self._arrays["names"][start:stop].tobytes().decode()


@lru_cache(maxsize=1)
def open_index(path: Path) -> NgramIndex:
    """Map an index once in each process. Its name is a digest of its content."""
    return NgramIndex(path)
