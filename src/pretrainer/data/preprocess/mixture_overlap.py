"""Finds records that one corpus of a mixture holds out while another trains on a duplicate."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.store.cache import cached

DIGESTS_PER_BATCH = 2**22


def find_overlaps(corpora: Sequence[PreparedCorpus]) -> list[frozenset[int]]:
    """Return, for each corpus, the digests of its held-out records that any corpus trains on.

    Corpora of different sizes hold out different shares, so duplicates can land in different
    splits.
    """

    def build(folder: Path) -> None:
        held_out = np.unique(np.concatenate([part.held_out.digests for part in corpora]))
        trained = np.zeros(len(held_out), bool)
        for digests in (part.main.digests for part in corpora):
            for start in range(0, len(digests), DIGESTS_PER_BATCH):
                batch = digests[start : start + DIGESTS_PER_BATCH]
                positions = np.searchsorted(held_out, batch).clip(max=len(held_out) - 1)
                trained[positions[held_out[positions] == batch]] = True
        overlaps = [
            np.intersect1d(part.held_out.digests, held_out[trained]).tolist() for part in corpora
        ]
        (folder / "digests.json").write_text(json.dumps(overlaps))

    def read(folder: Path) -> list[frozenset[int]]:
        return list(map(frozenset, json.loads((folder / "digests.json").read_bytes())))

    if len(corpora) < 2 or not any(len(part.held_out.digests) for part in corpora):
        return [frozenset()] * len(corpora)
    key = value_digest(
        [[part.corpus_files.digest, part.summary()["fingerprint"]] for part in corpora]
    )
    return cached("overlaps", key, "comparing the corpora", build, read)
