"""Resolves a model name to a local folder, downloading from the Hugging Face Hub if needed.

A model on the Hub is named `OWNER/NAME`, or `OWNER/NAME@REVISION` for a branch, a tag or a commit.
"""

import difflib
import errno
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pretrainer.core.console import logger
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import user_path
from pretrainer.core.retries import http_status, with_retries
from pretrainer.core.secrets import without_secrets

T = TypeVar("T")

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WITH_REVISION = re.compile(rf"(?P<repo>{HUB_NAME.pattern})@(?P<revision>\w[\w./-]*)")
# Only these older model families have Hub names without an owner. New models cannot get one.
_WITHOUT_OWNER = re.compile(
    r"(albert|bert|camembert|ctrl|distil(bert|gpt2|roberta)|gpt2|openai-gpt|roberta|t5|transfo-xl"
    r"|xlm|xlnet)(-[\w-]+)?"
)
_COMMON_FOLDERS = re.compile(
    r"(checkpoint|ckpt|experiment|export|log|model|out|output|result|run|save|tokenizer|weight)s?"
    r"|cache|data|home|scratch|tmp|work"
)
_FILE_EXTENSIONS = (
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".pkl",
    ".safetensors",
    ".json",
    ".model",
    ".txt",
)
_UNWRITABLE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `REPO@REVISION` into its two parts. The revision is None if the name has none."""
    match = _WITH_REVISION.fullmatch(name)
    return (match["repo"], match["revision"]) if match else (name, None)


def is_cached_repo(repo: str) -> bool:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return os.path.isdir(snapshots)


def _similar_folder(name: str) -> str | None:
    """Return an existing folder that matches `name` except for a typo in its first component."""
    first, slash, rest = name.partition("/")
    with suppress(OSError):
        for similar in difflib.get_close_matches(first, os.listdir(), cutoff=0.75):
            if os.path.isdir(similar + slash + rest):
                return similar + slash + rest
    return None


def _looks_like_a_path(name: str) -> bool:
    owner, slash, _ = name.partition("/")
    if not slash:
        return not _WITHOUT_OWNER.fullmatch(name)
    return bool(os.path.isdir(owner) or _COMMON_FOLDERS.fullmatch(owner) or _similar_folder(name))


def is_hub_name(name: str) -> bool:
    """Return whether `name` is a Hub model. A mistyped local path must not be sent to the Hub."""
    repo, revision = split_revision(name)
    if not HUB_NAME.fullmatch(repo) or user_path(name).exists():
        return False
    if revision:
        return True
    return not name.endswith(_FILE_EXTENSIONS) and (
        not _looks_like_a_path(name) or is_cached_repo(name)
    )


def require_hub_name(name: str) -> None:
    """Raise a "does not exist" error for a missing path, unless it could be a Hub model's name."""
    if is_hub_name(name):
        return
    fix = "Check the path."
    if HUB_NAME.fullmatch(name) and not name.endswith(_FILE_EXTENSIONS):
        fix = f"Check the path, or write {name}@main for a model on the Hugging Face Hub."
        if similar := _similar_folder(name):
            fix = f"Did you mean {similar}? {fix}"
    raise UserError(f"{name or 'An empty name'} does not exist. {fix}")


def public_name(name: str) -> str:
    """Return the last component of a path or URL, which is safe to publish.

    `hf://` and `builtin://` names are kept whole. A run's `model` folder is named after the run.
    """
    if name.startswith(("hf://", "builtin://")):
        return without_secrets(name)
    path = os.path.abspath(name)
    if "://" in name:
        path = re.split("[?#]", without_secrets(name))[0].rstrip("/")
    *parents, last = re.split(r"[/\\]", path)
    if last == "model" and parents:
        last = parents[-1]
    return last.rpartition("@")[2] if "://" in name else last


def public_model_name(name: str) -> str:
    """Return `public_name`, except that a model known to be from the Hub keeps its owner."""
    repo, revision = split_revision(name)
    return repo if is_hub_name(name) and (revision or is_cached_repo(repo)) else public_name(name)


def cached_repo_name(folder: Path) -> str | None:
    """Return the repository name of a snapshot in the Hub cache, or None for any other folder."""
    match = re.search(r"(?:^|/)models--([^/]+)/snapshots/\w+$", folder.as_posix())
    return match[1].replace("--", "/") if match else None


