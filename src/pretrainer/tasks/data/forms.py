"""The reader for each layout of a task."""

from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.tasks.data import classification, qa, tagging
from pretrainer.tasks.data.reader import TaskReader

FORMS = classification.FORMS | qa.FORMS | {"tags": tagging.FORM}


def task_reader(located: CorpusFiles, layout: Layout, answered: bool = True) -> TaskReader:
    return TaskReader(located, layout, FORMS[layout], answered)
