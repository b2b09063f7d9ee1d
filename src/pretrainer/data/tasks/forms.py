"""The reader for each layout of a task."""

from pretrainer.data.config import Layout
from pretrainer.data.files import Located
from pretrainer.data.tasks import questions, sentences, tags
from pretrainer.data.tasks.reader import TaskReader

FORMS = sentences.FORMS | questions.FORMS | {"tags": tags.FORM}


def task_reader(located: Located, layout: Layout, answered: bool = True) -> TaskReader:
    return TaskReader(located, layout, FORMS[layout], answered)
