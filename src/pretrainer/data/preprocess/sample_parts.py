"""Reads a large corpus at a few hundred places, to give a tokenizer a sample of it.

The places are drawn from each file's digest. So the sample depends on the files alone, and often
stays the same when a few files are added to many.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.errors import UserError
from pretrainer.core.files import PARTIAL, cache_folder
from pretrainer.data.config import Corpus, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.formats import File, ReadFailure
from pretrainer.data.parts.split import FilePart, split_file
from pretrainer.data.preprocess.assign_splits import (
    divide_record,
    drop_copies,
    find_hold_out_rule,
    open_reader,
    validation_digests,
)
from pretrainer.data.preprocess.segments.recipe import DOCUMENT_LAYOUTS, open_part

SLOT_BYTES = 2**18  # each file is divided into slots of this size, which are drawn at random
DRAWN_BYTES = 2**26
MIN_SLOTS_TO_SPLIT = 8  # from a file with fewer drawn slots, as much is read at its start
PART_BYTES = 2**22


class _Slot(NamedTuple):
    priority: float
    file: int
    start: int
    size: int


def _draw_slots(corpus_files: CorpusFiles) -> list[_Slot]:
    """Give each slot a random priority, and return the lowest that fill `DRAWN_BYTES`."""
    limit = 2 * DRAWN_BYTES / corpus_files.size  # far more slots than needed are below this
    slots = []
    for number, digest in enumerate(corpus_files.file_digests()):
        size = corpus_files.files[number].size
        bits = np.random.PCG64(xxh3_64_intdigest(digest.encode())).random_raw(
            -(-size // SLOT_BYTES)
        )
        priorities = bits / 2**64
        for index in np.flatnonzero(priorities < limit).tolist():
            start = index * SLOT_BYTES
            slots.append(_Slot(priorities[index], number, start, min(SLOT_BYTES, size - start)))
    slots.sort()
    return slots[: np.searchsorted(np.cumsum([slot.size for slot in slots]), DRAWN_BYTES) + 1]


def _parts_to_read(
    corpus: Corpus, layout: Layout, scratch: Path, drawn: tuple[File, list[int]]
) -> list[tuple[FilePart, int]]:
    """Return the parts in which a file's drawn slots start, each with the characters to read."""
    file, starts = drawn
    parts = [FilePart(file, file.size)]
    if layout in DOCUMENT_LAYOUTS and len(starts) >= MIN_SLOTS_TO_SPLIT:
        parts = split_file(file, corpus, PART_BYTES, scratch)
    ends = np.cumsum([part.size for part in parts])
    counts = Counter(np.searchsorted(ends, starts, "right").tolist())
    return [(parts[index], count * SLOT_BYTES) for index, count in counts.items()]


def sample_parts(
    corpus_files: CorpusFiles, layout: Layout, columns: Sequence[int]
) -> tuple[list[str], float]:
    """Return training texts from all through a corpus, and the share that was drawn."""
    reader = open_reader(corpus_files, layout)
    rule, candidates = find_hold_out_rule(reader, corpus_files, layout)
    next(candidates, None)  # a mistake in the reading options shows here
    validation = validation_digests(corpus_files, layout)

    def read(request: tuple[FilePart, int]) -> list[str]:
        part, remaining = request
        reader = open_part(part, corpus_files.corpus, layout, among_files=True)
        records = (
            record
            for candidate in drop_copies(reader, *validation)
            for held_out, _, record in divide_record(
                candidate, rule.held_chars(candidate.digest, candidate.size) if rule else 0
            )
            if not held_out
        )
        texts = []
        try:
            for text in reader.tokenizer_texts(records, columns):
                texts.append(text[:remaining])
                if (remaining := remaining - len(text)) <= 0:
                    break
        except ReadFailure:
            raise
        except UserError:
            pass  # tokenizing reports the first broken record, which may be in an earlier file
        return texts

    slots = _draw_slots(corpus_files)
    starts: dict[int, list[int]] = {}
    for slot in slots:
        starts.setdefault(slot.file, []).append(slot.start)
    drawn = [(corpus_files.files[number], own) for number, own in starts.items()]
    with tempfile.TemporaryDirectory(dir=cache_folder("segments"), prefix=PARTIAL) as scratch:
        use_entry(Path(scratch), f"sampling {corpus_files.corpus.path}")
        find_parts = partial(_parts_to_read, corpus_files.corpus, layout, Path(scratch).absolute())
        requests = chain(*storage.in_parallel(find_parts, drawn))
        texts = [text for some in storage.in_parallel(read, requests) for text in some]
    return texts, sum(slot.size for slot in slots) / corpus_files.size
