"""The stage that removes documents which overlap the evaluation files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np

from pretrainer.core import storage
from pretrainer.core.console import notice, pluralize, warn
from pretrainer.core.errors import UserError
from pretrainer.curation.document import Document, Stage
from pretrainer.curation.filters.decontamination.index import encode_index, open_index
from pretrainer.curation.filters.decontamination.ngrams import NgramCollector, require_few_enough
from pretrainer.curation.filters.decontamination.passages import PassageReader
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.locate import locate, with_split
from pretrainer.data.io.formats import File
from pretrainer.engine import task_files

KEY = "curate.decontaminate"


def _find_files(corpus: Corpus) -> CorpusFiles:
    """List an entry's files. By default, that is all of them, or a Hub dataset's test split."""
    if corpus.split is None:
        [corpus] = with_split([corpus.replace(split="test")], "all")
    # This layout adds CoNLL files to the formats that a folder is searched for.
    return locate(corpus, KEY, "tags" if corpus.split == "all" else "documents")


def _read_file(source: CorpusFiles, file: File, places: list[str]) -> np.ndarray:
    reader = PassageReader(source)
    try:
        ngrams = NgramCollector(places).collect(reader.passages(file))
    except UserError as error:
        if " data." not in str(error):
            raise
        raise UserError(
            f"{error} For an evaluation file, such a key goes into its entry, as in "
            f"'{KEY}=[{{path: {source.corpus.path}, KEY: VALUE}}]'."
        ) from None
    if skipped := reader.skips.skipped.total():
        warn(f"{KEY}: skipped {pluralize(skipped, 'broken record')} of {file.name}.")
    return ngrams


def _read_entry(corpus: Corpus, places: list[str]) -> np.ndarray:
    source = _find_files(corpus)
    parts, count = [], 0
    for file in source.files:
        parts.append(_read_file(source, file, places))
        count += len(parts[-1])
        require_few_enough(count)
    if not count:
        raise UserError(
            f"{KEY}: {corpus.path} has nothing to match. An item needs at least five words that "
            "are no stock phrase. Name the file that holds the questions or texts."
        )
    for file, part in zip(source.files, parts, strict=True):
        if not len(part):
            warn(f"{KEY}: {file.name} has nothing to match.")
    notice(f"{corpus.path}: {pluralize(count, 'n-gram')} from {pluralize(len(parts), 'file')}")
    return np.concatenate(parts)


class Decontamination(Stage):
    """Removes each document that has an n-gram of an evaluation item."""

    title = "Decontamination"
    rules = MappingProxyType({"contaminated": "It has a passage of an evaluation item."})

    def __init__(self, corpora: Sequence[Corpus], work: Path) -> None:
        places: list[str] = []
        ngrams = np.concatenate([_read_entry(corpus, places) for corpus in corpora])
        require_few_enough(len(ngrams))
        content = encode_index(ngrams, places)
        self.fingerprint = hashlib.sha256(content).hexdigest()
        self._path = task_files.absolute(work / f"ngrams-{self.fingerprint[:32]}.safetensors")
        if storage.file_size(self._path) != len(content):
            task_files.write_bytes(self._path, content)

    def __call__(self, documents: Sequence[Document]) -> None:
        found = open_index(self._path).find([document.text for document in documents])
        for number, place in found.items():
            documents[number].remove("contaminated", f"It overlaps {place}")
