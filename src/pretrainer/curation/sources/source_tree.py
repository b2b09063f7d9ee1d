"""Finds the source trees below a folder, and the parts of them that are not source."""

import posixpath
from functools import cache

from pretrainer.core.errors import UserError
from pretrainer.curation.sources.gitignore import GitIgnore
from pretrainer.data.discovery.ignored_files import TOOL_FOLDERS
from pretrainer.data.discovery.listing import Folder

_PROJECT_MARKERS = frozenset(
    [
        ".git",
        ".hg",
        "pyproject.toml",
        "setup.py",
        "package.json",
        "Cargo.toml",
        "go.mod",
        "pom.xml",
        "build.gradle",
        "build.gradle.kts",
        "CMakeLists.txt",
        "Makefile",
        "meson.build",
        "Gemfile",
        "composer.json",
    ]
)
_GENERATED_MARKERS = frozenset(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))


class SourceTree:
    """Answers questions about the paths below one root folder, on a disk or an object store."""

    def __init__(self, folder: Folder) -> None:
        self._name, self._names_in, self._read = folder
        self._ignore_files = cache(self._find_ignore_files)
        self.skipped_ancestor = cache(self._find_skipped_ancestor)
        self.is_project = cache(self._is_project)

    def _find_ignore_files(self, folder: str) -> list[tuple[int, GitIgnore]]:
        """Return the `.gitignore` files that apply in a folder, innermost first, with depths."""
        names = self._names_in(folder)
        is_top = not folder or ".git" in names
        outer = [] if is_top else self._ignore_files(posixpath.dirname(folder))
        if ".gitignore" not in names:
            return outer
        path = posixpath.join(folder, ".gitignore")
        try:
            return [(path.count("/"), GitIgnore(self._read(path))), *outer]
        except (FileNotFoundError, IsADirectoryError):
            return outer
        except PermissionError as error:
            raise UserError(f"Cannot read {self._name}/{path}: {error}. Check the file.") from None

    def git_ignores(self, path: str, is_folder: bool) -> bool:
        names = path.split("/")
        for depth, patterns in self._ignore_files(path.rpartition("/")[0]):
            if (answer := patterns.ignores(names[depth:], is_folder)) is not None:
                return answer
        return False

    def _find_skipped_ancestor(self, folder: str) -> str | None:
        """Return the outermost folder that is not read, among `folder` and its parents."""
        if not folder:
            return None
        if skipped := self.skipped_ancestor(posixpath.dirname(folder)):
            return skipped
        return folder if self.reason_to_skip(folder) else None

    def reason_to_skip(self, folder: str) -> str | None:
        """Return why a folder is not entered, whatever its parents are."""
        name = posixpath.basename(folder)
        if name.startswith("."):
            return "hidden"
        if self.git_ignores(folder, True):
            return "in .gitignore"
        if name in TOOL_FOLDERS or not _GENERATED_MARKERS.isdisjoint(self._names_in(folder)):
            return "made by a tool"
        return None

    def _is_project(self, folder: str) -> bool:
        """Return whether a folder is in a source tree."""
        if not _PROJECT_MARKERS.isdisjoint(self._names_in(folder)):
            return True
        return bool(folder) and self.is_project(posixpath.dirname(folder))
