"""Removes credentials from everything that is stored, printed or uploaded.

A URL may carry a credential before its host (`user:password@`), or in its query as a presigned URL
does. Any query parameter may be one, so only those known to be harmless are shown.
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
# These short names are part of an Azure signature only if the query also has `sig`.
_AZURE_PARAMETER = re.compile(r"s(?:e|t|p|v|r|i|s|ip|pr|rt|k(?:oid|tid|t|e|s|v))=.*")
# HTTP clients also quote a request's path alone, with no scheme before it.
_LOOSE_PARAMETER = re.compile(rf"(?<=[?&])(?:{_SIGNING})=[^\s&\"'<>\\]+", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"[A-Za-z]{1,16}\d?://[^\s\"<>\\]*[^\s\"'<>\\.,:;)\]]")
_URL = re.compile(r"(\w+::)*[a-z][\w+.-]*://", re.IGNORECASE)
_LOGIN = re.compile(
    # A password may hold a `/`, as AWS's secret keys do. Digits after the colon are a port, though.
    r"(?<=://)[^/:@?\[]*:(?!:|\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?"
    r"|(?<=://)[^/?#:]*:[^/?#]*@"
    # A user name alone is a secret only in HTTP URLs: `hf://gpt2@main` names a revision.
    rf"|(?:(?<=http://)|(?<=https://))[^/?#]+@|(?<=://){REDACTED}@",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{30,}|[A-Za-z0-9]{30,})|(?<=\bBearer )[\w.~+/=-]{16,}")


def _split_query(url: str) -> tuple[str, list[str]]:
    """Split a URL into its base and query parameters. In object store URLs, `?` may be a glob."""
    is_http = re.search("https?://", url, re.IGNORECASE)
    base, *query = re.split("[?#]" if is_http else "[?]", url, maxsplit=1)
    if not query or not (is_http or "=" in query[0] or query[0] == REDACTED):
        return url, []
    return base, [parameter for parameter in re.split("[&#]", query[0]) if parameter]


def _is_harmless(parameter: str) -> bool:
    """Return whether a query parameter is safe to show. Its value may itself be a signed URL."""
    may_embed_url = re.search(r"[?;@]|%3f|%40", parameter, re.IGNORECASE)
    is_signature = _SIGNING_PARAMETER.fullmatch(parameter)
    return bool(_HARMLESS.fullmatch(parameter)) and not may_embed_url and not is_signature


def _join_query(base: str, parameters: list[str]) -> str:
    return f"{base}?{'&'.join(parameters)}" if parameters else base


def _redact_url(url: str) -> str:
    base, parameters = _split_query(_LOGIN.sub(f"{REDACTED}@", url))
    shown = list(filter(_is_harmless, parameters))
    if len(shown) < len(parameters):
        shown.append(REDACTED)
    return _join_query(base, shown)


def without_secrets(text: str) -> str:
    """Replace the URL credentials and API tokens in any text with `REDACTED`."""
    text = _URL_IN_TEXT.sub(lambda match: _redact_url(match[0]), text)
    return _TOKEN.sub(REDACTED, _LOOSE_PARAMETER.sub(REDACTED, text))


def without_url_secrets(value: Any) -> Any:
    """Redact the URLs in a JSON-like value. Other strings, such as prompts, are unchanged."""
    if isinstance(value, str):
        return _redact_url(value) if _URL.match(value) else value
    if isinstance(value, Mapping):
        return {without_url_secrets(key): without_url_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_url_secrets(item) for item in value]
    return value


def is_redacted(url: str) -> bool:
    """Return whether a credential was removed from a URL, as it is in a run's stored config."""
    return f"://{REDACTED}@" in url or REDACTED in _split_query(url)[1]


def strip_signature(url: str) -> str:
    """Remove a URL's login and signature, so that it identifies the file however it was signed.

    The result is a valid URL, but is not safe to display. Unlike `without_secrets`, this keeps
    unknown parameters, since they may select the file.
    """
    base, parameters = _split_query(_LOGIN.sub("", url))
    kept = [
        item for item in parameters if item != REDACTED and not _SIGNING_PARAMETER.fullmatch(item)
    ]
    if any(parameter.startswith("sig=") for parameter in parameters):
        kept = [item for item in kept if not _AZURE_PARAMETER.fullmatch(item)]
    return _join_query(base, kept)
