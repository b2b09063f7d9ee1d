"""Finds the documents of one flat token file, and checks every id, in a single cached pass."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.core.files import read_versioned, value_digest, write_versioned
from pretrainer.data.io.formats import stat_signature
from pretrainer.data.saved.digests import span_digests
from pretrainer.data.saved.flat.formats import MappedFile, TokenFile, map_file, map_ids
from pretrainer.data.store.cache import cached
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.tokenization.backends import byte_level_bytes
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.word_boundaries import CHINESE

VERSION = 1
BLOCK_TOKENS = 2**20
MAX_FINAL_ZEROS = 2**12
# A piece is a document, or the part of one that lies in one file and one block. It `continues` if
# it belongs to the same document as the piece before it.
PIECE = np.dtype(
    [("start", "<i8"), ("length", "<i8"), ("bytes", "<i8"), ("digest", "<u8"), ("continues", "?")]
)
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback for unknown characters


class Vocabulary:
    """What a scan needs to know about a tokenizer: its separators, and the size of each token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        separators = {tokenizer.start_id, tokenizer.end_id}
        if (pad := tokenizer.special_ids.get("pad")) != tokenizer.unknown_id:
            separators.add(pad)
        self.separators = sorted(x for x in separators if x is not None)
        self.key = value_digest(tokenizer.fingerprint, self.separators)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Three rows: each token's UTF-8 bytes, its bytes at a text's start, and its characters."""
        tokenizer = self.tokenizer
        anchor = tokenizer.encode("a")
        anchor_bytes = len(tokenizer.decode(anchor).encode())
        sizes = np.zeros((3, tokenizer.size), np.int32)
        for token, token_id in tokenizer.vocabulary.items():
            alone = tokenizer.decode([token_id])
            if "\ufffd" in alone:  # the token holds part of a character
                byte = _BYTE_TOKEN.fullmatch(token)
                inside = first = bytes.fromhex(byte[1]) if byte else byte_level_bytes(token)
            else:  # a decoder may drop the space before the first word
                inside = tokenizer.decode([*anchor, token_id]).encode()[anchor_bytes:]
                first = alone.encode()
            sizes[:, token_id] = len(inside), len(first), sum(x & 0xC0 != 0x80 for x in inside)
        return sizes

    def is_text(self, ids: np.ndarray) -> np.ndarray:
        mask = np.ones(len(ids), bool)
        for separator in self.separators:
            mask &= ids != separator
        return mask

    def count_bytes(self, ids: np.ndarray) -> int:
        """Return the size of the text that `ids` stand for in the middle of a document."""
        return int(self.sizes[0][ids].sum(dtype=np.int64))


@dataclass
class ScannedFile:
    """The pieces of a file's documents, and the facts that `_scan` returns about it."""

    pieces: np.ndarray
    facts: dict[str, Any]


def _require_in_vocabulary(block: np.ndarray, position: int, name: str, size: int) -> None:
    if block.min() < 0 or block.max() >= size:
        at = int(np.argmax((block < 0) | (block >= size)))
        raise UserError(
            f"{name}: token {position + at:,} has the id {block[at]:,} (read as "
            f"{block.dtype.name}), but the tokenizer has only {size:,} tokens. Name the tokenizer "
            "that made the file with tokenizer.path, or check the file and data.token_dtype."
        )


def _find_pieces(
    block: np.ndarray, boundaries: np.ndarray, continues: bool, vocabulary: Vocabulary
) -> np.ndarray:
    """Return the runs of text tokens in `block`, which are also cut before each of `boundaries`.

    `continues` says whether the token before the block is text too.
    """
    is_text = vocabulary.is_text(block)
    joined = np.zeros(len(block) + 1, bool)  # whether a token is in one run with the one before
    joined[1:-1] = is_text[1:] & is_text[:-1]
    joined[boundaries] = False
    starts = np.flatnonzero(is_text & ~joined[:-1])
    stops = np.flatnonzero(is_text & ~joined[1:]) + 1
    pieces = np.zeros(len(starts), PIECE)
    if not len(pieces):
        return pieces
    pieces["start"], pieces["length"] = starts, stops - starts
    pieces["continues"][0] = continues and starts[0] == 0 and 0 not in boundaries[:1]
    inside, first, _ = vocabulary.sizes
    sizes = inside[block] * is_text
    opening = starts[~pieces["continues"]]
    sizes[opening] = first[block[opening]]
    pieces["bytes"] = np.add.reduceat(sizes, starts, dtype=np.int64)
    pieces["digest"] = span_digests(block, zip(starts.tolist(), stops.tolist(), strict=True))
    return pieces


