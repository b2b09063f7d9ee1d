"""The files in the output folder of `curate`. Of these, only the kept documents are data."""

import posixpath
from collections.abc import Callable, Collection
from functools import cache
from typing import Literal

from pretrainer.core.console import pluralize
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, parse_versioned
from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, extension_of, is_markup_or_code

KEPT = "kept"
REMOVED = "removed"
REPORT = "report.html"
FILE_LIST = "files.jsonl"
CLASSIFIER = "classifier"  # a trained one; it has the same name while it is in the work folder
WORK = ".work"
MANIFEST = "curation.json"
FORMAT, VERSION = "curation", 1  # of the manifest, which has `finished` and `kept_files`

_DOCUMENT_EXTENSIONS = (".pdf", ".docx", ".warc", ".wet")
# "kept" is data, "output" is any other file that `curate` wrote, and "foreign" is the user's.
Role = Literal["kept", "output", "foreign"]


def needs_curate(name: str) -> bool:
    """Return whether `curate` reads this kind of file in a folder, while `train` does not."""
    extension = extension_of(name)
    if extension in FORMAT_BY_EXTENSION:
        return False
    return extension in _DOCUMENT_EXTENSIONS or is_markup_or_code(name)


def curate_advice(path: str) -> str:
    return (
        "To train on code, HTML, PDF, Word or WARC files, first extract their text with "
        f"`pretrainer curate data.train={path} out=DIR`."
    )


def _is_kept_file(name: str) -> bool:
    return name.endswith(".parquet") and not name.startswith(".")


class CuratedFolders:
    """Finds the curated folders at or below one root folder, on a disk or an object store.

    Paths are relative to the root, which is called `name`. `names_in` lists a folder, and `read`
    returns a file's bytes.
    """

    def __init__(
        self, name: str, names_in: Callable[[str], Collection[str]], read: Callable[[str], bytes]
    ) -> None:
        self._name, self._names_in, self._read = name, names_in, read
        self._enclosing = cache(self._find_enclosing)

    def role(self, path: str) -> Role | None:
        """Return what a file is to the curated folder that holds it, or None if there is none."""
        folder = self._enclosing(path.rpartition("/")[0])
        if folder is None:
            return None
        first, *rest = path.removeprefix(folder).lstrip("/").split("/")
        if first == KEPT and len(rest) == 1 and _is_kept_file(rest[0]):
            return "kept"
        return "output" if first in (REMOVED, REPORT, FILE_LIST, WORK, MANIFEST) else "foreign"

    def _find_enclosing(self, folder: str) -> str | None:
        # The innermost one counts, since a second curation may lie in the folder of the first.
        if self.check(folder):
            return folder
        return self._enclosing(folder.rpartition("/")[0]) if folder else None

    def check(self, folder: str) -> bool:
        """Return whether `curate` wrote a folder. Raise an error if its output is not whole."""
        names = self._names_in(folder)
        where = posixpath.join(self._name, folder).rstrip("/")
        again = "Run the same `pretrainer curate` command again"
        if MANIFEST not in names:
            if all(name in names for name in (KEPT, REMOVED, FILE_LIST)):
                raise UserError(
                    f"{where} was written by `pretrainer curate`, but its {MANIFEST} is missing. "
                    f"Restore that file, or name {where}/{KEPT}."
                )
            return False
        content = self._read(posixpath.join(folder, MANIFEST))
        try:
            manifest = parse_versioned(content, f"{where}/{MANIFEST}", FORMAT, VERSION)
        except DamagedFile as damage:
            if KEPT in names and REMOVED in names:
                raise DamagedFile(f"{damage} Restore it, or curate the corpus again.") from None
            return False  # the user's own file of that name
        if not manifest.get("finished"):
            raise UserError(
                f"{where} holds a curation that has not finished. {again} to finish it."
            )
        expected = manifest.get("kept_files")
        kept = self._names_in(posixpath.join(folder, KEPT)) if KEPT in names else ()
        if (found := sum(map(_is_kept_file, kept))) != expected:
            raise UserError(
                f"{where}/{KEPT} has {pluralize(found, 'Parquet file')}, but `pretrainer curate` "
                f"wrote {expected}. Copy the folder whole, or curate the corpus again."
            )
        if not folder and (not found or manifest.get("result", {}).get("kept") == 0):
            raise UserError(f"`pretrainer curate` kept no document in {where}. See its {REPORT}.")
        return True
