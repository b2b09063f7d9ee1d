"""Records that one corpus of a mixture holds out, while another trains on a copy."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.store.cache import cached

AT_ONCE = 2**22  # digests


def trained_elsewhere(corpora: Sequence[PreparedCorpus]) -> list[frozenset[int]]:
    """Return, for each corpus, the digests of its held-out records that some corpus trains on.

    Corpora of different sizes hold out different shares, so a copy may fall on either side.
    """

    def build(folder: Path) -> None:
        held_out = np.unique(np.concatenate([part.held_out.digests for part in corpora]))
        trained = np.zeros(len(held_out), bool)
        for digests in (part.main.digests for part in corpora):
            for start in range(0, len(digests), AT_ONCE):
                some = digests[start : start + AT_ONCE]
                places = np.searchsorted(held_out, some).clip(max=len(held_out) - 1)
                trained[places[held_out[places] == some]] = True
        found = [np.intersect1d(x.held_out.digests, held_out[trained]).tolist() for x in corpora]
        (folder / "digests.json").write_text(json.dumps(found))

    def read(folder: Path) -> list[frozenset[int]]:
        return list(map(frozenset, json.loads((folder / "digests.json").read_bytes())))

    if len(corpora) < 2 or not any(len(part.held_out.digests) for part in corpora):
        return [frozenset()] * len(corpora)
    key = value_digest([[x.located.digest, x.summary()["fingerprint"]] for x in corpora])
    return cached("overlaps", key, "comparing the corpora", build, read)
