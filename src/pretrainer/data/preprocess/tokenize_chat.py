"""Records on disk as runs of tokens, which are in turn only read and also scored."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from pretrainer.data.io.limits import batches
from pretrainer.data.readers.chat import ConversationReader, Dialogue
from pretrainer.data.store.dataset import DatasetWriter, TokenizedDataset
from pretrainer.data.store.token_shards import TokenStore, TokenWriter
from pretrainer.tokenization.chat import Chat, Rendered, Unrenderable
from pretrainer.tokenization.chat_replies import ReplyFinder
from pretrainer.tokenization.tokenizer import Tokenizer

AT_ONCE = 256  # records
Row = tuple[bool, int, Dialogue]  # whether it is held out, its digest, and the record
Scored = tuple[np.ndarray, np.ndarray]  # ids, and which of them are scored


def _fix_for(error: Unrenderable) -> str:
    if error.feature in ("tools", "documents", "reasoning_content"):
        return f"Set objective.template=chatml, set 'data.ignore_fields=[{error.feature}]'"
    if error.feature:
        return "Set objective.template=chatml, which has one"
    return "Correct it, choose another objective.template"


class _Encoder:
    def __init__(self, chat: Chat, reader: ConversationReader) -> None:
        self._chat, self._reader, self.finder = chat, reader, ReplyFinder(chat)

    def _rendered(self, dialogue: Dialogue) -> list[Rendered]:
        if self._reader.reading.version > 1:
            return [self.finder.render(side, dialogue.options) for side in dialogue.sides]
        sides = list(map(self._chat.render, dialogue.sides))
        # A preference is about the last reply alone.
        return [x._replace(replies=x.replies[-1:]) if len(sides) > 1 else x for x in sides]

    def __call__(self, batch: list[Row]) -> Iterator[tuple[Row, list[Scored]]]:
        kept, rendered = [], []
        for row in batch:
            try:
                sides = self._rendered(row[2])
                if len({len(side.replies) for side in sides}) > 1:
                    raise Unrenderable("chosen and rejected differ in their number of replies")
            except Unrenderable as error:
                problem = f"{error}. {_fix_for(error)}"
                self._reader.skips.reject("refused by the template", row[2].place, problem)
                self._reader.records -= 1
            else:
                kept.append(row)
                rendered += sides
        encoded = iter(self._chat.encode(rendered))
        for row in kept:
            yield row, [next(encoded) for _ in row[2].sides]


def _checked(
    batch: list[Row], size: int, reader: ConversationReader
) -> Iterator[tuple[Row, list[Scored]]]:
    for row in batch:
        dialogue = row[2]
        assert dialogue.tokens is not None
        if len(odd := dialogue.tokens[0][(dialogue.tokens[0] < 0) | (dialogue.tokens[0] >= size)]):
            problem = (
                f"the vocabulary of {size:,} has no id {odd[0]}. Use the tokenizer that made it"
            )
            reader.skips.reject("unknown id", dialogue.place, problem)
            reader.records -= 1
        else:
            yield row, [dialogue.tokens]


def _append(store: TokenWriter, sides: list[Scored], byte_counts: list[int]) -> list[int]:
    """Store one side of some records, and return each one's number of runs."""
    kept, sizes, counts = [], [], []
    for (ids, scored), size in zip(sides, byte_counts, strict=True):
        ends = (np.flatnonzero(scored[1:] != scored[:-1]) + 1).tolist()
        ends = [0] * bool(scored[0]) + ends + [len(ids)] * bool(scored[-1])
        kept.append(ids[: ends[-1]])  # what follows the last scored token teaches nothing
        sizes += [(ends[0], size), *((stop - start, 0) for start, stop in pairwise(ends))]
        counts.append(len(ends))
    store.append(np.concatenate(kept), np.array(sizes), np.ones(len(sizes), bool))
    return counts


def _write(
    records: list[tuple[Row, list[Scored]]], writer: DatasetWriter, tokenizer: Tokenizer
) -> Counter[str]:
    texts = [
        "".join(dialogue.texts) or tokenizer.decode(sides[0][0].tolist())
        for (_, _, dialogue), sides in records
    ]
    first, *second = map(list, zip(*(sides for _, sides in records), strict=True))
    runs = _append(writer.texts, first, [len(text.encode()) for text in texts])
    if second:
        _append(writer.pairs, second[0], [0] * len(records))
    for ((_, digest, _), _), count in zip(records, runs, strict=True):
        writer.identify(digest)
        writer.mark(count)
    ids = np.concatenate([ids for _, sides in records for ids, _ in sides])
    return Counter(
        characters=sum(map(len, texts)), unknown=int((ids == tokenizer.unknown_id).sum())
    )


def write_scored(
    rows: Iterable[Row],
    reader: ConversationReader,
    tokenizer: Tokenizer,
    writers: list[DatasetWriter],
    advance: Callable[[], None],
) -> Counter[str]:
    """A record's mark is its number of runs. Return the counts of characters and unknown tokens."""
    encode = None if reader.layout == "tokens" else _Encoder(Chat(tokenizer), reader)
    counts = Counter[str]()
    for batch in batches(rows, AT_ONCE, lambda row: row[2].size):
        found = list(encode(batch) if encode else _checked(batch, tokenizer.size, reader))
        for held_out, writer in enumerate(writers):
            if records := [record for record in found if record[0][0] == held_out]:
                counts.update(_write(records, writer, tokenizer))
        advance()
    if encode and (count := encode.finder.greetings_dropped):
        reader.skips.remark(f"the template takes no reply before a prompt: {count:,} left out")
    return counts


class ScoredRows:
    """One side of each record: `store` is the `texts` or the `pairs` of `records`."""

    def __init__(self, records: TokenizedDataset, store: TokenStore) -> None:
        self._firsts, self._store = records.documents, store
        starts = store.offsets[self._firsts]
        self.lengths = np.diff(starts)
        self.prompts = store.offsets[self._firsts[:-1] + 1] - starts[:-1]  # before the first reply

    def __getitem__(self, index: int) -> Scored:
        borders = self._store.offsets[self._firsts[index] : self._firsts[index + 1] + 1]
        scored = np.repeat(np.arange(len(borders) - 1) % 2 == 1, np.diff(borders))
        return self._store.read(int(borders[0]), int(borders[-1])), scored
