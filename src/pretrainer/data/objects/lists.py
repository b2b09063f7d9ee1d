"""Decides whether a Python list names corpora or is the data itself, without any network request.

Both mistakes are costly: a mistyped path must not be trained on as text, and text must not be sent
to a server as a URL. So a list counts as either only on clear evidence, and is otherwise refused.
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pretrainer.data.config import Corpus
from pretrainer.data.io.columns import USUAL_COLUMNS, normalize_name
from pretrainer.data.io.fields import TEXT_FIELDS
from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, extension_of
from pretrainer.media.config import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS

MAX_SHORT_LIST = 20  # nobody types more paths than this by hand
MAX_PATH_CHARS = 4096
_EXTENSIONS = {
    *FORMAT_BY_EXTENSION,
    *IMAGE_EXTENSIONS,
    *AUDIO_EXTENSIONS,
    *(".bin", ".npy", ".tar", ".tgz", ".zip", ".warc", ".wet", ".html", ".pdf", ".docx", ".conll"),
}
_DATA_FIELDS = {
    *TEXT_FIELDS,
    *(name for roles in USUAL_COLUMNS.values() for x in roles.values() for name in x.split()),
    *("messages", "conversations", "caption", "transcript", "transcription", "image", "audio"),
} - {"source", "src", "input"}  # these three may be a misnamed `path`
_URL = re.compile(r"(\w+::)*[a-z][\w+.-]*://")
_WEB_LINK = re.compile(r"https?://\S*")
_SEPARATOR = re.compile(r"[/\\]")
# Scripts that are written without spaces: Thai to Myanmar, Khmer, kana and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_SENTENCE_END = re.compile(r"[^./\\\s]\s?[.!?…。！？।؟]+[\"'”’」)]?\s*\Z")


def _may_be_path(text: str) -> bool:
    return 0 < len(text) <= MAX_PATH_CHARS and not re.search("[\0\n\r]", text)


def is_file_name(text: object) -> bool:
    """Return whether a value is a path object, or a string with a data file's extension."""
    if isinstance(text, str):
        ends_in_link = bool(re.search(r"\shttps?://\S*\Z", text))
        return _may_be_path(text) and extension_of(text) in _EXTENSIONS and not ends_in_link
    return isinstance(text, os.PathLike)


def _looks_like_path(text: str) -> bool:
    """Return whether a string is written like a path, a glob or a URL."""
    if not _may_be_path(text):
        return False
    has_space = len(text.split()) > 1
    if "://" in text:
        if not _URL.match(text):
            return False
        is_web_page = text.startswith("http") and has_space
        return not is_web_page or (is_file_name(text) and not _is_prose(text.rpartition(".")[0]))
    has_separator = bool(re.search(r"[/\\*]", text)) and not _is_prose(text)
    return is_file_name(text) or (has_separator and not has_space)


def _exists(text: str) -> bool:
    """Return whether a string names something on this machine, as a path, a glob or a prefix."""
    if not _may_be_path(text) or "://" in text:
        return False
    path = os.path.expanduser(text)
    if os.path.lexists(path) or os.path.lexists(f"{path}.idx"):  # Megatron's files have a prefix
        return True
    is_pattern = glob.has_magic(path) and not _is_prose(text)
    return is_pattern and next(glob.iglob(path, recursive=True), None) is not None


def _count_words(text: str) -> float:
    start = text[:200]
    return len(start.split()) + len(_UNSPACED.findall(start)) / 3


def _is_prose(text: str) -> bool:
    """Return whether a string is several lines, a sentence, or longer than a folder's name is."""
    if "\n" in text.strip() or len(text) > MAX_PATH_CHARS:
        return True
    words = _count_words(text)
    min_words = 20 if _SEPARATOR.search(text) else 8
    return words >= min_words or (words >= 2 and bool(_SENTENCE_END.search(text[-40:])))


def _is_text(text: str, list_length: int) -> bool:
    """Return whether a string reads as text. The longer its list, the fewer words it needs."""
    if _looks_like_path(text):
        return False
    text = _WEB_LINK.sub("link", text)  # its slashes are no sign of a path
    if _is_prose(text):
        return True
    min_words = 2 if list_length > MAX_SHORT_LIST else 4
    is_phrase = _count_words(text) >= min_words and not _SEPARATOR.search(text)
    return list_length >= 4 and is_phrase and not _exists(text)


def classify_strings(items: Sequence[str]) -> Literal["paths", "texts", "unclear"]:
    """Say whether strings are paths or texts.

    They are paths if each is written like one or exists. They are texts if most are prose, or in a
    long list at least phrases. A short list of texts must not include a path.
    """
    if all(_looks_like_path(item) or _exists(item) for item in items):
        return "paths"
    sample = items[:: max(1, len(items) // 1000)]
    sample = [item for item in sample if item.strip()]
    if len(items) <= MAX_SHORT_LIST and any(_looks_like_path(x) or _exists(x) for x in sample):
        return "unclear"
    text_count = sum(_is_text(item, len(items)) for item in sample)
    return "texts" if 2 * text_count > len(sample) else "unclear"


def is_entry(item: Mapping[Any, Any], list_length: int) -> bool:
    """Return whether a mapping describes a corpus, perhaps with a wrong key, and is no record."""
    # Records often have a `name` too, so only beside a path is it taken for the corpus's.
    known = Corpus.model_fields.keys() - (set() if "path" in item else {"name"})
    unknown = [key for key in item if key not in known]
    if not unknown:
        return True
    if list_length > MAX_SHORT_LIST or any(normalize_name(key) in _DATA_FIELDS for key in unknown):
        return False
    values = (os.fspath(x) if isinstance(x, os.PathLike) else x for x in map(item.get, unknown))
    return "path" in item or all(
        isinstance(value, str) and (_looks_like_path(value) or _exists(value)) for value in values
    )
