"""Finds private keys, API tokens and passwords.

`core.secrets` is for messages, and redacts any URL parameter that it does not know. A corpus needs
the opposite: only what is surely a secret is replaced.
"""

import re
import string
from collections.abc import Iterator

from pretrainer.core.secrets import REDACTED
from pretrainer.curation.filters.masking.finding import CONTEXT_CHARS, Finding

# Besides Base64, a key may have the quotes and escapes of a string literal, or a reply's marks.
_IN_KEY = r"""A-Za-z0-9+/=\s\\"',>#*"""
_KEY_BLOCK = re.compile(
    r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)? ?-{4,5}"
    r"(?:(?:\s|\\[nr])*+(?:(?:Proc-Type|DEK-Info): [\w,-]++|(?:Version|Comment): [^\n\\]*+))*+"
    rf"([{_IN_KEY}]*?)(?:(?=(-{{4,5}} ?END ))|(?=[^{_IN_KEY}]|BEGIN |\Z))"
)
_BASE64_LINES = re.compile(r"(?:(?<!\\)[A-Za-z0-9+/=]{12,}+(?:\\[nr]|[\s\\\"',+>#*])*+)++")

_TOKEN_FORMATS = (
    r"A(?:KIA|SIA)[A-Z0-9]{16}(?![A-Za-z0-9])",  # AWS
    r"AIza[\w-]{35}",  # Google
    r"ya29\.[\w.-]{30,}",
    r"GOCSPX-[\w-]{28}",
    r"gh[pousr]_[A-Za-z0-9]{30,}",  # GitHub
    r"github_pat_\w{40,}",
    r"glpat-[\w-]{20,}",  # GitLab
    r"hf_(?:oauth_[\w.-]{30,}|[A-Za-z0-9]{30,})",  # Hugging Face
    r"sk-(?:(?:ant|proj|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{32,})",  # OpenAI, Anthropic
    r"gsk_[A-Za-z0-9]{40,}",  # Groq
    r"sk_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
    r"rk_(?:live|test)_[A-Za-z0-9]{16,}",
    r"whsec_[A-Za-z0-9+/]{24,}",
    r"xox[abeprs]-\d[A-Za-z0-9-]{16,}",  # Slack
    r"xapp-\d-[A-Za-z0-9-]{16,}",
    r"npm_[A-Za-z0-9]{36}",
    r"pypi-AgE[\w-]{50,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
    r"dop_v1_[0-9a-f]{64}",  # DigitalOcean
    r"shp(?:at|ca|ss)_[0-9a-f]{32}",  # Shopify
    r"LTAI[A-Za-z0-9]{12,20}(?![A-Za-z0-9])",  # Alibaba Cloud
    r"AKID[A-Za-z0-9]{32}(?![A-Za-z0-9])",  # Tencent Cloud
    r"eyJ[\w-]{8,2000}+\.eyJ[\w-]{8,}+\.[\w-]{8,}",  # JSON Web Tokens
)
# Each format's first letter comes before the boundary check, so that `re` can skip to it.
_TOKEN = re.compile(
    "|".join(rf"{x[0]}(?:(?<![A-Za-z0-9].)|(?<=\\n.)){x[1:]}" for x in _TOKEN_FORMATS), re.A
)
_WORD_BYTES = (string.ascii_letters + string.digits + "_.+/=~-").encode()
_AS_WORD_MARKS = bytes(ord("w" if byte in _WORD_BYTES else " ") for byte in range(256))
_LONG_WORD = re.compile(b"w" * 16 + b"w*+")
_SECRET_NAME = re.compile(
    r"(?:(?:api|access|account|auth|private|secret|app)[_ -]?(?:key|token)|secret|passw(?:or)?d"
    r"|(?<![a-z])(?:token|[?&]sig|[?&][\w-]*signature))[\"']?\s{0,3}(?:=>|[:=]=?)\s{0,3}[bu]?[\"']?\Z"
    r"|\bBearer \Z|Authorization[\"']?: [\"']?(?:Basic|token) \Z"
    r"|hooks\.slack\.com/services/\Z|discord(?:app)?\.com/api/webhooks/\Z",
    re.I,
)
_SECRET_START = re.compile(r"(?:^|(?<==)|(?<=/services/)|(?<=/webhooks/))(?=[^=]{16})")
_LETTER_THEN_DIGIT = re.compile(r"[A-Za-z][0-9]")

_URL_PASSWORD = re.compile(
    r"://[^\s/:@\"'<>\[]{0,128}+:(?!\d{0,5}[/?#,])([!#-&(-;=?-~]{1,128}?)"
    # A password may hold an `@`, so it ends at the last one, or at the one before a clear host.
    r"@(?=[\w\[-]++(?:[.:][\w.:\]-]*+(?!@)|(?![^\s\"']{0,64}@)))"
)
_QUERY_PASSWORD = re.compile(
    r"=(?:(?<=[?&;]pwd=)|(?<=[?&;]passwd=)|(?<=[?&;]password=))([\w%.~!*+-]++)", re.A | re.I
)
_PLACEHOLDER = re.compile(r"\$?\{.*|\$[A-Z_]+|%[s(].*|\[.*|[*.xX]+|(?i:password|passwd)")


def _find_private_keys(text: str) -> Iterator[Finding]:
    """Find the content of each key block. Code that only names a block's first line has none."""
    for block in _KEY_BLOCK.finditer(text):
        body = re.sub(r"\\[nr]", "  ", block[1])
        lines = _BASE64_LINES.search(body)
        if lines and len(body[: lines.start()].split()) < 4:
            # The last line is short. If the block is cut off, it cannot be told from other text.
            content = (body if block[2] else body[: lines.end()]).rstrip(" \t\r\n\\\"',>#*")
            start = block.start(1)
            yield Finding(start + lines.start(), start + len(content), "private_key", REDACTED)


def _is_random(value: str) -> bool:
    return len(_LETTER_THEN_DIGIT.findall(value)) >= 2


def _find_tokens(text: str, start: int, end: int) -> Iterator[Finding]:
    """Find a token in a long word: by its format, or as a random value that is named a secret."""
    word = text[start:end].rstrip(".")
    if word.isalpha() and word[1:].islower():
        return
    for token in _TOKEN.finditer(text, start, end):
        yield Finding(*token.span(), "api_token", REDACTED)
    if not _is_random(word) or text.startswith("(", end):
        return
    for value in _SECRET_START.finditer(word):
        first = start + value.start()
        if _SECRET_NAME.search(text, max(0, first - CONTEXT_CHARS), first):
            if _is_random(word[value.start() :]):
                yield Finding(first, start + len(word), "api_token", REDACTED)
            return


def find_credentials(text: str) -> Iterator[Finding]:
    yield from _find_private_keys(text)
    # Searching for a literal in these marks is ten times as fast as for a class in the text.
    marks = text.encode("ascii", "replace").translate(_AS_WORD_MARKS)
    for word in _LONG_WORD.finditer(marks):
        yield from _find_tokens(text, *word.span())
    for pattern in (_URL_PASSWORD, _QUERY_PASSWORD):
        for match in pattern.finditer(text):
            if not _PLACEHOLDER.fullmatch(match[1]):
                yield Finding(*match.span(1), "password", REDACTED)
