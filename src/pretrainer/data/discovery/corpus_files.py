"""The local files of a corpus, and the digest of their content that cache keys are made from."""

import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property

from pretrainer.core.errors import UserError
from pretrainer.core.files import cache_folder, file_digest, value_digest, write_text
from pretrainer.data.config import Corpus
from pretrainer.data.io.formats import File, is_markup_or_code, stat_signature
from pretrainer.media.config import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS

MIN_BYTES_TO_CACHE_DIGEST = 2**24
_KEYS_SINCE_VERSION_2 = ("exclude", "ignore_fields", "sheet", "special_tokens", "version")


@dataclass
class CorpusFiles:
    """The files of one corpus, and what decides which of their records are trained on."""

    corpus: Corpus
    files: list[File]
    ignored: list[str] = field(default_factory=list)  # files that are not data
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
        return sum(file.path.stat().st_size for file in self.files)

    @cached_property
    def digest(self) -> str:
        """A digest of the files' content and the reading options. It does not depend on paths."""
        reading = self.corpus.reading()
        files: list[object] = [(_content_digest(file), file.format) for file in self.files]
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
        for file in self.files:
            if stat_signature(file.path) != file.signature:
                raise UserError(
                    f"{file.name} changed while it was read. Run again once it is whole."
                )


def _content_digest(file: File) -> str:
    """Hash a file. The digest of a large file is cached until its size or timestamps change.

    Image and audio files are identified by path and timestamps, since there may be millions.
    """
    if file.name.lower().endswith((*IMAGE_EXTENSIONS, *AUDIO_EXTENSIONS)):
        return value_digest(os.path.abspath(file.name), file.signature)
    try:
        status = file.path.stat()
        if status.st_size < MIN_BYTES_TO_CACHE_DIGEST or time.time() - status.st_ctime < 2:
            return file_digest(file.path)
        key = value_digest(str(file.path.resolve()), stat_signature(file.path))
        memo = cache_folder("digests") / key
        if memo.exists() and re.fullmatch(rb"[0-9a-f]{64}", cached_digest := memo.read_bytes()):
            return cached_digest.decode()
        digest = file_digest(file.path)
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}. Check the file.") from None
    write_text(memo, digest)
    return digest