def _scan(mapped: MappedFile, name: str, vocabulary: Vocabulary, out: BinaryIO) -> dict[str, Any]:
    """Write the file's pieces to `out`, and return facts about the file."""
    ids, tokenizer = mapped.ids, vocabulary.tokenizer
    ends_in_zeros = len(ids) > MAX_FINAL_ZEROS and not ids[-MAX_FINAL_ZEROS:].any()
    if ends_in_zeros and 0 not in vocabulary.separators:  # nanoGPT allocates a file, then fills it
        raise UserError(
            f"{name} ends in thousands of zeros, so it was not written to its end. Write it "
            "again. If the zeros are padding, name that token with tokenizer.special_tokens.pad."
        )
    content = hashlib.sha256()
    counts = np.zeros(tokenizer.size, np.int64)
    position, continues = 0, False
    while position < len(ids):
        block = ids[position : position + BLOCK_TOKENS]
        _require_in_vocabulary(block, position, name, tokenizer.size)
        values = block.astype(np.intp)
        used, boundaries = len(block), np.empty(0, np.int64)
        if mapped.boundaries:
            boundaries = mapped.boundaries(position, position + used) - position
        pieces = _find_pieces(values, boundaries, continues, vocabulary)
        if position + used < len(ids) and len(pieces) and pieces["start"][-1]:
            # The next block begins with the last document, so that its digest covers all of it.
            used, pieces = int(pieces["start"][-1]), pieces[:-1]
        continues = int(values[used - 1]) not in vocabulary.separators
        pieces["start"] += position
        out.write(pieces.tobytes())
        content.update(block[:used].data)
        counts += np.bincount(values[:used], minlength=tokenizer.size)
        position += used
        limit_resident_pages()
    separators = int(counts[vocabulary.separators].sum())
    highest_id = int(np.flatnonzero(counts).max(initial=0))
    counts[vocabulary.separators] = 0
    return {
        "dtype": ids.dtype.str,
        "offset": mapped.offset,
        "tokens": len(ids),
        "sha256": content.hexdigest(),
        "is_stream": mapped.boundaries is None,
        "separators": separators,
        "highest_id": highest_id,
        "characters": int(counts @ vocabulary.sizes[2]),
        "unknown": 0 if tokenizer.unknown_id is None else int(counts[tokenizer.unknown_id]),
        "chinese": bool(CHINESE.search(tokenizer.decode(ids[: 2**14].tolist()))),
    }


def file_key(file: TokenFile) -> list[object]:
    """Return what identifies a file's content without reading it: its path, size and times."""
    return [[str(x.resolve()), stat_signature(x)] for x in (file.path, file.index) if x]


def scan_file(file: TokenFile, stated_dtype: str, vocabulary: Vocabulary) -> ScannedFile:
    """Return the pieces of a file's documents, from the cache if they are there."""
    identity = file_key(file)

    def build(folder: Path) -> None:
        try:
            mapped = map_file(file, stated_dtype, vocabulary.tokenizer.size)
        except OSError as error:
            raise UserError(f"Cannot read {file.name}: {error.strerror}. Check the file.") from None
        with (folder / "pieces.bin").open("wb") as out:
            facts = _scan(mapped, file.name, vocabulary, out)
        if file_key(file) != identity:
            raise UserError(f"{file.name} changed while it was read. Run again once it is whole.")
        write_versioned(folder / "scan.json", "token-scan", VERSION, facts)

    key = value_digest("scan", VERSION, identity, stated_dtype, vocabulary.key)
    return cached("tokens", key, f"scanning {file.name}", build, _read_scan)


def _read_scan(folder: Path) -> ScannedFile:
    facts = read_versioned(folder / "scan.json", "token-scan", VERSION)
    return ScannedFile(map_ids(folder / "pieces.bin", "u1", 0).view(PIECE), facts)
