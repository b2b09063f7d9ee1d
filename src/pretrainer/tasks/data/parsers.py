"""Maps each task layout to its parser."""

from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.tasks.data import classification, qa, retrieval, tagging
from pretrainer.tasks.data.reader import TaskReader

PARSERS = classification.PARSERS | qa.PARSERS | {"tags": tagging.PARSER}


def task_reader(corpus_files: CorpusFiles, layout: Layout, answered: bool = True) -> TaskReader:
    """Create the reader for a task layout. With `answered=False`, labels are not read."""
    if layout == "relevant":
        return retrieval.RetrievalReader(corpus_files, layout, retrieval.PARSER, answered)
    return TaskReader(corpus_files, layout, PARSERS[layout], answered)
