"""Checks that the fields which a reader does not use hold only metadata."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pretrainer.data.config import Corpus
from pretrainer.data.io.columns import ignored_fields, normalize_name
from pretrainer.data.io.record_filter import unused_field_error

SAMPLE_VALUES = 400  # the values per field that are sampled to decide whether it holds text
MIN_DISTINCT_TEXTS = 3
NEGATIVES = re.compile(
    r"(hard_?)?neg(ative)?s?(_?(texts?|captions?|passages?|ctxs?|contexts?|docs?|documents?))?(_?\d+)?"
)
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
    """Raises an error if an unused field of the training data holds negatives or more text.

    A text field is recognized by its name or by its values. If the user has named the text field,
    other texts are assumed to be left out on purpose.
    """

    def __init__(
        self, corpus: Corpus, names: Iterable[str], used: Collection[str], pair_key: str = ""
    ) -> None:
        """`pair_key` is the key of `data`, if any, with which the user could read a second text."""
        self._pair_key = pair_key
        self._num_values = Counter[str]()
        self._distinct_texts: dict[str, set[str]] = defaultdict(set)
        self._watched: dict[str, str] = {}  # the suspected content of each field to check
        if corpus.version == 1 or corpus.split in ("validation", "test"):
            return
        ignored = {"", *ignored_fields(corpus)}
        user_named_fields = corpus.text_field != "auto" or corpus.pair_field != "auto"
        for name in names:
            if name in used or (normalized := normalize_name(name)) in ignored:
                continue
            if NEGATIVES.fullmatch(normalized) or _REJECTED.fullmatch(normalized):
                self._watched[name] = "negatives"
            elif not user_named_fields and _TEXTS.fullmatch(normalized):
                self._watched[name] = "text"
            elif not (user_named_fields or corpus.columns or _METADATA.search(normalized)):
                self._watched[name] = "unknown"

    def check(self, record: Mapping[str, Any], place: str) -> None:
        for name in self._watched:
            self._check_value(name, record.get(name), place)

    def _check_value(self, name: str, value: Any, place: str) -> None:
        suspected = self._watched[name]
        if (suspected == "unknown" and self._num_values[name] >= SAMPLE_VALUES) or _is_blank(value):
            return
        if suspected == "unknown":
            self._num_values[name] += 1
            if _is_prose(value):
                self._distinct_texts[name].add(str(value)[:200])
            if len(self._distinct_texts[name]) < max(
                MIN_DISTINCT_TEXTS, self._num_values[name] / 2
            ):
                return
        elif isinstance(value, int | float) or re.fullmatch(r"[-+.,\d]+", str(value)[:40]):
            return  # a count or a score, despite its name
        if suspected == "negatives":
            raise unused_field_error(
                place, name, "holds negatives, which this objective cannot use"
            )
        fix = "Join it to the text beforehand"
        if self._pair_key:
            fix = f"Read it with 'data.{self._pair_key}={name.strip()}'"
        raise unused_field_error(place, name, "holds text that would be left out", fix)
