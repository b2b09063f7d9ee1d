"""Tokenizes and stores records that have a loss mask.

A record is stored as consecutive spans of tokens that alternate between no loss and loss, starting
with no loss. Its mark is its number of spans.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from pretrainer.data.io.limits import batched
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.readers.base import FileReader
from pretrainer.data.readers.chat import ChatRecord
from pretrainer.data.store.dataset import DatasetWriter, RecordSink, TokenizedDataset, TokenSink
from pretrainer.data.store.token_shards import TokenStore
from pretrainer.tokenization.chat import Chat, Rendered, Unrenderable
from pretrainer.tokenization.chat_replies import ReplyFinder
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

BATCH_RECORDS = 256
AssignedChat = tuple[bool, int, ChatRecord]  # (whether it is held out, its digest, the record)
MaskedIds = tuple[np.ndarray, np.ndarray]  # (token ids, loss mask)
EncodedChat = tuple[AssignedChat, list[MaskedIds]]  # with the ids of each of its conversations


def _suggest_fix(error: Unrenderable) -> str:
    if error.feature in ("tools", "documents", "reasoning_content"):
        return f"Set objective.template=chatml, set 'data.ignore_fields=[{error.feature}]'"
    if error.feature:
        return "Set objective.template=chatml, which has one"
    return "Correct it, choose another objective.template"


class ChatEncoder:
    """Renders conversations with the chat template, and tokenizes them with their loss masks."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.finder = ReplyFinder(chat)

    def _render(self, record: ChatRecord, version: int) -> list[Rendered]:
        if version > 1:
            return [self.finder.render(side, record.options) for side in record.conversations]
        sides = list(map(self.chat.render, record.conversations))
        if len(sides) == 1:
            return sides
        # A preference pair has a loss only on its last reply.
        return [side._replace(replies=side.replies[-1:]) for side in sides]

    def __call__(self, batch: list[AssignedChat], reader: FileReader) -> Iterator[EncodedChat]:
        kept, rendered = [], []
        for row in batch:
            try:
                sides = self._render(row[2], reader.reading.version)
                if len({len(side.replies) for side in sides}) > 1:
                    raise Unrenderable("chosen and rejected differ in their number of replies")
            except Unrenderable as error:
                problem = f"{error}. {_suggest_fix(error)}"
                reader.skips.reject("refused by the template", row[2].place, problem)
                reader.num_records -= 1
            else:
                kept.append(row)
                rendered += sides
        encoded = iter(self.chat.encode(rendered))
        for row in kept:
            yield row, [next(encoded) for _ in row[2].conversations]


def _check_token_ids(
    batch: list[AssignedChat], vocab_size: int, reader: FileReader
) -> Iterator[EncodedChat]:
    """Yield the pretokenized records whose ids are all in the vocabulary, and reject the others."""
    for row in batch:
        record = row[2]
        assert record.tokens is not None
        ids = record.tokens[0]
        unknown = ids[(ids < 0) | (ids >= vocab_size)]
        if len(unknown):
            problem = (
                f"the vocabulary of {vocab_size:,} has no id {unknown[0]}. "
                "Use the tokenizer that made it"
            )
            reader.skips.reject("unknown id", record.place, problem)
            reader.num_records -= 1
        else:
            yield row, [record.tokens]


def encode_chats(
    batch: list[AssignedChat], encoder: ChatEncoder | None, tokenizer: Tokenizer, reader: FileReader
) -> list[EncodedChat]:
    """Tokenize the records that are usable. Without an `encoder`, they are already token ids."""
    if encoder:
        return list(encoder(batch, reader))
    return list(_check_token_ids(batch, tokenizer.size, reader))


def remark_on_greetings(skips: SkipCounter, count: int) -> None:
    if count:
        skips.remark(f"the template takes no reply before a prompt: {count:,} left out")


def _append_spans(
    store: TokenSink, sequences: list[MaskedIds], byte_counts: list[int]
) -> list[int]:
    """Store one sequence per record, and return the number of spans in each."""
    kept, sizes, counts = [], [], []
    for (ids, loss_mask), size in zip(sequences, byte_counts, strict=True):
        ends = (np.flatnonzero(loss_mask[1:] != loss_mask[:-1]) + 1).tolist()
        if loss_mask[0]:
            ends.insert(0, 0)  # the first span never has a loss, so it is empty here
        if loss_mask[-1]:
            ends.append(len(ids))
        kept.append(ids[: ends[-1]])  # tokens after the last one with a loss are not needed
        sizes += [(ends[0], size), *((stop - start, 0) for start, stop in pairwise(ends))]
        counts.append(len(ends))
    store.append(np.concatenate(kept), np.array(sizes), np.ones(len(sizes), bool))
    return counts


def store_chats(
    records: list[EncodedChat], writer: RecordSink, tokenizer: Tokenizer
) -> tuple[list[int], list[int]]:
    """Store tokenized records, and return the characters and the unknown tokens of each.

    A rejected conversation goes to `pairs`.
    """
    texts = [
        "".join(record.texts) or tokenizer.decode(sides[0][0].tolist())
        for (_, _, record), sides in records
    ]
    first, *second = map(list, zip(*(sides for _, sides in records), strict=True))
    span_counts = _append_spans(writer.texts, first, [len(text.encode()) for text in texts])
    if second:
        _append_spans(writer.pairs, second[0], [0] * len(records))
    for ((_, digest, _), _), count in zip(records, span_counts, strict=True):
        writer.add_digest(digest)
        writer.add_mark(count)
    unknown = [0] * len(records)
    if tokenizer.unknown_id is not None:
        unknown = [
            sum(int((ids == tokenizer.unknown_id).sum()) for ids, _ in sides)
            for _, sides in records
        ]
    return list(map(len, texts)), unknown


def write_chat_records(
    rows: Iterable[AssignedChat],
    reader: FileReader,
    processor: Processor,
    writers: list[DatasetWriter],
    labels: dict[str, str],
    report_progress: Callable[[], None],
) -> Counter[str]:
    """Tokenize and store the records. Return the counts of characters and unknown tokens."""
    tokenizer = processor.input_tokenizer
    encoder = None if reader.layout == "tokens" else ChatEncoder(Chat(tokenizer))
    counts = Counter[str]()
    for batch in batched(rows, BATCH_RECORDS, lambda row: row[2].size):
        encoded = encode_chats(batch, encoder, tokenizer, reader)
        for held_out, writer in enumerate(writers):
            if records := [record for record in encoded if record[0][0] == held_out]:
                characters, unknown = store_chats(records, writer, tokenizer)
                counts.update(characters=sum(characters), unknown=sum(unknown))
        report_progress()
    if encoder:
        remark_on_greetings(reader.skips, encoder.finder.greetings_dropped)
    return counts


class MaskedSequences:
    """Reads stored records back as (token ids, loss mask).

    `store` is `dataset.texts`, or `dataset.pairs` for the rejected conversations.
    """

    def __init__(self, dataset: TokenizedDataset, store: TokenStore) -> None:
        self._first_spans, self._store = dataset.documents, store

    def __getitem__(self, index: int) -> MaskedIds:
        borders = self._store.offsets[self._first_spans[index] : self._first_spans[index + 1] + 1]
        loss_mask = np.repeat(np.arange(len(borders) - 1) % 2 == 1, np.diff(borders))
        return self._store.read(int(borders[0]), int(borders[-1])), loss_mask
