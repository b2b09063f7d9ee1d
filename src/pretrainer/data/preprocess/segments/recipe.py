"""What decides the tokens of a file apart from its content, in a form that tasks can be sent."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from pretrainer.core.files import value_digest
from pretrainer.data.config import Corpus, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.digests import content_digest
from pretrainer.data.io.formats import is_markup_or_code
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.parts.records import document_reader
from pretrainer.data.parts.split import FilePart
from pretrainer.data.preprocess.assign_splits import AssignedRecord, open_reader
from pretrainer.data.preprocess.entries import Entry, to_entries
from pretrainer.data.preprocess.special_tokens import strip_bos_eos
from pretrainer.data.preprocess.tokenize_chat import ChatEncoder
from pretrainer.data.readers.base import FileReader
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.token_shards import token_dtype
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.processor import Processor

VERSION = 1  # of everything in a `SegmentStore`; it is part of the folder's name
DOCUMENT_LAYOUTS = ("documents", "sentences")
MASKED_LAYOUTS = ("conversations", "preferences", "tokens")


def is_read_by_file(corpus_files: CorpusFiles, layout: Layout) -> bool:
    """Return whether each file of a corpus gives the same records alone as among the others."""
    corpus = corpus_files.corpus
    if layout not in (*DOCUMENT_LAYOUTS, *MASKED_LAYOUTS, "pairs", "labelled"):
        return False
    if corpus.version == 1 or corpus.format == "examples":
        return False
    if corpus.skip_records or corpus.max_records:
        return False
    # Which marked records are validation data depends on the marks in all the files.
    is_for_validation = corpus.split in ("validation", "test")
    return not (is_for_validation and open_reader(corpus_files, layout).find_splits())


def open_part(part: FilePart, corpus: Corpus, layout: Layout, among_files: bool) -> FileReader:
    """Return a reader of one part of a corpus that `is_read_by_file`."""
    if layout in DOCUMENT_LAYOUTS:
        return document_reader(part, corpus, among_files, splits=())
    reader = open_reader(CorpusFiles(corpus, [part.file]), layout)
    reader.has_several_files = among_files
    reader.record_filter = RecordFilter(corpus, reader.skips)
    return reader


def segment_key(part: FilePart) -> str:
    """Return the name of a part's segment, which does not depend on the file's path."""
    file = part.file
    content = part.digest or content_digest(file)
    return value_digest(content, file.format, is_markup_or_code(file.name))


@dataclass(frozen=True)
class Recipe:
    """How the files of one corpus are read and tokenized."""

    corpus: Corpus
    layout: Layout
    processor: Processor
    among_files: bool  # whether the corpus has several files, of which one may be a stray

    def __reduce__(self) -> tuple[Any, ...]:
        files = tuple(self.processor.files.items())
        return _rebuild_recipe, (self.corpus, self.layout, files, self.among_files)

    @property
    def key(self) -> str:
        """The name of the folder for these segments, which other corpora may share."""
        tokenizer = self.processor.input_tokenizer
        details: list[object] = [self.corpus.split]
        if self.chat_encoder:
            details.append(self.chat_encoder.chat.fingerprint)
        if self.corpus.special_tokens == "tokens":
            details += [tokenizer.start_id, tokenizer.end_id]
        reading = self.corpus.reading() | {"exclude": None}
        return value_digest(VERSION, reading, self.layout, self.processor.fingerprints, details)

    @cached_property
    def dtypes(self) -> dict[str, str]:
        return {
            "texts": token_dtype(self.processor.vocab_size),
            "pairs": token_dtype(self.processor.output_vocab_size),
        }

    @cached_property
    def text_processor(self) -> Processor:
        """The processor that encodes `entries`."""
        if self.corpus.special_tokens == "tokens":
            return self.processor.with_special_token_parsing()
        return self.processor

    @cached_property
    def chat_encoder(self) -> ChatEncoder | None:
        if schema_of(self.layout).is_chat:
            return ChatEncoder(Chat(self.processor.input_tokenizer))
        return None

    def open(self, part: FilePart) -> FileReader:
        return open_part(part, self.corpus, self.layout, self.among_files)

    def entries(
        self, assigned: Iterable[AssignedRecord], labels: dict[str, str]
    ) -> Iterator[Entry]:
        """Yield records without a loss mask in the form that is tokenized."""
        tokenizer = self.processor.input_tokenizer
        entries = to_entries(assigned, self.layout, tokenizer, labels)
        if self.corpus.special_tokens == "tokens":
            return (strip_bos_eos(entry, tokenizer) for entry in entries)
        return entries


@lru_cache(maxsize=1)  # parsing a large tokenizer takes about as long as a task
def _rebuild_recipe(
    corpus: Corpus, layout: Layout, files: tuple[tuple[str, bytes], ...], among_files: bool
) -> Recipe:
    return Recipe(corpus, layout, Processor.from_files(dict(files)), among_files)
