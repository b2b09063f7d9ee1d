"""Finds e-mail addresses."""

import re
from collections.abc import Iterator

from pretrainer.curation.filters.masking.finding import Finding

STAND_IN = "email@example.com"
MAX_NAME_CHARS = 64

_LETTER = "A-Za-z0-9À-ÖØ-öø-ɏ"
_AT_DOMAIN = re.compile(
    r"(?:@|%40|\[(?i:at)\] ?|\((?i:at)\) ?)"
    rf"((?:[{_LETTER}][{_LETTER}-]{{0,62}}+(?:\.|\[dot\]|\(dot\))){{1,8}}[A-Za-z]{{2,24}})"
)
# This is matched on the reversed text before the `@`.
_REVERSED_NAME = re.compile(rf"[{_LETTER}_](?:(?:[{_LETTER}_%+-]|[.'](?![.']))*[{_LETTER}_])?")
# Extraction may have joined the next word to the address, as in `a@b.comPhone`.
_BEFORE_JOINED_WORD = re.compile(r".*\.(?:com|org|net|edu|gov|[a-z]{2})(?=\.?[A-Z][a-z])")
_USUAL_ENDING = re.compile(r"com|org|net|edu|gov|mil|info|biz|[a-z]{2}")
# `logo@large.png` is a file, `getty@tty1.service` a unit, and `inputs@layer.weight` a matmul.
_OTHER_ENDING = re.compile(
    r"png|jpe?g|gif|svg|webp|avif|ico|css|[jt]sx?|json|html?|php|xml|txt|pdf|zip|gz|tgz|tar|ya?ml"
    r"|service|socket|target|timer|weights?|bias|data|values?|real|imag|grad|mat|matrix|mt|mh"
)
_URL_LOGIN = re.compile(r"://(?:[^\s/]*:)?\Z")
_CODE_AFTER = re.compile(r"[(\[]|_[a-z0-9]")
_REMOTE_PATH = re.compile(r":(?:[~/]|[\w.-]+/)")  # as in `scp me@host.org:/tmp`


def _is_address(name: str, domain: str, after: str) -> bool:
    """Tell an address from code, file names and logins."""
    host, *_, ending = re.split(r"\.|.dot[])]", domain.lower())
    if name in ("git", "hg", "svn") or host in ("self", "cls", "np", "torch"):
        return False
    if _REMOTE_PATH.match(after):
        return False
    if _OTHER_ENDING.fullmatch(ending):
        return ending == "mt" and len(host) > 2  # Malta, unless it is a transposed matrix
    if _USUAL_ENDING.fullmatch(ending):
        return len(ending) > 2 or not _CODE_AFTER.match(after)
    is_code = _CODE_AFTER.match(after) or len(name) < 2 or len(host) < 3
    return not is_code and not host[0].isdigit()


def find_emails(text: str) -> Iterator[Finding]:
    for match in _AT_DOMAIN.finditer(text):
        name_end = match.start()
        if match[0][0] in "[(" and text[name_end - 1 : name_end] == " ":
            name_end -= 1
        name = _REVERSED_NAME.match(text[max(0, name_end - MAX_NAME_CHARS) : name_end][::-1])
        if not name:
            continue
        start = name_end - name.end()
        before = text[max(0, start - MAX_NAME_CHARS) : start]
        if before.endswith("\\") and text[start] in "nrt":  # an escape in a string literal
            start += 1
        if start == name_end or _URL_LOGIN.search(before):
            continue
        joined = _BEFORE_JOINED_WORD.match(match[1])
        domain = joined[0] if joined else match[1]
        end = match.start(1) + len(domain)
        if _is_address(text[start:name_end], domain, text[end : end + MAX_NAME_CHARS]):
            yield Finding(start, end, "email", STAND_IN)
