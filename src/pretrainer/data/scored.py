"""Records on disk as runs of tokens, which are in turn only read and also scored."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pretrainer.data.conversations import ConversationReader, Dialogue
from pretrainer.data.limits import batches
from pretrainer.data.records import Records, RecordsWriter
from pretrainer.data.shards import TokenStore
from pretrainer.tokenization.chat import Chat, Unrenderable
from pretrainer.tokenization.tokenizer import Tokenizer

AT_ONCE = 256  # records
Row = tuple[bool, int, Dialogue]  # whether it is held out, its digest, and the record
Scored = tuple[np.ndarray, np.ndarray]  # ids, and which of them are scored


def _encoded(
    batch: list[Row], chat: Chat, reader: ConversationReader
) -> Iterator[tuple[Row, list[Scored]]]:
    kept, rendered = [], []
    for row in batch:
        dialogue = row[2]
        try:
            sides = list(map(chat.render, dialogue.sides))
        except Unrenderable as error:
            problem = f"{error}. Correct it, choose another objective.template"
            reader.tally.reject("refused by the template", dialogue.place, problem)
            reader.records -= 1
            continue
        kept.append(row)
        # A preference is about the last reply alone.
        rendered += [x._replace(replies=x.replies[-1:]) if len(sides) > 1 else x for x in sides]
    encoded = iter(chat.encode(rendered))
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
            reader.tally.reject("unknown id", dialogue.place, problem)
            reader.records -= 1
        else:
            yield row, [dialogue.tokens]


def write_scored(
    rows: Iterable[Row],
    reader: ConversationReader,
    tokenizer: Tokenizer,
    writers: list[RecordsWriter],
    advance: Callable[[], None],
) -> Counter[str]:
    """A record's mark is its number of runs. Return the counts of characters and unknown tokens."""
    chat = None if reader.layout == "tokens" else Chat(tokenizer)
    counts = Counter[str]()
    for batch in batches(rows, AT_ONCE, lambda row: row[2].size):
        found = _encoded(batch, chat, reader) if chat else _checked(batch, tokenizer.size, reader)
        for (held_out, digest, dialogue), sides in found:
            writer = writers[held_out]
            writer.identify(digest)
            texts = dialogue.texts or [tokenizer.decode(sides[0][0].tolist())]
            counts["characters"] += sum(map(len, texts))
            size = sum(len(text.encode()) for text in texts)
            for (ids, scored), store in zip(sides, (writer.texts, writer.pairs), strict=False):
                # What follows the last scored token teaches nothing, and is left out.
                ends = np.flatnonzero(np.diff(scored, prepend=False, append=False))
                runs, end = np.diff(ends, prepend=0), ends[-1]
                sizes = np.stack([runs, np.zeros_like(runs)], axis=1)
                sizes[0, 1], size = size, 0
                store.append(ids[:end], sizes, np.ones(len(runs), bool))
                counts["unknown"] += int((ids == tokenizer.unknown_id).sum())
            writer.mark(len(runs))
        advance()
    return counts


class ScoredRows:
    """One side of each record: `store` is the `texts` or the `pairs` of `records`."""

    def __init__(self, records: Records, store: TokenStore) -> None:
        self._firsts, self._store = records.documents, store
        starts = store.offsets[self._firsts]
        self.lengths = np.diff(starts)
        self.prompts = store.offsets[self._firsts[:-1] + 1] - starts[:-1]  # before the first reply

    def __getitem__(self, index: int) -> Scored:
        borders = self._store.offsets[self._firsts[index] : self._firsts[index + 1] + 1]
        scored = np.repeat(np.arange(len(borders) - 1) % 2 == 1, np.diff(borders))
        return self._store.read(int(borders[0]), int(borders[-1])), scored
