"""The files of a corpus, and the digest of their content that cache keys are made from."""

from dataclasses import dataclass, field
from functools import cached_property

from pretrainer.core.files import value_digest
from pretrainer.core.storage import in_parallel
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.digests import content_digests
from pretrainer.data.io.formats import File, is_markup_or_code
from pretrainer.engine.base import Engine

_KEYS_SINCE_VERSION_2 = ("exclude", "ignore_fields", "sheet", "special_tokens", "version")


@dataclass
class CorpusFiles:
    """The files of one corpus, and what decides which of their records are trained on."""

    corpus: Corpus
    files: list[File]
    ignored: list[str] = field(default_factory=list)  # files that are not data
    entry: int = field(default=0, kw_only=True)  # its number among the entries that are read
    why_ignored: dict[str, str] = field(default_factory=dict)  # by path; only `curate` says why
    needs_curate: bool = False  # whether `curate` could read some of the ignored files
    excluded: list[str] = field(default_factory=list)  # files that `data.exclude` matches
    other_splits: dict[str, list[str]] = field(default_factory=dict)  # the files of each split
    # Real paths of held-out files that a table may list.
    held_out_paths: frozenset[str] = frozenset()
    holds_out: bool = False  # whether a slice of the corpus is held out for validation
    validation: tuple["CorpusFiles", ...] = ()  # corpora whose records must not be trained on
    # Digests of records that another corpus trains on.
    trained_elsewhere: frozenset[int] = frozenset()
    # For each layout, the digests of the records and of the long lines within them.
    digest_cache: dict[str, tuple[set[int], set[int]]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def file_digests(self, engine: Engine | None = None) -> list[str]:
        """Return each file's `content_digest`. `engine` hashes the new files if they are large."""
        return content_digests(self.files, self.corpus.path, engine)

    @cached_property
    def digest(self) -> str:
        """A digest of the files' content and the reading options. It does not depend on paths."""
        reading = self.corpus.reading()
        files = list(zip(self.file_digests(), (file.format for file in self.files), strict=True))
        if self.corpus.version == 1:
            v1_options = {
                key: value for key, value in reading.items() if key not in _KEYS_SINCE_VERSION_2
            }
            return value_digest(files, v1_options)
        is_one_document = [is_markup_or_code(file.name) for file in self.files]
        return value_digest(files, is_one_document, reading | {"exclude": None}, self.corpus.split)

    def split_key(self) -> list[object]:
        """Return the part of a cache key that decides which records are held out."""
        if self.corpus.version == 1:
            return []
        return [
            self.holds_out,
            [other.digest for other in self.validation],
            sorted(self.trained_elsewhere),
        ]

    def require_unchanged(self) -> None:
        """Raise an error if a file has changed since it was listed.

        Call this before caching anything under `digest`, which was computed before the files were
        read.
        """
        in_parallel(File.require_unchanged, [file for file in self.files if file.is_remote])
        for file in self.files:
            if not file.is_remote:
                file.require_unchanged()
