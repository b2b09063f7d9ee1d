"""Tokenizing a corpus once, into a cache that is keyed by content."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pretrainer.core.console import Progress, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record, value_digest, write_record
from pretrainer.data.cache import cached
from pretrainer.data.config import MEDIA, TASK_LAYOUTS, Layout
from pretrainer.data.conversations import ConversationReader
from pretrainer.data.examples import ExampleReader, ExampleRecords, write_examples
from pretrainer.data.layouts import entries, held_out_rows, open_reader
from pretrainer.data.locate import Located
from pretrainer.data.media.prepare import prepare_media
from pretrainer.data.prepared import Prepared, empty_corpus
from pretrainer.data.records import Records, RecordsWriter
from pretrainer.data.scored import write_scored
from pretrainer.data.tasks.prepare import prepare_task
from pretrainer.data.tokenizing import write_texts
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import Tokenizer

VERSION = 2
TAKE_EXAMPLES = ("documents", "sentences", "pairs", "labelled")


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
            rows = ((side, 0, x) for side, x in held_out_rows(reader, split, lambda x: x.size))
            found = write_scored(rows, reader, tokenizer, writers, advance)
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
        return prepare_media(located, tokenizer, layout, split, device)
    if layout in TASK_LAYOUTS:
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
