"""Finds the files that hold a corpus which was passed as a Python object."""

from pretrainer.core.errors import UserError
from pretrainer.core.objects import object_folder
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, File


class _ObjectFile(File):
    """A file of a stored object."""

    def require_unchanged(self) -> None:
        """Do nothing. The content is fixed, but the file's times change as runs link to it."""


def locate_object(corpus: Corpus, key: str) -> CorpusFiles:
    """Return the files of the requested split. An object without splits serves every split."""
    try:
        folder = object_folder(corpus.path)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    paths = sorted(folder.glob("train*"))
    validation = sorted(folder.glob("validation*"))
    name = corpus.path
    corpus_files = CorpusFiles(corpus, [])
    if validation and corpus.split == "validation":
        paths = validation
        name = f"{name} (validation split)"
    elif validation:
        corpus_files.other_splits["validation"] = [name]
    if not paths:
        raise UserError(f"{key}: {name} is not data. Pass a dataset, a DataFrame or a list.")
    for number, path in enumerate(paths, 1):
        shown = f"{name} (part {number})" if len(paths) > 1 else name
        file_format = FORMAT_BY_EXTENSION[path.suffix]
        corpus_files.files.append(_ObjectFile(path, shown, file_format, corpus.version))
    return corpus_files
