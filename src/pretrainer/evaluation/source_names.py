"""Short, distinct names for the corpora whose metrics are reported one by one."""

import os
import re
from collections import Counter
from collections.abc import Sequence

from pretrainer.core.console import one_line
from pretrainer.core.objects import is_reference
from pretrainer.core.secrets import without_secrets
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.record_filter import SPLIT_NAMES
from pretrainer.data.saved.corpus import SavedCorpus

# A file name of only these words, such as `train.txt` or `*.jsonl`, says nothing of its content.
_GENERIC_WORDS = {name for names in SPLIT_NAMES.values() for name in names}
_GENERIC_WORDS |= {"held", "out", "heldout", "holdout", "kept", "part", "shard", "of"}


def _components(path: str) -> list[str]:
    """Split a path or URL as it was written, leaving out credentials and the home folder."""
    if is_reference(path):
        return [path.rpartition("/")[2]]
    if "://" in path:
        location = re.split("[?#]", without_secrets(path))[0].rpartition("://")[2]
        path = location.removeprefix("REDACTED@")
    else:
        path = os.path.normpath(path).removeprefix(os.path.expanduser("~") + os.sep)
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..", "~")]
    return parts or ["data"]


def _is_generic(component: str) -> bool:
    stem = component.partition(".")[0].lower()
    return set(re.findall(r"[^\W\d_]+", stem)) <= _GENERIC_WORDS


def _candidates(files: CorpusFiles, shares_name: bool) -> list[str]:
    """Return the names that a corpus could have, from the shortest to the longest."""
    corpus = files.corpus
    if corpus.name and not shares_name:
        return [corpus.name]
    parts = _components(corpus.path)
    if isinstance(files, SavedCorpus) and corpus.path != files.saved.name:  # one of several parts
        parts = _components(files.saved.name) + _components(files.part.source)
    shortest = 1
    while shortest < len(parts) and _is_generic(parts[-shortest]):
        shortest += 1
    names = ["/".join(parts[-length:]) for length in range(shortest, len(parts) + 1)]
    if isinstance(files, SavedCorpus) and files.part.name:
        names.insert(0, files.part.name)
    prefix = f"{corpus.name}/" if corpus.name else ""
    return [one_line(prefix + name) for name in names]


def source_names(corpora: Sequence[CorpusFiles]) -> list[str]:
    """Name each corpus by its entry's `name`, or else by as little of its path as tells it apart.

    Entries with the same path, which differ in a key such as `split`, are numbered.
    """
    given = Counter(files.corpus.name for files in corpora)
    choices = [_candidates(files, given[files.corpus.name] > 1) for files in corpora]
    while True:
        clashing = [
            own
            for own in choices
            if len(own) > 1 and any(other[0] == own[0] and other != own for other in choices)
        ]
        if not clashing:
            break
        for own in clashing:
            del own[0]
    names: list[str] = []
    for files, (name, *_) in zip(corpora, choices, strict=True):
        candidate, number = name, 1
        while name != files.corpus.name and (candidate in names or candidate in given):
            number += 1
            candidate = f"{name}-{number}"
        names.append(candidate)
    return names