def pin_revision(name: str, folder: Path) -> str:
    """Return `REPO@COMMIT` for a Hub model downloaded to `folder`. Other names are unchanged."""
    if is_hub_name(name) and cached_repo_name(folder):
        return f"{split_revision(name)[0]}@{folder.name}"
    return name


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


def retry_hub(repo: str, request: Callable[[], T]) -> T:
    """Return `request()`, retrying transient failures and redacting the Hub client's log."""
    from huggingface_hub.utils import logging as hub_logging

    for handler in hub_logging.get_logger().handlers:  # it logs signed URLs, and HF_ENDPOINT
        handler.addFilter(_redact)
    return with_retries(f"{repo} on the Hugging Face Hub", request)


def hub_error(name: str, error: Exception) -> PretrainerError:
    """Convert an error of the Hub client into a `PretrainerError` with the cause and the fix."""
    from huggingface_hub import errors

    if isinstance(error, PretrainerError):
        return error
    if isinstance(error, OSError) and error.errno in _UNWRITABLE_ERRNOS:
        return PretrainerError(
            f"{name} cannot be written to the Hub client's cache: {error.strerror}. Set HF_HOME to "
            "a folder that you can write to, on a disk with room."
        )
    causes = [error, error.__cause__]
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return UserError(
            f"{name} is gated. Accept its terms on its page on the Hugging Face Hub, and then log "
            "in with `hf auth login` or set HF_TOKEN."
        )
    if http_status(error) is None and not isinstance(error, errors.HFValidationError):
        return UserError(
            f"{name} is not a local folder or fully cached, and the Hugging Face Hub is "
            f"unavailable: {first_line(error.__cause__ or error)}. Check the network, HF_ENDPOINT "
            "and HF_HUB_OFFLINE, or name a folder that holds a copy."
        )
    return UserError(
        f"{name} is not a local folder, and the Hugging Face Hub did not return it: "
        f"{first_line(error)}. Check the name, and `hf auth login` for a private model."
    )


def request_model(name: str, fetch: Callable[[str, str | None], T]) -> T:
    """Return `fetch(repo, revision)` for the Hub model `name`, with retries and clear errors."""
    repo, revision = split_revision(name)

    def request() -> T:
        if revision:
            return fetch(repo, revision)
        return _request_latest(repo, lambda commit: fetch(repo, commit))

    try:
        return retry_hub(repo, request)
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        raise hub_error(name, error) from None


def _request_latest(name: str, fetch: Callable[[str | None], T]) -> T:
    """Call `fetch` for a model's latest commit, first with None so that the Hub's API picks it.

    A mirror's API may name a commit that the mirror does not hold. In that case, retry with the
    commit that its config.json comes from, which is the one that `transformers` loads.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return fetch(None)
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        failure = error
    for cause in (failure, failure.__cause__):
        if isinstance(cause, errors.HfHubHTTPError) and "/tree/" in str(cause.response.url):
            with suppress(errors.HfHubHTTPError, errors.EntryNotFoundError):
                return fetch(Path(hf_hub_download(name, "config.json")).parent.name)
    raise failure


def _download(name: str, commit: str | None, patterns: Sequence[str], nested: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """A progress bar that appears after two seconds, so that cached files do not show one."""

        def __init__(self, *args: Any, **options: Any) -> None:
            if not logger.isEnabledFor(logging.INFO):
                options["disable"] = True
            super().__init__(*args, **options | {"delay": 2})

    snapshot = snapshot_download(
        name,
        revision=commit,
        allow_patterns=list(patterns),
        ignore_patterns=None if nested else ["*/*"],  # to the Hub's client, `*` matches `/` too
        tqdm_class=DelayedBar,
    )
    return Path(str(snapshot))


def fetch_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return the local folder `name`, or download the Hub model's matching top-level files."""
    path = user_path(name)
    if path.is_dir():
        return path
    if path.is_file() and path.suffix.lower() == ".gguf":
        raise UserError(
            f"{name} is a GGUF file, which Pretrainer writes but does not read. Name the run or "
            "the model that it was exported from."
        )
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds it.")
    require_hub_name(name)
    return request_model(name, lambda repo, revision: _download(repo, revision, patterns, False))


def fetch_more(name: str, folder: Path, patterns: Sequence[str]) -> None:
    """Download more files, at the same commit, into a folder that `fetch_folder` returned."""
    if folder != user_path(name):
        request_model(
            pin_revision(name, folder), lambda repo, commit: _download(repo, commit, patterns, True)
        )
