"""Tokenizing a corpus once, into a cache that is keyed by content."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import Progress, byte_size, notice, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record, value_digest, write_record
from pretrainer.data.cache import cached
from pretrainer.data.config import MEDIA, TASK_LAYOUTS, Layout
from pretrainer.data.conversations import ConversationReader
from pretrainer.data.examples import ExampleReader, ExampleRecords, write_examples
from pretrainer.data.layouts import Entry, entries, open_reader
from pretrainer.data.limits import BATCH_CHARS
from pretrainer.data.locate import Located
from pretrainer.data.reader import FileReader
from pretrainer.data.scored import write_scored
from pretrainer.data.shards import TokenWriter
from pretrainer.data.stored import Records, RecordsWriter
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import PIECE_CHARS, Tokenizer
from pretrainer.tokenization.words import CHINESE

VERSION = 2
TAKE_EXAMPLES = ("documents", "sentences", "pairs", "labelled")
BATCH_PIECES = 2**13
LONGEST_PIECE = 2**20  # characters


@dataclass(frozen=True)
class Prepared:
    """A tokenized corpus. `held_out` is empty unless a slice was asked for."""

    located: Located
    main: Records
    held_out: Records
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
            "tokens_per_character": tokens / max(1, self.counts["characters"]),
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
        self.explain(facts, f"{quantity(self.held_out.tokens)} tokens")

    def explain(self, facts: dict[str, Any], held_out: str) -> None:
        for reason, count in self.counts["skipped"].items():
            notice(f"  skipped {count:,}: {reason} (first: {self.counts['first_skipped'][reason]})")
        for remark, files in self.counts["remarks"].items():
            notice(f"  {remark}" + (f" (in {files} files)" if facts["files"] > 1 else ""))
        if ignored := self.located.ignored:
            notice(f"  ignored {len(ignored)} files that are not data (first: {ignored[0]})")
        if self.held_out.tokens:
            notice(f"  {held_out} are held out for validation")
        if facts["unknown_rate"] > 0.01:
            notice("  Warning: unknown tokens lose text. Byte-level BPE has none.")


@dataclass
class _Batch:
    """Pieces of documents on their way to one writer."""

    writer: TokenWriter
    tokenizer: Tokenizer
    texts: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # in bytes
    closes: list[bool] = field(default_factory=list)  # whether each ends its document
    characters: int = 0


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[tuple[str, int]]:
    """A stretch with no safe place to cut is cut all the same, or it could take gigabytes."""
    for piece, spaces in tokenizer.pieces(text):
        for start in range(0, len(piece), LONGEST_PIECE):
            stop = start + LONGEST_PIECE
            yield piece[start:stop], spaces * (stop >= len(piece))


def _batches(
    records: Iterable[Entry], writers: list[RecordsWriter], tokenizer: Tokenizer
) -> Iterator[_Batch]:
    filling = [_Batch(writer.texts, tokenizer) for writer in writers]
    filling += [_Batch(writer.pairs, tokenizer.target) for writer in writers]
    for held_out, texts, pair, mark in records:
        if mark is not None:
            writers[held_out].mark(mark)
        for number, text in enumerate(texts if pair is None else [*texts, pair]):
            lane = held_out + 2 * (number == len(texts))
            batch = filling[lane]
            long = len(text) > PIECE_CHARS
            for piece, spaces in _pieces(text, batch.tokenizer) if long else [(text, 0)]:
                if batch.characters >= BATCH_CHARS or len(batch.texts) >= BATCH_PIECES:
                    yield batch
                    batch = filling[lane] = _Batch(batch.writer, batch.tokenizer)
                batch.texts.append(piece)
                batch.closes.append(False)
                batch.sizes.append(len(piece.encode()) + spaces)
                batch.characters += len(piece) + spaces
            batch.closes[-1] = True
    yield from (batch for batch in filling if batch.texts)


def _encoded(batches: Iterable[_Batch]) -> Iterator[tuple[_Batch, list[Any]]]:
    """Encode one batch on all cores while this thread reads the next and stores the last."""
    with ThreadPoolExecutor(1) as pool:
        running: tuple[_Batch, Future[list[Any]]] | None = None
        for batch in batches:
            encoding = pool.submit(batch.tokenizer.encode_batch, batch.texts)
            finished, running = running, (batch, encoding)
            if finished:
                yield finished[0], finished[1].result()
        if running:
            yield running[0], running[1].result()


def empty_corpus(located: Located, reader: FileReader) -> UserError:
    skipped = ", ".join(f"{count} {why}" for why, count in reader.tally.skipped.items())
    return UserError(
        f"{located.corpus.path} is empty: it has 0 records with text"
        f"{f' (skipped: {skipped})' if skipped else ''}, and at least 1 is needed. "
        "Name a file that holds text."
    )


def write_texts(
    records: Iterable[Entry],
    tokenizer: Tokenizer,
    writers: list[RecordsWriter],
    advance: Callable[[], None],
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for batch, encodings in _encoded(_batches(records, writers, tokenizer)):
        rows = [encoding.ids for encoding in encodings]
        sizes = np.array([list(map(len, rows)), batch.sizes]).T
        ids = np.fromiter(chain.from_iterable(rows), np.uint32, sizes[:, 0].sum())
        batch.writer.append(ids, sizes, np.array(batch.closes))
        counts["characters"] += batch.characters
        if not counts["chinese"]:
            counts["chinese"] = any(not x.isascii() and CHINESE.search(x) for x in batch.texts)
        if batch.tokenizer.unknown_id is not None:
            counts["unknown"] += int((ids == batch.tokenizer.unknown_id).sum())
        advance()
    return counts


def _tokenize(
    located: Located, tokenizer: Tokenizer, layout: Layout, split: bool, folder: Path
) -> None:
    ready, labels = located.corpus.format == "examples", dict[str, str]()
    reader = ExampleReader(located) if ready else open_reader(located, layout)
    with ExitStack() as files, Progress("Tokenizing", located.size) as progress:
        main, held_out = writers = [
            RecordsWriter(folder / name, tokenizer, files, 2**32 * ready)
            for name in ("main", "held_out")
        ]

        def advance() -> None:
            progress.update(reader.position, f"{quantity(main.texts.tokens)} tokens")

        if isinstance(reader, ExampleReader):
            found = write_examples(reader, tokenizer, writers, split, labels, advance)
        elif isinstance(reader, ConversationReader):
            found = write_scored(reader, tokenizer, writers, split, advance)
        else:
            records = entries(reader, layout, tokenizer, split, labels)
            found = write_texts(records, tokenizer, writers, advance)
    if not main.texts.tokens:
        raise empty_corpus(located, reader)
    located.require_unchanged()
    counts = {
        "records": reader.records,
        "characters": found["characters"],
        "unknown": found["unknown"],
        **reader.tally.counts(),
    }
    content = {"main": main.describe(), "held_out": held_out.describe(), "counts": counts}
    write_record(
        folder / "manifest.json",
        "tokens",
        VERSION,
        content | {"labels": labels, "chinese": bool(found["chinese"])},
    )


def _open(located: Located, folder: Path) -> Prepared:
    manifest = read_record(folder / "manifest.json", "tokens", VERSION)
    main, held_out = (
        (ExampleRecords if located.corpus.format == "examples" else Records)(
            folder / name,
            manifest[name],
            located.corpus.path,
            manifest["labels"],
            manifest["chinese"],
        )
        for name in ("main", "held_out")
    )
    return Prepared(located, main, held_out, manifest["counts"])


def prepare_corpus(
    located: Located,
    tokenizer: Tokenizer,
    layout: Layout = "documents",
    *,
    split: bool,
    device: str = "auto",
) -> Prepared:
    """Return the corpus as tokens, from the cache if it is there. `split` holds a slice out."""
    if located.corpus.format == "examples" and layout not in TAKE_EXAMPLES:
        raise UserError("data.format: examples serve only to pre-train on text. Remove this key.")
    if layout in MEDIA:
        from pretrainer.data.media.prepare import prepare_media

        return prepare_media(located, tokenizer, layout, split, device)
    if layout in TASK_LAYOUTS:
        from pretrainer.data.tasks.prepare import prepare_task

        return prepare_task(located, tokenizer, layout, split)
    fingerprints = [tokenizer.fingerprint, tokenizer.target.fingerprint]
    if layout in ("conversations", "preferences"):
        fingerprints.append(Chat(tokenizer).fingerprint)
    return cached(
        "tokens",
        value_digest(VERSION, located.digest, fingerprints, layout, split),
        f"preparing {located.corpus.path}",
        partial(_tokenize, located, tokenizer, layout, split),
        partial(_open, located),
    )
