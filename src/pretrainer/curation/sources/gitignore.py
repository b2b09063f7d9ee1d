"""Matches paths against one `.gitignore` file, as git does.

A pattern here matches a path itself, and never the contents of a matching folder. `pathspec`
matches both, and so gives other results than git once a pattern negates a folder.
"""

import fnmatch
import re
from typing import NamedTuple

_TOKEN = re.compile(r"\\(.)|\[([!^]?+)(\]?+(?:\[:\w+:\]|[^\]])*+)\]|.", re.S)
_CLASSES = {
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:xdigit:]": "a-fA-F0-9",
    "[:space:]": " \t",
}


class _Pattern(NamedTuple):
    """One line of the file."""

    segments: list[re.Pattern[str] | None]  # None stands for `**`
    is_negated: bool
    only_folders: bool


def _as_fnmatch(token: re.Match[str]) -> str:
    if token[1]:
        return f"[{token[1]}]" if token[1] in "*?[" else token[1]
    if token[3] is None:
        return token[0]
    members = re.sub(r"\[:\w+:\]", lambda name: _CLASSES.get(name[0], ""), token[3])
    return f"[{'!' if token[2] else ''}{members}]"


def _compile(segment: str) -> re.Pattern[str] | None:
    if segment == "**":
        return None
    return re.compile(fnmatch.translate(_TOKEN.sub(_as_fnmatch, segment)))


def _parse(line: str) -> _Pattern | None:
    pattern = line.rstrip(" ")
    if pattern.endswith("\\") and pattern != line:
        pattern += " "
    if pattern.startswith("#"):
        return None
    is_negated, only_folders = pattern.startswith("!"), pattern.endswith("/")
    if not (pattern := pattern.removeprefix("!").removesuffix("/")):
        return None
    segments = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
    if segments[-1] == "**":
        segments.append("*")  # it matches what is inside a folder, but not the folder
    return _Pattern([_compile(segment) for segment in segments], is_negated, only_folders)


def _matches(segments: list[re.Pattern[str] | None], names: list[str]) -> bool:
    positions = {0}  # how many names the segments so far can have matched
    for segment in segments:
        if segment is None:
            positions = set(range(min(positions), len(names) + 1))
        else:
            positions = {x + 1 for x in positions if x < len(names) and segment.match(names[x])}
        if not positions:
            return False
    return len(names) in positions


class GitIgnore:
    """The patterns of one `.gitignore` file."""

    def __init__(self, content: bytes) -> None:
        lines = content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").split("\n")
        self._patterns = list(filter(None, map(_parse, reversed(lines))))
        last_segments = filter(None, (pattern.segments[-1] for pattern in self._patterns))
        # Most names match no pattern, which one regex can tell.
        self._any_name = re.compile("|".join(segment.pattern for segment in last_segments))

    def ignores(self, names: list[str], is_folder: bool) -> bool | None:
        """Return whether a path below the file's folder is ignored, or None if no line says."""
        if self._any_name.match(names[-1]):
            for pattern in self._patterns:
                if (is_folder or not pattern.only_folders) and _matches(pattern.segments, names):
                    return not pattern.is_negated
        return None
