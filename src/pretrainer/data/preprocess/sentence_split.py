"""Splitting documents into sentences, in scripts like English and like Chinese.

These few rules are our own because a run's data must not change when a library is upgraded.
"""

import re
from collections.abc import Iterator

_CLOSERS = "\"'”’»)\\]」』）》】"
_END = re.compile(
    r"[。！？]+[”’」』）》】]*|(?<=[\u3400-\u9fff])[!?]+"
    # Trying from every dot of a long row of them would take quadratic time.
    rf"|[.!?…](?<![.!?…]{{9}})[.!?…]*+[{_CLOSERS}]*+(?=\s++[\"'“‘«(\[¿¡]*+(\w))"
)
_ABBREVIATION = re.compile(
    r"(?<![\w’'])(?:[^\W\dI]|(?:\w\.)+\w|Mrs?|Ms|Dr|Prof|St|Mt|Sr|Jr|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Gov"
    r"|Sen|Messrs|Mme|Mlle|vs|cf|viz|al|pp)$"
)
_BEFORE_NUMBER = re.compile(
    r"\b(?:nos?|fig|vol|ch|art|sec|eq|jan|feb|aug|sept?|oct|nov|dec)$", re.I
)
_WIDE = re.compile("[\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
# Text wrapped at a margin: a long line that stops at a word, before one in lower case.
_WRAP = re.compile(r"\n(?<=[^\n]{40}[a-z,;]\n)(?=[a-z])")


def _ends_here(line: str, end: re.Match[str]) -> bool:
    following = end[1]
    if following is None:
        return True
    if following.islower():
        return False
    before = line[max(0, end.start() - 12) : end.start()]
    if end[0] != ".":
        return True
    numbered = following.isdigit() and _BEFORE_NUMBER.search(before)
    listed = end.start() < 4 and before.isdigit()  # "1. Preheat the oven."
    return not (numbered or listed or _ABBREVIATION.search(before))


def split_sentences(document: str) -> Iterator[str]:
    """Yield the sentences without the space around them. The end of a line also ends one."""
    if re.search(r"[a-z]\. [A-Z]", document):
        document = _WRAP.sub(" ", document)
    for line in document.split("\n"):
        start = 0
        for end in _END.finditer(line):
            if _ends_here(line, end):
                yield line[start : end.end()].strip()
                start = end.end()
        if rest := line[start:].strip():
            yield rest


def spaced(sentence: str) -> str:
    """Give a sentence the space that it has in running text, so that it fits in any order."""
    return sentence if _WIDE.match(sentence) else f" {sentence}"
