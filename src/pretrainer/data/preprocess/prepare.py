"""Tokenizing a corpus once, into a cache that is keyed by content."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pretrainer.core.console import Progress, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record, value_digest, write_record
from pretrainer.data.config import MEDIA, TASK_LAYOUTS, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.prepare import prepare_media
from pretrainer.data.preprocess.assign_splits import divided, open_reader
from pretrainer.data.preprocess.entries import entries
from pretrainer.data.preprocess.special_tokens import with_special_text
from pretrainer.data.preprocess.summary import PreparedCorpus, empty_corpus
from pretrainer.data.preprocess.tokenize import write_texts
from pretrainer.data.preprocess.tokenize_chat import write_scored
from pretrainer.data.readers.chat import ConversationReader
from pretrainer.data.readers.pretokenized import (
    PretokenizedDataset,
    PretokenizedReader,
    write_examples,
)
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import DatasetWriter, TokenizedDataset
from pretrainer.tasks.data.prepare import prepare_task
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import Tokenizer

VERSION = 3
TAKE_EXAMPLES = ("documents", "sentences", "pairs", "labelled")


def cache_version(located: CorpusFiles) -> int:
    """A stopped run finds its tokens under the key that its version of the data rules gave them."""
    return 2 if located.corpus.version == 1 else VERSION


def _tokenize(located: CorpusFiles, tokenizer: Tokenizer, layout: Layout, folder: Path) -> None:
    ready, labels = located.corpus.format == "examples", dict[str, str]()
    reader = PretokenizedReader(located, tokenizer) if ready else open_reader(located, layout)
    sides = divided(reader, located, layout)
    with ExitStack() as files, Progress("Tokenizing", located.size) as progress:
        main, held_out = writers = [
            DatasetWriter(folder / name, tokenizer, files, 2**32 * ready)
            for name in ("main", "held_out")
        ]

        def advance() -> None:
            progress.update(reader.position, f"{quantity(main.texts.tokens)} tokens")

        if isinstance(reader, PretokenizedReader):
            found = write_examples(sides, tokenizer, writers, labels, advance)
        elif isinstance(reader, ConversationReader):
            found = write_scored(sides, reader, tokenizer, writers, advance)
        else:
            records = entries(sides, layout, tokenizer, labels)
            checked, encoder = with_special_text(records, located.corpus, tokenizer)
            found = write_texts(checked, encoder, writers, advance)
    if not main.texts.tokens:
        raise empty_corpus(located, reader)
    located.require_unchanged()
    counts = {
        "records": reader.records,
        "characters": found["characters"],
        "unknown": found["unknown"],
        **reader.skips.counts(),
    }
    content = {"main": main.describe(), "held_out": held_out.describe(), "counts": counts}
    write_record(
        folder / "manifest.json",
        "tokens",
        VERSION,
        content | {"labels": labels, "chinese": bool(found["chinese"])},
    )


def _open(located: CorpusFiles, folder: Path) -> PreparedCorpus:
    manifest = read_record(folder / "manifest.json", "tokens", VERSION)
    main, held_out = (
        (PretokenizedDataset if located.corpus.format == "examples" else TokenizedDataset)(
            folder / name,
            manifest[name],
            located.corpus.path,
            manifest["labels"],
            manifest["chinese"],
        )
        for name in ("main", "held_out")
    )
    return PreparedCorpus(located, main, held_out, manifest["counts"])


def prepare_corpus(
    located: CorpusFiles,
    tokenizer: Tokenizer,
    layout: Layout = "documents",
    *,
    device: str = "auto",
) -> PreparedCorpus:
    """Return the corpus as tokens, from the cache if it is there."""
    if located.corpus.format == "examples" and layout not in TAKE_EXAMPLES:
        raise UserError("data.format: examples serve only to pre-train on text. Remove this key.")
    if layout in MEDIA:
        return prepare_media(located, tokenizer, layout, device)
    if layout in TASK_LAYOUTS:
        return prepare_task(located, tokenizer, layout)
    fingerprints = [tokenizer.fingerprint, tokenizer.target.fingerprint]
    if layout in ("conversations", "preferences"):
        fingerprints.append(Chat(tokenizer).fingerprint)
    key = cache_version(located), located.digest, fingerprints, layout, located.split
    return cached(
        "tokens",
        value_digest(*key, *located.division_key()),
        f"preparing {located.corpus.path}",
        partial(_tokenize, located, tokenizer, layout),
        partial(_open, located),
        PreparedCorpus.verify,
    )
