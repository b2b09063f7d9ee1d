"""A vocabulary list from the counts of a corpus's characters or words."""

from collections import Counter
from collections.abc import Sequence

from pretrainer.core.console import Progress
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.summary import empty_corpus
from pretrainer.data.readers.documents import DocumentReader

# As in BERT's vocabularies.
RESERVED = ["[PAD]", *(f"[unused{n}]" for n in range(1, 100)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def counted_tokens(corpora: Sequence[CorpusFiles], kind: str, min_count: int) -> list[str]:
    """Return the reserved tokens and then the others, the commonest first."""
    counts = Counter[str]()
    for located in corpora:
        reader = DocumentReader(located)
        with Progress("Counting", located.size) as progress:
            for text in reader:
                for line in text.replace("\r", "\n").split("\n"):
                    counts.update(line.strip() if kind == "char" else line.strip().split(" "))
                progress.update(reader.position)
        if not reader.records:
            raise empty_corpus(located, reader)
    # A list's line ends its token at a blank, unless that is all there is.
    listed = (
        x for x, n in counts.most_common() if n >= min_count and (len(x) == 1 or x.split() == [x])
    )
    return list(dict.fromkeys([*RESERVED, *listed]))
