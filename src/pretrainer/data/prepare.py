"""Tokenizing a corpus once, into a cache that is keyed by content."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import Progress, byte_size, notice, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    DamagedFile,
    atomic_folder,
    cache_folder,
    locked,
    read_record,
    remove_partial,
    value_digest,
    write_record,
)
from pretrainer.data.holdout import hold_out
from pretrainer.data.locate import Located
from pretrainer.data.reader import Reader
from pretrainer.data.shards import TokenStore, TokenWriter
from pretrainer.tokenization.tokenizer import PIECE_CHARS, Tokenizer

VERSION = 1
BATCH_CHARS = 2**20
BATCH_PIECES = 2**13


@dataclass(frozen=True)
class Prepared:
    """A tokenized corpus. `held_out` is empty unless a slice was asked for."""

    located: Located
    main: TokenStore
    held_out: TokenStore
    counts: dict[str, Any]

    def summary(self) -> dict[str, Any]:
        tokens = self.main.tokens + self.held_out.tokens
        size = self.main.bytes + self.held_out.bytes
        return {
            "path": self.located.corpus.path,
            "files": len(self.located.files),
            "ignored_files": self.located.ignored,
            "records": self.counts["records"],
            "tokens": tokens,
            "held_out_tokens": self.held_out.tokens,
            "bytes": size,
            "bytes_per_token": size / tokens,
            "tokens_per_character": tokens / self.counts["characters"],
            "unknown_rate": self.counts["unknown"] / tokens,
            "skipped": sum(self.counts["skipped"].values()),
            "skipped_reasons": self.counts["skipped"],
            "fingerprint": value_digest(self.main.fingerprint, self.held_out.fingerprint),
        }

    def announce(self) -> None:
        facts = self.summary()
        notice(
            f"{facts['path']}: {facts['records']:,} records, {byte_size(facts['bytes'])}, "
            f"{facts['tokens']:,} tokens ({facts['bytes_per_token']:.2f} bytes per token, "
            f"{facts['tokens_per_character']:.2f} per character, "
            f"{facts['unknown_rate']:.2%} unknown), {facts['skipped']:,} skipped"
        )
        for reason, count in self.counts["skipped"].items():
            notice(f"  skipped {count:,}: {reason} (first: {self.counts['first_skipped'][reason]})")
        for remark, files in self.counts["remarks"].items():
            notice(f"  {remark}" + (f" (in {files} files)" if facts["files"] > 1 else ""))
        if ignored := self.located.ignored:
            notice(f"  ignored {len(ignored)} files that are not data (first: {ignored[0]})")
        if self.held_out.tokens:
            notice(f"  {quantity(self.held_out.tokens)} tokens are held out for validation")
        if facts["unknown_rate"] > 0.01:
            notice("  Warning: unknown tokens lose text. Byte-level BPE has none.")


@dataclass
class _Batch:
    """Pieces of documents on their way to one writer."""

    writer: TokenWriter
    texts: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # in bytes
    closes: list[bool] = field(default_factory=list)  # whether each ends its document
    characters: int = 0


def _batches(
    parts: Iterable[tuple[str, str]], writers: list[TokenWriter], tokenizer: Tokenizer
) -> Iterator[_Batch]:
    filling = [_Batch(writer) for writer in writers]
    for pair in parts:
        for side, text in enumerate(pair):
            if not text:
                continue
            for piece, spaces in tokenizer.pieces(text) if len(text) > PIECE_CHARS else [(text, 0)]:
                batch = filling[side]
                if batch.characters >= BATCH_CHARS or len(batch.texts) >= BATCH_PIECES:
                    yield batch
                    batch = filling[side] = _Batch(batch.writer)
                batch.texts.append(piece)
                batch.closes.append(False)
                batch.sizes.append(len(piece.encode()) + spaces)
                batch.characters += len(piece) + spaces
            filling[side].closes[-1] = True
    yield from (batch for batch in filling if batch.texts)


def _encoded(batches: Iterable[_Batch], tokenizer: Tokenizer) -> Iterator[tuple[_Batch, list[Any]]]:
    """Encode one batch on all cores while this thread reads the next and stores the last."""
    with ThreadPoolExecutor(1) as pool:
        running: tuple[_Batch, Future[list[Any]]] | None = None
        for batch in batches:
            finished, running = running, (batch, pool.submit(tokenizer.encode_batch, batch.texts))
            if finished:
                yield finished[0], finished[1].result()
        if running:
            yield running[0], running[1].result()


def empty_corpus(located: Located, reader: Reader) -> UserError:
    skipped = ", ".join(f"{count} {why}" for why, count in reader.tally.skipped.items())
    return UserError(
        f"{located.corpus.path} is empty: it has 0 records with text"
        f"{f' (skipped: {skipped})' if skipped else ''}, and at least 1 is needed. "
        "Name a file that holds text."
    )


def _tokenize(located: Located, tokenizer: Tokenizer, split: bool, folder: Path) -> None:
    reader = Reader(located)
    unknown = characters = 0
    with (
        TokenWriter(folder / "main", tokenizer.size) as main,
        TokenWriter(folder / "held_out", tokenizer.size) as held_out,
        Progress("Tokenizing", located.size) as progress,
    ):
        parts = hold_out(reader) if split else ((text, "") for text in reader)
        for batch, encodings in _encoded(_batches(parts, [main, held_out], tokenizer), tokenizer):
            rows = [encoding.ids for encoding in encodings]
            sizes = np.array([list(map(len, rows)), batch.sizes]).T
            ids = np.fromiter(chain.from_iterable(rows), np.uint32, sizes[:, 0].sum())
            batch.writer.append(ids, sizes, np.array(batch.closes))
            characters += batch.characters
            if tokenizer.unknown_id is not None:
                unknown += int((ids == tokenizer.unknown_id).sum())
            progress.update(reader.position, f"{quantity(main.tokens)} tokens")
    if not main.tokens:
        raise empty_corpus(located, reader)
    counts = {
        "records": reader.records,
        "characters": characters,
        "unknown": unknown,
        "skipped": reader.tally.skipped,
        "first_skipped": reader.tally.first_skipped,
        "remarks": reader.tally.remarks,
    }
    content = {"main": main.describe(), "held_out": held_out.describe(), "counts": counts}
    write_record(folder / "manifest.json", "tokens", VERSION, content)


def _open(located: Located, folder: Path) -> Prepared:
    manifest = read_record(folder / "manifest.json", "tokens", VERSION)
    main, held_out = (TokenStore(folder / name, manifest[name]) for name in ("main", "held_out"))
    return Prepared(located, main, held_out, manifest["counts"])


def prepare_corpus(located: Located, tokenizer: Tokenizer, *, split: bool) -> Prepared:
    """Return the corpus as tokens, from the cache if it is there. `split` holds a slice out."""
    cache = cache_folder("tokens")
    key = value_digest(VERSION, located.digest, tokenizer.fingerprint, split)
    busy = f"Waiting for another process that is preparing {located.corpus.path}."
    with locked(cache / f"{key}.lock", busy, wait=True):
        if (cache / key).exists():
            try:
                return _open(located, cache / key)
            except DamagedFile as damage:
                notice(f"{damage} Preparing the data again.")
        remove_partial(cache, key)
        with atomic_folder(cache / key) as folder:
            _tokenize(located, tokenizer, split, folder)
            located.require_unchanged()
        return _open(located, cache / key)
