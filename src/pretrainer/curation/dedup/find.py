"""Finds the duplicates among all shards' documents.

Going through the documents in order, one is removed if it matches an earlier one that stays. Each
step runs one task per block of documents, and a task whose file exists is not done again:

1. `partition_keys` spreads the digests and the band keys over partitions, by their hash.
2. `pair_candidates` pairs the documents that share a key.
3. `request_signatures` and `send_signatures` bring the two signatures of each pair together.
4. `verify_pairs` compares them.
5. `choose_survivors` decides which documents stay, and `count_copies` sizes their groups.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.curation.dedup import matching
from pretrainer.curation.dedup.blocks import Block, make_blocks
from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.curation.dedup.sections import (
    Inbox,
    StepFiles,
    stored_offsets,
    task_file,
    write_sections,
)
from pretrainer.curation.dedup.signatures import VERSION, SignatureWriter
from pretrainer.curation.dedup.survivors import DUPLICATE, choose_survivors, count_copies
from pretrainer.engine.base import Engine
from pretrainer.engine.task_files import absolute

__all__ = ["DUPLICATE", "RULES", "VERSION", "Duplicates", "SignatureWriter", "find_duplicates"]

RULES = {
    "exact_duplicate": "An earlier document has the same text.",
    "near_duplicate": "An earlier document has nearly the same text.",
}
Step = Callable[..., Iterator[np.ndarray]]


@dataclass(frozen=True)
class Duplicates:
    """The result of `find_duplicates`. It is small, and is sent to the tasks that write output."""

    _entries: Inbox | None = None
    _block_size: int = 1

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the `DUPLICATE` entries of the documents `start` to `stop`, sorted by number."""
        parts = [np.empty(0, DUPLICATE)]
        if self._entries is not None:
            end = min(-(-stop // self._block_size), len(self._entries.spans))
            for index in range(start // self._block_size, end):
                entries = self._entries.read(index, DUPLICATE)
                parts.append(entries[(start <= entries["document"]) & (entries["document"] < stop)])
        return np.concatenate(parts)


def _run_task(step: Step, folder: Path, sections: int, task: tuple[Any, ...]) -> np.ndarray:
    path = task_file(folder, task[0].index)
    offsets = stored_offsets(path, sections)
    return write_sections(path, sections, step(*task)) if offsets is None else offsets


@dataclass(frozen=True)
class _Runner:
    """Runs steps on the engine, or in this process if there is only one block."""

    blocks: list[Block]
    folder: Path
    engine: Engine

    def map(
        self, function: Callable[[Any], np.ndarray], tasks: list[Any], title: str
    ) -> np.ndarray:
        if len(self.blocks) == 1:
            return np.stack([function(task) for task in tasks])
        return np.stack(list(self.engine.map(function, tasks, f"Duplicates: {title}")))

    def run(
        self, step: Step, title: str, sections: int, *inputs: Callable[[int], Inbox]
    ) -> StepFiles:
        """Run `step` for each block, with the inbox that each of `inputs` gives for its index."""
        folder = self.folder / step.__name__
        tasks = [(block, *(inbox(block.index) for inbox in inputs)) for block in self.blocks]
        return StepFiles(folder, self.map(partial(_run_task, step, folder, sections), tasks, title))

    def choose_survivors(self, matches: Inbox) -> StepFiles:
        folder = self.folder / choose_survivors.__name__
        function = partial(choose_survivors, folder)
        return StepFiles(folder, self.map(function, [(self.blocks, matches)], "choosing")[0])


def find_duplicates(
    signatures: Sequence[Path], counts: Sequence[int], keys: DedupKeys, work: Path, engine: Engine
) -> Duplicates:
    """Group the documents of all shards. `counts` has the number of documents in each shard.

    `work` is a folder for these inputs alone. What an interrupted call has left there is reused.
    """
    if keys.deduplicate == "none" or sum(counts) < 2:
        return Duplicates()
    # `keys` may be a whole config, with a user's functions that need not travel with each task.
    keys = DedupKeys(deduplicate=keys.deduplicate, duplicate_similarity=keys.duplicate_similarity)
    blocks = make_blocks(signatures, counts, keys)
    count, size = len(blocks), blocks[0].size
    name = f"v{VERSION}-{keys.deduplicate}-{keys.duplicate_similarity}-{size}"
    runner = _Runner(blocks, absolute(work) / name, engine)
    run = runner.run

    keyed = run(matching.partition_keys, "hashing", count)
    pairs = run(matching.pair_candidates, "grouping", count, keyed.inbox)
    requests = run(matching.request_signatures, "pairing", count + 1, pairs.inbox)
    replies = run(matching.send_signatures, "fetching", count, requests.inbox)
    matches = run(
        matching.verify_pairs, "comparing", 1, lambda _: requests.inbox(count), replies.inbox
    )
    removals = runner.choose_survivors(matches.inbox(0))
    entries = run(count_copies, "counting", 1, removals.inbox, lambda _: removals.inbox(count))
    return Duplicates(entries.inbox(0), size)
