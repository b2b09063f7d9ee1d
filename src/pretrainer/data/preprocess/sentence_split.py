"""Splits documents into sentences, for scripts like English and scripts like Chinese.

The rules are implemented here so that upgrading a library never changes a run's data.
"""

import re
from collections.abc import Iterator

_CLOSERS = "\"'”’»)\\]」』）》】"
_END = re.compile(
    r"[。！？]+[”’」』）》】]*|(?<=[\u3400-\u9fff])[!?]+"
    # The lookbehind avoids quadratic time on a long row of dots.
    rf"|[.!?…](?<![.!?…]{{9}})[.!?…]*+[{_CLOSERS}]*+(?=\s++[\"'“‘«(\[¿¡]*+(\w))"
)
_ABBREVIATION = re.compile(
    r"(?<![\w’'])(?:[^\W\dI]|(?:\w\.)+\w|Mrs?|Ms|Dr|Prof|St|Mt|Sr|Jr|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Gov"
    r"|Sen|Messrs|Mme|Mlle|vs|cf|viz|al|pp)$"
)
_BEFORE_NUMBER = re.compile(
    r"\b(?:nos?|fig|vol|ch|art|sec|eq|jan|feb|aug|sept?|oct|nov|dec)$", re.I
)
_CJK = re.compile("[\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
# A hard-wrapped line break: a long line that ends mid-sentence, followed by lower case.
_WRAP = re.compile(r"\n(?<=[^\n]{40}[a-z,;]\n)(?=[a-z])")


def _is_sentence_end(line: str, end: re.Match[str]) -> bool:
    """Return whether matched punctuation ends a sentence, and not an abbreviation or a number."""
    following = end[1]
    if following is None:
        return True
    if following.islower():
        return False
    before = line[max(0, end.start() - 12) : end.start()]
    if end[0] != ".":
        return True
    numbered = following.isdigit() and _BEFORE_NUMBER.search(before)
    parse_list = end.start() < 4 and before.isdigit()  # "1. Preheat the oven."
    return not (numbered or parse_list or _ABBREVIATION.search(before))


def split_sentences(document: str) -> Iterator[str]:
    """Yield the sentences without surrounding whitespace. A line break also ends a sentence."""
    if re.search(r"[a-z]\. [A-Z]", document):
        document = _WRAP.sub(" ", document)
    for line in document.split("\n"):
        start = 0
        for end in _END.finditer(line):
            if _is_sentence_end(line, end):
                yield line[start : end.end()].strip()
                start = end.end()
        if rest := line[start:].strip():
            yield rest


def with_leading_space(sentence: str) -> str:
    """Prefix a non-CJK sentence with a space, so that it can follow any other sentence."""
    return sentence if _CJK.match(sentence) else f" {sentence}"
