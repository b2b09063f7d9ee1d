"""Builds a vocabulary by counting the characters or the words of a corpus."""

from collections import Counter
from collections.abc import Sequence

from pretrainer.core.console import Progress
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.summary import empty_corpus_error
from pretrainer.data.readers.documents import DocumentReader

# The reserved tokens of BERT's vocabularies.
RESERVED = ["[PAD]", *(f"[unused{n}]" for n in range(1, 100)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def count_vocabulary(corpora: Sequence[CorpusFiles], kind: str, min_count: int) -> list[str]:
    """Return the reserved tokens, and then the corpus's tokens from most to least frequent."""
    counts = Counter[str]()
    for corpus_files in corpora:
        reader = DocumentReader(corpus_files)
        with Progress("Counting", corpus_files.size) as progress:
            for text in reader:
                for line in text.replace("\r", "\n").split("\n"):
                    counts.update(line.strip() if kind == "char" else line.strip().split(" "))
                progress.update(reader.position)
        if not reader.num_records:
            raise empty_corpus_error(corpus_files, reader)
    # In a vocabulary file, whitespace ends a token, unless the token is one whitespace character.
    tokens = (
        token
        for token, count in counts.most_common()
        if count >= min_count and (len(token) == 1 or token.split() == [token])
    )
    return list(dict.fromkeys([*RESERVED, *tokens]))
