"""Divides the input into shards, each of which is the work of one task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pretrainer.core.files import value_digest
from pretrainer.curation.sources.reading import split_source
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.formats import File
from pretrainer.data.parts.split import FilePart
from pretrainer.engine.base import Engine

MIN_SHARD_BYTES = 2**20
MAX_SHARD_BYTES = 2**26
MAX_SHARD_FILES = 1000
MIN_SHARDS = 64  # if the input is large enough


@dataclass(frozen=True)
class Shard:
    """Consecutive files, or parts of files, of one corpus."""

    corpus: Corpus
    parts: tuple[FilePart, ...]
    crashing: frozenset[int] = frozenset()  # the indices of parts that kill whatever reads them

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def key(self) -> str:
        """Return a name that changes with the shard's files and with the way they are read."""
        parts = [(_identity(x.file), x.index, x.size, x.digest) for x in self.parts]
        return value_digest(parts, self.corpus.reading(), self.corpus.split)


def _identity(file: File) -> tuple[object, ...]:
    # A file in a source tree is a `SourceFile`, which is read differently.
    return file.name, type(file).__name__, file.signature


def input_key(sources: Sequence[CorpusFiles]) -> str:
    """Return a digest of all that decides the shards, without reading any file."""
    return value_digest(
        [(list(map(_identity, x.files)), x.corpus.reading(), x.corpus.split) for x in sources]
    )


def shard_bytes(total: int) -> int:
    """Choose the size of shards from the input's size alone, so that no worker count affects it."""
    power_of_two = 1 << (total // MIN_SHARDS).bit_length() >> 1
    return min(MAX_SHARD_BYTES, max(MIN_SHARD_BYTES, power_of_two))


def _split(corpus: Corpus, part_bytes: int, scratch: Path, file: File) -> list[FilePart]:
    return split_source(file, corpus, part_bytes, scratch)


def _shards_of(source: CorpusFiles, size: int, scratch: Path, engine: Engine) -> list[Shard]:
    corpus = source.corpus
    if corpus.skip_records or corpus.max_records:  # these count from the start of the corpus
        return [Shard(corpus, tuple(FilePart(file, file.size) for file in source.files))]
    large = [file for file in source.files if file.size > 2 * size]
    split = partial(_split, corpus, size, scratch)
    divided = iter(list(engine.map(split, large, "Splitting", [file.size for file in large])))
    groups: list[list[FilePart]] = []
    filled = 0
    for file in source.files:
        for part in next(divided) if file.size > 2 * size else [FilePart(file, file.size)]:
            if not groups or filled + part.size > size or len(groups[-1]) == MAX_SHARD_FILES:
                groups.append([])
                filled = 0
            groups[-1].append(part)
            filled += part.size
    return [Shard(corpus, tuple(parts)) for parts in groups]


def plan_shards(sources: Sequence[CorpusFiles], scratch: Path, engine: Engine) -> list[Shard]:
    """Split large files and group small ones. The shards hold all records in the input's order."""
    size = shard_bytes(sum(file.size for source in sources for file in source.files))
    return [shard for source in sources for shard in _shards_of(source, size, scratch, engine)]
