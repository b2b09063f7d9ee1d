"""Asking a server again when it fails in a way that may pass."""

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

_PASSING_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_PASSING_ERRNOS = (errno.EBUSY, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_PASSING_TYPES = (ConnectionError, TimeoutError, socket.gaierror, http.client.IncompleteRead)
# Base classes in httpx, requests, aiohttp and botocore, which need not be installed.
_PASSING_NAMES = frozenset(
    {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"}
    | {"ConnectionError", "Timeout", "ChunkedEncodingError", "SSLEOFError"}
    | {"ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError"}
)
# These derive from a passing kind, but no second attempt would fare better.
_LASTING_NAMES = frozenset({"SSLCertVerificationError", "OfflineModeIsEnabled"})


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and those that it wraps, as urllib does under `reason`."""
    cause: object = error
    while isinstance(cause, BaseException):
        yield cause
        cause = cause.__cause__ or getattr(cause, "reason", None)


def http_status(error: BaseException) -> int | None:
    """Return the status with which a server answered, whichever client raised `error`."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            own = (getattr(cause, name, None) for name in ("status", "status_code", "code"))
            status = getattr(response, "status_code", None) or next(filter(None, own), None)
        if isinstance(status, int):
            return status
    return None


def is_passing(error: BaseException) -> bool:
    """Tell an outage from a refusal, such as 403 or 404, which would only be repeated."""
    if (status := http_status(error)) is not None and status >= 400:
        return status in _PASSING_STATUSES
    causes = list(_causes(error))
    if any(_kinds(cause) & _LASTING_NAMES for cause in causes):
        return False
    return any(
        isinstance(cause, (Outage, *_PASSING_TYPES))
        or getattr(cause, "errno", None) in _PASSING_ERRNOS
        or _kinds(cause) & _PASSING_NAMES
        for cause in causes
    )


def outage(name: object, error: BaseException) -> Outage:
    return Outage(
        f"{name} cannot be reached: {first_line(error)}. Check the network and the address. Once "
        "it answers, run the same command again."
    )


def retried(name: object, request: Callable[[], T]) -> T:
    """Return `request()`, repeating it through an outage of `name`. If that lasts, raise `Outage`.

    Any other error is raised as it is, at once.
    """
    import tenacity

    def announce(state: Any) -> None:
        notice(f"{name}: {first_line(state.outcome.exception())}. Trying again.")

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: is_passing(error) and not isinstance(error, PretrainerError)
        ),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(multiplier=FIRST_WAIT_SECONDS),
        before_sleep=announce,
    )
    try:
        return attempts(request)
    except tenacity.RetryError as failure:
        error = failure.last_attempt.exception() or failure
        raise outage(name, error) from None
