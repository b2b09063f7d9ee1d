"""Hashes the content of data files, and remembers the results so that a warm start reads none."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    cache_folder,
    read_versioned,
    value_digest,
    write_text,
    write_versioned,
)
from pretrainer.data.io.formats import File
from pretrainer.data.io.limits import batched
from pretrainer.engine.base import Engine
from pretrainer.media.config import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS

VERSION = 1
# A larger file also has a memo of its own, which survives a kill and serves every corpus.
MIN_BYTES_FOR_OWN_MEMO = 2**24
# File times advance in ticks of up to two seconds, and a second edit within a tick leaves them as
# they are. So a digest is remembered only if the file was this old when its hashing began.
MIN_AGE_SECONDS = 2.0
BATCH_FILES, BATCH_BYTES = 256, 2**26
MIN_BYTES_FOR_ENGINE = 2**32  # below this, threads finish before workers have started
_MEDIA_EXTENSIONS = (*IMAGE_EXTENSIONS, *AUDIO_EXTENSIONS)
_MD5_ETAG = re.compile(r"[0-9a-f]{32}(-\d+)?")  # S3's ETags, which derive from the content


def _is_settled(file: File) -> bool:
    return time.time() - file.signature[3] / 1e9 >= MIN_AGE_SECONDS


def _digest_without_reading(file: File) -> str | None:
    """Identify a remote file by its ETag, and an image or audio file by its path and times."""
    if file.is_remote and (etag := file.signature[0]):
        return value_digest(etag, file.size, None if _MD5_ETAG.fullmatch(etag) else file.name)
    if file.name.lower().endswith(_MEDIA_EXTENSIONS):  # there may be millions
        return value_digest(os.path.abspath(file.name), file.signature)
    return None


def _sha256(file: File) -> str:
    try:
        digest = storage.sha256(file.path, file.size)
    except OSError as error:
        raise file.read_failure(error) from None
    file.require_unchanged()
    return digest


def _hash(file: File) -> str:
    if file.is_remote or file.size < MIN_BYTES_FOR_OWN_MEMO or not _is_settled(file):
        return _sha256(file)
    memo = cache_folder("digests") / value_digest(str(file.path.resolve()), file.signature)
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{64}", stored := memo.read_bytes()):
            return stored.decode()
    digest = _sha256(file)
    write_text(memo, digest)
    return digest


def content_digest(file: File) -> str:
    """Return a digest of a file's content, and keep it in `file.digest`."""
    file.digest = file.digest or _digest_without_reading(file) or _hash(file)
    return file.digest


def _hash_batch(files: Sequence[File]) -> list[str]:
    return [_hash(file) for file in files]


def _hash_all(files: Sequence[File], engine: Engine | None) -> None:
    batches = list(batched(files, BATCH_FILES, lambda file: file.size, BATCH_BYTES))
    sizes = [sum(file.size for file in batch) for batch in batches]
    if engine is None or sum(sizes) < MIN_BYTES_FOR_ENGINE:
        results = storage.in_parallel(_hash_batch, batches)
    else:
        results = list(engine.map(_hash_batch, batches, "Hashing", sizes))
    for batch, digests in zip(batches, results, strict=True):
        for file, digest in zip(batch, digests, strict=True):
            file.digest = digest


class _CorpusMemo:
    """The digests of one corpus's local files, in a single file of the cache."""

    def __init__(self, corpus_path: str) -> None:
        name = corpus_path if "://" in corpus_path else os.path.abspath(corpus_path)
        self._path = cache_folder("digests") / f"{value_digest(name)}.json"
        self._entries: dict[str, str] = {}  # from a path to "SIGNATURE DIGEST"
        use_entry(self._path, f"hashing {corpus_path}")
        with suppress(UserError, OSError, KeyError, TypeError, ValueError):
            self._entries = dict(read_versioned(self._path, "digests", VERSION)["files"])

    def get(self, file: File) -> str | None:
        signature, _, digest = str(self._entries.get(str(file.path))).rpartition(" ")
        return digest if signature == str(file.signature) else None

    def add(self, new: Sequence[File], listed: Sequence[File]) -> None:
        """Store the digests of `new`. Files of the corpus's other splits stay while they exist."""
        present = {str(file.path) for file in listed}
        entries = {
            x: entry for x, entry in self._entries.items() if x in present or os.path.exists(x)
        }
        entries |= {str(file.path): f"{file.signature} {file.digest}" for file in new}
        write_versioned(self._path, "digests", VERSION, {"files": entries})


def content_digests(files: Sequence[File], corpus_path: str, engine: Engine | None) -> list[str]:
    """Return `content_digest` of each file of a corpus, hashing new files in parallel."""
    for file in files:
        file.digest = file.digest or _digest_without_reading(file)
    if unknown := [file for file in files if not file.digest]:
        memo = _CorpusMemo(corpus_path)
        for file in unknown:
            file.digest = memo.get(file)
        unknown = [file for file in unknown if not file.digest]
        settled = [file for file in unknown if not file.is_remote and _is_settled(file)]
        _hash_all(unknown, engine)
        if settled:
            memo.add(settled, files)
    return [content_digest(file) for file in files]
