"""Finds public IP addresses. Private, loopback and reserved ones identify nobody."""

import ipaddress
import re
from collections.abc import Iterator

from pretrainer.curation.filters.masking.finding import Finding, text_after, text_before

# RFC 5737 and RFC 3849 reserve these for documentation.
IPV4_STAND_IN = "192.0.2.1"
IPV6_STAND_IN = "2001:db8::1"
MAX_VERSION_PART = 31

_IPV4 = re.compile(r"(?<![A-Za-z0-9])(?<![0-9]\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d|[A-Za-z])", re.A)
# A match starts after the first group. That of a public address has four digits, from 2000 to 3fff.
_IPV6 = re.compile(
    r":(?<=[23][0-9a-f]{3}:)(?<![a-z0-9].{5})(?<![0-9a-f]{4}:.{5})(?<!::.{5})[0-9a-f]{1,4}"
    r"(?:::?[0-9a-f]{1,4}){0,6}(?:::)?(?![a-z0-9])",
    re.A | re.I,
)
_VERSION_BEFORE = re.compile(
    r"(?:(?:version\w*|firmware|\b(?:v|ver|build|release|rev|revision|update|patch|section|sec"
    r"|chapter|clause|figure|table|oid|ec|isbn)|版本[号號]?|§|第)(?:\s+(?:is|to|of))?[\s.:=\"'>为為是]*"
    r"|[=~]=\s?|[<>]=|(?<![/.])\b(?!ip/)[a-z]+/|[a-z](?<!\bip)-)\Z",
    re.A | re.I,
)
_VERSION_AFTER = re.compile(r"[-+.](?:alpha|beta|rc|dev|post|snapshot|final|tar|zip|jar|exe)| ?版")
_NETWORK_WORD = re.compile(
    r"(?<![a-z])(?:ip(?:v4|s)?|dns|ping|ssh|inet|host\w*|addr\w*|\w*servers?|gateway|proxy"
    r"|resolver|client|connect\w*|port)(?![a-z])|://|@\Z|地址|位址|服务器|伺服器|主[机機]",
    re.A | re.I,
)


def _is_public(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return parsed.is_global and not parsed.is_multicast


def _is_version(match: re.Match[str]) -> bool:
    """Return whether four numbers are more likely a version or a section than an address."""
    before, after = text_before(match), text_after(match)
    if _VERSION_BEFORE.search(before) or _VERSION_AFTER.match(after):
        return True
    parts = [int(part) for part in match[0].split(".")]
    could_be_version = max(parts[:3]) <= MAX_VERSION_PART or parts[2:] == [0, 0]
    if not could_be_version or re.match(r":\d\d| - - \[", after):  # a port, or a server's log
        return False
    return not _NETWORK_WORD.search(before) and not _NETWORK_WORD.search(after[:16])


def find_ipv4(text: str, start: int, end: int) -> Iterator[Finding]:
    for match in _IPV4.finditer(text, start, end):
        if _is_public(match[0]) and not _is_version(match):
            yield Finding(*match.span(), "ip_address", IPV4_STAND_IN)


def find_ipv6(text: str) -> Iterator[Finding]:
    for match in _IPV6.finditer(text):
        start = match.start() - 4
        if _is_public(text[start : match.end()]):
            yield Finding(start, match.end(), "ip_address", IPV6_STAND_IN)
