"""Keeping credentials out of everything that is stored, shown or sent.

A URL may carry one before its host (`user:password@`) or in its query, as a presigned URL does.
Any parameter of a query may be a credential, so only those known to be harmless are shown.
"""

import re
from collections.abc import Mapping
from typing import Any

REDACTED = "REDACTED"

_HARMLESS = re.compile(
    r"(alt|config|dataset|dl|download|export|file|filename|format|generation|gid|id|inline|lang"
    r"|name|output|page|part|path|raw|ref|rev|revision|shard|sheet|split|version|versionid)=.*"
    r"|\w+=(\d{1,3}|true|false)",
    re.IGNORECASE,
)
# The parameters with which S3, CloudFront, Google Cloud, Azure and OSS sign a URL, and API tokens.
_SIGNING = (
    r"x-(?:amz|goog|oss)-[\w-]+|awsaccesskeyid|googleaccessid|ossaccesskeyid|key-pair-id|policy"
    r"|expires|(?!page|next|continuation)[\w-]*(?:signature|token|secret|password)|api[_-]?key|sig"
)
_SIGNING_PARAMETER = re.compile(rf"(?:{_SIGNING})=.*", re.IGNORECASE)
# Only beside `sig` do these short names belong to an Azure signature.
_AZURE_PARAMETER = re.compile(r"s(?:e|t|p|v|r|i|s|ip|pr|rt|k(?:oid|tid|t|e|s|v))=.*")
# HTTP clients also quote a request's path alone, with no scheme before it.
_LOOSE_PARAMETER = re.compile(rf"(?<=[?&])(?:{_SIGNING})=[^\s&\"'<>\\]+", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"[A-Za-z]{1,16}\d?://[^\s\"<>\\]*[^\s\"'<>\\.,:;)\]]")
_URL = re.compile(r"(\w+::)*[a-z][\w+.-]*://", re.IGNORECASE)
_LOGIN = re.compile(
    # A password may hold a `/`, as AWS's secret keys do. Digits after the colon are a port, though.
    r"(?<=://)[^/:@?\[]*:(?!:|\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?"
    r"|(?<=://)[^/?#:]*:[^/?#]*@"
    # Without a password, only HTTP has a secret there: `hf://gpt2@main` names a revision.
    rf"|(?:(?<=http://)|(?<=https://))[^/?#]+@|(?<=://){REDACTED}@",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{30,}|[A-Za-z0-9]{30,})|(?<=\bBearer )[\w.~+/=-]{16,}")


def _split_query(url: str) -> tuple[str, list[str]]:
    """Return the URL up to its query, and the parameters. On a store, `?` may be a wildcard."""
    on_the_web = re.search("https?://", url, re.IGNORECASE)
    base, *query = re.split("[?#]" if on_the_web else "[?]", url, maxsplit=1)
    if not query or not (on_the_web or "=" in query[0] or query[0] == REDACTED):
        return url, []
    return base, [parameter for parameter in re.split("[&#]", query[0]) if parameter]


def _is_harmless(parameter: str) -> bool:
    """A value may itself be a signed URL, encoded or not."""
    holds_more = re.search(r"[?;@]|%3f|%40", parameter, re.IGNORECASE)
    signs = _SIGNING_PARAMETER.fullmatch(parameter)
    return bool(_HARMLESS.fullmatch(parameter)) and not holds_more and not signs


def _join_query(base: str, parameters: list[str]) -> str:
    return f"{base}?{'&'.join(parameters)}" if parameters else base


def _redacted_url(url: str) -> str:
    base, parameters = _split_query(_LOGIN.sub(f"{REDACTED}@", url))
    shown = list(filter(_is_harmless, parameters))
    if len(shown) < len(parameters):
        shown.append(REDACTED)
    return _join_query(base, shown)


def without_secrets(text: str) -> str:
    """Return any text with `REDACTED` in place of the credentials of its URLs, and of tokens."""
    text = _URL_IN_TEXT.sub(lambda found: _redacted_url(found[0]), text)
    return _TOKEN.sub(REDACTED, _LOOSE_PARAMETER.sub(REDACTED, text))


def without_url_secrets(value: Any) -> Any:
    """Redact the strings of a JSON-like value that are URLs. Prompts and the like stay whole."""
    if isinstance(value, str):
        return _redacted_url(value) if _URL.match(value) else value
    if isinstance(value, Mapping):
        return {without_url_secrets(key): without_url_secrets(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [without_url_secrets(x) for x in value]
    return value


def is_redacted(url: str) -> bool:
    """Tell whether a URL, as from a run's stored config, has lost a credential."""
    return f"://{REDACTED}@" in url or REDACTED in _split_query(url)[1]


def unsigned(url: str) -> str:
    """Return what names a URL's file, however it is signed. It is a valid URL, but not for display.

    Unlike `without_secrets`, this keeps unknown parameters, since they may choose the file.
    """
    base, parameters = _split_query(_LOGIN.sub("", url))
    kept = [x for x in parameters if x != REDACTED and not _SIGNING_PARAMETER.fullmatch(x)]
    if any(parameter.startswith("sig=") for parameter in parameters):
        kept = [x for x in kept if not _AZURE_PARAMETER.fullmatch(x)]
    return _join_query(base, kept)
