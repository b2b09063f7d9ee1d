"""The common interface of corpora that need no tokenizing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.tokenization.processor import Processor


@dataclass
class TokenCorpus(CorpusFiles):
    """Takes the place of `CorpusFiles` for a corpus whose files hold token ids and no text."""

    # The validation data that comes with the corpus, which a run without `data.valid` uses.
    own_validation: list[CorpusFiles] = field(default_factory=list)
    may_hold_out: bool = True  # false if the held-out slice is an entry of its own

    def open(
        self, processor: Processor, layout: Layout, validation: Sequence[TokenizedDataset] = ()
    ) -> PreparedCorpus:
        """Map the tokens, after checking that they suit `processor` and `layout`.

        A corpus that can leave out the records of `validation` does so.
        """
        raise NotImplementedError

    def is_apart_from(self, training: CorpusFiles) -> bool:
        """Return whether this corpus's validation records are known not to be in `training`."""
        return False
