"""Retries network requests after transient failures."""

import errno
import http.client
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pretrainer.core.console import notice
from pretrainer.core.errors import Outage, PretrainerError, first_line

T = TypeVar("T")

MAX_ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0  # each further wait is twice as long

_TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_TRANSIENT_ERRNOS = (errno.EBUSY, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_TRANSIENT_TYPES = (ConnectionError, TimeoutError, socket.gaierror, http.client.IncompleteRead)
# Base classes in httpx, requests, aiohttp and botocore, which need not be installed.
_TRANSIENT_NAMES = frozenset(
    {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"}
    | {"ConnectionError", "Timeout", "ChunkedEncodingError", "SSLEOFError"}
    | {"ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError"}
)
# These are subclasses of transient errors, but a retry would fail in the same way.
_PERMANENT_NAMES = frozenset({"SSLCertVerificationError", "OfflineModeIsEnabled"})


def _class_names(error: BaseException) -> set[str]:
    return {cls.__name__ for cls in type(error).__mro__}


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and the errors that it wraps, through `__cause__` or urllib's `reason`."""
    cause: object = error
    while isinstance(cause, BaseException):
        yield cause
        cause = cause.__cause__ or getattr(cause, "reason", None)


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status code behind `error`, whichever client library raised it."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            codes = (getattr(cause, name, None) for name in ("status", "status_code", "code"))
            status = getattr(response, "status_code", None) or next(filter(None, codes), None)
        if isinstance(status, int):
            return status
    return None


def is_transient(error: BaseException) -> bool:
    """Return whether a retry could succeed, as after a timeout but not after a 403 or 404."""
    if (status := http_status(error)) is not None and status >= 400:
        return status in _TRANSIENT_STATUSES
    causes = list(_causes(error))
    if any(_class_names(cause) & _PERMANENT_NAMES for cause in causes):
        return False
    return any(
        isinstance(cause, (Outage, *_TRANSIENT_TYPES))
        or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS
        or _class_names(cause) & _TRANSIENT_NAMES
        for cause in causes
    )


def outage_error(name: object, error: BaseException) -> Outage:
    """Return the error that says that the server `name` cannot be reached."""
    return Outage(
        f"{name} cannot be reached: {first_line(error)}. Check the network and the address. Once "
        "it answers, run the same command again."
    )


def with_retries(name: object, request: Callable[[], T]) -> T:
    """Return `request()`, retrying transient failures with exponential backoff.

    After `MAX_ATTEMPTS`, raise an `Outage` that names the server `name`. Other errors propagate at
    once.
    """
    import tenacity

    def announce(state: Any) -> None:
        notice(f"{name}: {first_line(state.outcome.exception())}. Trying again.")

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: is_transient(error) and not isinstance(error, PretrainerError)
        ),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(multiplier=FIRST_WAIT_SECONDS),
        before_sleep=announce,
    )
    try:
        return attempts(request)
    except tenacity.RetryError as failure:
        error = failure.last_attempt.exception() or failure
        raise outage_error(name, error) from None
