"""The check that a field which a reader has no use for is only metadata."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.io.columns import field_name, ignored_fields

SAMPLE_VALUES = 400  # of each field, by which it is judged to be text
MIN_DISTINCT_TEXTS = 3
_NEGATIVES = re.compile(r"(hard_?)?neg(ative)?s?(_?(\d+|texts?|captions?|passages?|ctxs?|docs?))?")
_REJECTED = re.compile(r"rejected(_\w+)?")
_TEXTS = re.compile(
    r"instruction|context|passage|paragraph|positives?|pos|system(_prompt)?|history|premise|story"
    r"|(text|sentence|sent|question|caption|target|reference|ref)_?(\d|[bc])"
)
# Names of metadata, and of other forms of a text, such as MNLI's sentence1_parse.
_METADATA = re.compile(
    r"(^|_)(u?u?id|url|uri|link|date|time|timestamp|created|updated|source|origin|author|user"
    r"|username|annotator|speaker|name|licen[cs]e|copyright|file|filename|path|note|remark|meta"
    r"|metadata|label|category|topic|genre|domain|tag|keyword|lang|language|location|address"
    r"|publisher|raw|orig|original|normali[sz]ed|clean|cleaned|parse|token|tokenized|lemma"
    r"|other|unnamed:|title|headline|subject|comment|explanation|rationale|reason)s?\d*(_|$)"
)
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{4}")  # Thai, Japanese, Chinese
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}")


def left_out(place: str, name: str, why: str, fix: str = "") -> UserError:
    """Return the refusal of a field that would change what is learnt if it were read."""
    return UserError(
        f"{place}: the field {name.strip()!r} {why}. {f'{fix}, or set' if fix else 'Set'} "
        f"'data.ignore_fields=[{name.strip()}]' to train without it."
    )


def _is_prose(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, str):
        return False
    start = value[:200]
    return len(_WORD.findall(start)) >= 3 or bool(_UNSPACED.search(start))


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


class UnusedFields:
    """Refuses training data that has negatives or a further text in a field that is not read.

    A text is known by its field's name or by its values. If the user has named
    the text's field, then the other texts are left out on purpose.
    """

    def __init__(
        self, corpus: Corpus, names: Iterable[str], used: Collection[str], free_key: str = ""
    ) -> None:
        """`free_key` is the key of `data` that could name a further text."""
        self._free_key = free_key
        self._values = Counter[str]()
        self._texts: dict[str, set[str]] = defaultdict(set)
        self._watched: dict[str, str] = {}
        if corpus.version == 1 or corpus.split in ("validation", "test"):
            return
        ignored = {"", *ignored_fields(corpus)}
        chosen = corpus.text_field != "auto" or corpus.pair_field != "auto"
        for name in names:
            if name in used or (plain := field_name(name)) in ignored:
                continue
            if _NEGATIVES.fullmatch(plain) or _REJECTED.fullmatch(plain):
                self._watched[name] = "negatives"
            elif not chosen and _TEXTS.fullmatch(plain):
                self._watched[name] = "text"
            elif not (chosen or corpus.columns or _METADATA.search(plain)):
                self._watched[name] = "unknown"

    def check(self, record: Mapping[str, Any], place: str) -> None:
        for name in self._watched:
            self._check_value(name, record.get(name), place)

    def _check_value(self, name: str, value: Any, place: str) -> None:
        kind = self._watched[name]
        if (kind == "unknown" and self._values[name] >= SAMPLE_VALUES) or _is_blank(value):
            return
        if kind == "unknown":
            self._values[name] += 1
            if _is_prose(value):
                self._texts[name].add(str(value)[:200])
            if len(self._texts[name]) < max(MIN_DISTINCT_TEXTS, self._values[name] / 2):
                return
        elif isinstance(value, int | float) or re.fullmatch(r"[-+.,\d]+", str(value)[:40]):
            return  # a count or a score under such a name
        if kind == "negatives":
            raise left_out(place, name, "holds negatives, which this objective cannot use")
        fix = "Join it to the text beforehand"
        if self._free_key:
            fix = f"Read it with 'data.{self._free_key}={name.strip()}'"
        raise left_out(place, name, "holds text that would be left out", fix)
