"""Tokenized documents on disk: flat shards of token ids, and an index of document boundaries."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.data.store.mapped_pages import register_map

SHARD_TOKENS = 2**28
INDEX = "index.bin"  # int64 pairs: the (tokens, UTF-8 bytes) before each document, then the totals


def shard_name(number: int) -> str:
    return f"tokens-{number:05}.bin"


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def _fingerprint(offsets_digest: bytes, id_digests: Sequence[bytes]) -> str:
    ids = b"".join(id_digests) or hashlib.sha256().digest()
    return hashlib.sha256(offsets_digest + ids).hexdigest()


def describe_store(
    dtype: str,
    documents: int,
    tokens: int,
    text_bytes: int,
    offsets_digest: bytes,
    id_digests: Sequence[bytes],
) -> dict[str, Any]:
    """Return a store's entry for the manifest.

    `id_digests` has one SHA-256 of all the ids, or one for each shard if tasks wrote the shards.
    """
    description = {
        "dtype": dtype,
        "shard_tokens": SHARD_TOKENS,
        "documents": documents,
        "tokens": tokens,
        "bytes": text_bytes,
        "fingerprint": _fingerprint(offsets_digest, id_digests),
    }
    return description | {"hashed_by_shard": True} if len(id_digests) > 1 else description


def read_tokens(
    folder: Path, dtype: np.dtype, shard_tokens: int, start: int, stop: int
) -> np.ndarray:
    """Read a range of ids from the shards in `folder`, which may be on an object store."""
    ids = np.empty(stop - start, dtype)
    position = start
    while position < stop:
        number, first = divmod(position, shard_tokens)
        part = ids[position - start :][: shard_tokens - first]
        path = folder / shard_name(number)
        try:
            size = storage.read_into(part.view(np.uint8).data, path, first * ids.itemsize)
        except FileNotFoundError:
            size = 0
        if size != part.nbytes:
            raise DamagedFile(f"{path} is missing or has the wrong size.")
        position += len(part)
    return ids


class TokenWriter:
    """Appends documents to a folder. No special tokens are stored, so objectives can share it."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        folder.mkdir()
        self._folder = folder
        self._dtype = token_dtype(vocab_size)
        self._index = (folder / INDEX).open("wb")
        self._index.write(bytes(16))
        self._shard: BinaryIO | None = None
        self._digests = hashlib.sha256(), hashlib.sha256()
        self.tokens = self.bytes = self.documents = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._index:
            if self._shard:
                self._shard.close()

    def append(self, ids: np.ndarray, sizes: np.ndarray, ends_document: np.ndarray) -> None:
        """Append the token `ids` of several chunks of text.

        `sizes` has shape (chunks, 2), with each chunk's tokens and bytes. `ends_document` marks the
        chunks that are the last of their document.
        """
        ends = np.cumsum(sizes, axis=0) + np.array([self.tokens, self.bytes])
        entries = ends[ends_document].astype("<i8")
        self._index.write(entries.tobytes())
        self._digests[0].update(entries[:, 0].tobytes())
        self.documents += len(entries)
        self.bytes = int(ends[-1, 1])
        ids = ids.astype(self._dtype)
        self._digests[1].update(ids.tobytes())
        while len(ids):
            number, used = divmod(self.tokens, SHARD_TOKENS)
            if self._shard is None or not used:
                if self._shard:
                    self._shard.close()
                self._shard = (self._folder / shard_name(number)).open("wb")
            part, ids = np.split(ids, [SHARD_TOKENS - used])
            self._shard.write(part.tobytes())
            self.tokens += len(part)

    def describe(self) -> dict[str, Any]:
        """Return this store's entry for the manifest."""
        offsets, ids = (digest.digest() for digest in self._digests)
        return describe_store(self._dtype, self.documents, self.tokens, self.bytes, offsets, [ids])


def memory_map(path: Path, dtype: str, count: int) -> np.ndarray:
    """Memory-map a file of `count` values, and close its file descriptor.

    NumPy's and Python's memory maps each keep a descriptor open, and a large corpus or a mixture
    has more files than the usual limit of 1,024 allows. Arrow's map outlives its descriptor.
    """
    import pyarrow

    if not path.is_file() or path.stat().st_size != count * np.dtype(dtype).itemsize:
        raise DamagedFile(f"{path} is missing or has the wrong size.")
    with pyarrow.memory_map(str(path)) as file:
        # Arrow prefetches whatever is read, so read one byte, which keeps the whole map alive.
        start = file.read_buffer(1)
        whole = pyarrow.foreign_buffer(start.address, file.size(), base=start)
    values = np.frombuffer(whole, dtype)
    values.flags.writeable = False
    register_map(values)
    return values


class TokenStore:
    """The token ids of documents, by index. The fingerprint covers the ids and the boundaries."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        self._folder = folder
        self.tokens: int = description["tokens"]
        self.bytes: int = description["bytes"]
        self.fingerprint: str = description["fingerprint"]
        self._shard_tokens: int = description["shard_tokens"]
        self._is_hashed_by_shard: bool = description.get("hashed_by_shard", False)
        index = memory_map(folder / INDEX, "<i8", 2 * (description["documents"] + 1))
        self.offsets = index[::2]  # document i is tokens offsets[i] to offsets[i + 1]
        self.byte_offsets = index[1::2]
        self._shards = [
            memory_map(
                folder / shard_name(number),
                description["dtype"],
                min(self._shard_tokens, self.tokens - start),
            )
            for number, start in enumerate(range(0, self.tokens, self._shard_tokens))
        ]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def verify(self) -> None:
        """Recompute the fingerprint, and raise `DamagedFile` if it differs from the stored one."""
        ends = hashlib.sha256()
        for start in range(1, len(self.offsets), SHARD_TOKENS):
            ends.update(self.offsets[start : start + SHARD_TOKENS].tobytes())
        if self._is_hashed_by_shard:
            id_digests = [hashlib.sha256(shard.data).digest() for shard in self._shards]
        else:
            ids = hashlib.sha256()
            for shard in self._shards:
                ids.update(shard.data)
            id_digests = [ids.digest()]
        if _fingerprint(ends.digest(), id_digests) != self.fingerprint:
            raise DamagedFile(f"The tokens in {self._folder} are damaged.")

    def __getitem__(self, document: int) -> np.ndarray:
        return self.read(int(self.offsets[document]), int(self.offsets[document + 1]))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the ids from `start` to `stop` in the concatenation of all documents."""
        parts = [np.empty(0, np.int64)]
        while start < stop:
            number, first = divmod(start, self._shard_tokens)
            if first >= len(self._shards[number]):
                raise IndexError(f"token {start} is past the end")
            parts.append(self._shards[number][first : first + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)
