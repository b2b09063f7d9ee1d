"""Finding a folder that may be local or on the Hugging Face Hub.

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

from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import user_path
from pretrainer.core.retries import http_status, retried
from pretrainer.core.secrets import without_secrets

T = TypeVar("T")

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WITH_REVISION = re.compile(rf"(?P<repo>{HUB_NAME.pattern})@(?P<revision>\w[\w./-]*)")
# The Hub gives no new model a name without an owner. These families have kept theirs.
_WITHOUT_OWNER = re.compile(
    r"(albert|bert|camembert|ctrl|distil(bert|gpt2|roberta)|gpt2|openai-gpt|roberta|t5|transfo-xl"
    r"|xlm|xlnet)(-[\w-]+)?"
)
_USUAL_FOLDERS = re.compile(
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
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def split_revision(name: str) -> tuple[str, str | None]:
    found = _WITH_REVISION.fullmatch(name)
    return (found["repo"], found["revision"]) if found else (name, None)


def _is_cached(repo: str) -> bool:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return os.path.isdir(snapshots)


def _near_folder(name: str) -> str | None:
    """Return the folder that `name` would be, but for a slip in its first part."""
    first, slash, rest = name.partition("/")
    with suppress(OSError):
        for near in difflib.get_close_matches(first, os.listdir(), cutoff=0.75):
            if os.path.isdir(near + slash + rest):
                return near + slash + rest
    return None


def _looks_like_a_path(name: str) -> bool:
    owner, slash, _ = name.partition("/")
    if not slash:
        return not _WITHOUT_OWNER.fullmatch(name)
    return bool(os.path.isdir(owner) or _USUAL_FOLDERS.fullmatch(owner) or _near_folder(name))


def is_hub_name(name: str) -> bool:
    """Tell a model's name from a mistyped path, which the Hub must not learn of."""
    repo, revision = split_revision(name)
    if not HUB_NAME.fullmatch(repo) or user_path(name).exists():
        return False
    if revision:
        return True
    return not name.endswith(_FILE_EXTENSIONS) and (
        not _looks_like_a_path(name) or _is_cached(name)
    )


def require_hub_name(name: str) -> None:
    """Refuse a name that is not here, unless it may be a model's."""
    if is_hub_name(name):
        return
    fix = "Check the path."
    if HUB_NAME.fullmatch(name) and not name.endswith(_FILE_EXTENSIONS):
        fix = f"Check the path, or write {name}@main for a model on the Hugging Face Hub."
        if near := _near_folder(name):
            fix = f"Did you mean {near}? {fix}"
    raise UserError(f"{name or 'An empty name'} does not exist. {fix}")


def public_name(name: str) -> str:
    """Return the last part of a path or a URL, which tells no secret. `hf://` names stay whole."""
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
    """Like `public_name`, but a model that is known to be from the Hub keeps its owner."""
    repo, revision = split_revision(name)
    return repo if is_hub_name(name) and (revision or _is_cached(repo)) else public_name(name)


def cached_name(folder: Path) -> str | None:
    """Return the Hub name of a folder in the Hub client's cache."""
    found = re.search(r"(?:^|/)models--([^/]+)/snapshots/\w+$", folder.as_posix())
    return found[1].replace("--", "/") if found else None


def pinned(name: str, folder: Path) -> str:
    """Return a Hub name with the commit that `folder` was fetched at, and any other as it is."""
    if is_hub_name(name) and cached_name(folder):
        return f"{split_revision(name)[0]}@{folder.name}"
    return name


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


def ask_hub(repo: str, request: Callable[[], T]) -> T:
    """Return `request()`, repeating it through an outage of the Hub."""
    from huggingface_hub.utils import logging as hub_logging

    for handler in hub_logging.get_logger().handlers:  # it logs signed URLs, and HF_ENDPOINT
        handler.addFilter(_redact)
    return retried(f"{repo} on the Hugging Face Hub", request)


def not_given(name: str, error: Exception) -> PretrainerError:
    from huggingface_hub import errors

    if isinstance(error, PretrainerError):
        return error
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return PretrainerError(
            f"{name} cannot be written to the Hub client's cache: {error.strerror}. Set HF_HOME to "
            "a folder that you can write to, on a disk with room."
        )
    causes = [error, error.__cause__]
    if any(isinstance(x, errors.GatedRepoError) for x in causes):
        return UserError(
            f"{name} is gated. Accept its terms on its page on the Hugging Face Hub, and then log "
            "in with `hf auth login` or set HF_TOKEN."
        )
    if http_status(error) is None and not isinstance(error, errors.HFValidationError):
        return UserError(
            f"{name} is not a folder here, nor whole in the cache, and the Hugging Face Hub cannot "
            f"be asked: {first_line(error.__cause__ or error)}. Check the network, HF_ENDPOINT "
            "and HF_HUB_OFFLINE, or name a folder that holds a copy."
        )
    return UserError(
        f"{name} is not a folder here, and the Hugging Face Hub did not give it: "
        f"{first_line(error)}. Check the name, and `hf auth login` for a private model."
    )


def from_hub(name: str, ask: Callable[[str, str | None], T]) -> T:
    """Return `ask(repo, revision)` for the model `name`, or raise an error that names the fix."""
    repo, revision = split_revision(name)

    def request() -> T:
        if revision:
            return ask(repo, revision)
        return _at_head(repo, lambda commit: ask(repo, commit))

    try:
        return ask_hub(repo, request)
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        raise not_given(name, error) from None


def _at_head(name: str, ask: Callable[[str | None], T]) -> T:
    """Ask for a model's newest commit: first by no name, which leaves it to the Hub's API.

    A mirror's API may name a commit that the mirror does not hold. The one that its files come
    from, which is the one that `transformers` loads, is asked for then.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return ask(None)
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        failure = error
    for cause in (failure, failure.__cause__):
        if isinstance(cause, errors.HfHubHTTPError) and "/tree/" in str(cause.response.url):
            with suppress(errors.HfHubHTTPError, errors.EntryNotFoundError):
                return ask(Path(hf_hub_download(name, "config.json")).parent.name)
    raise failure


def _download(name: str, commit: str | None, patterns: Sequence[str], nested: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Late(tqdm):
        """What is in the cache already needs no bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    found = snapshot_download(
        name,
        revision=commit,
        allow_patterns=list(patterns),
        ignore_patterns=None if nested else ["*/*"],  # to the Hub's client, `*` matches `/` too
        tqdm_class=Late,
    )
    return Path(str(found))


def fetch_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return `name` if it is a folder; else download that model's top-level files that match."""
    path = user_path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds it.")
    require_hub_name(name)
    return from_hub(name, lambda repo, revision: _download(repo, revision, patterns, False))


def fetch_more(name: str, folder: Path, patterns: Sequence[str]) -> None:
    """Add files of the same commit to the `folder` that `fetch_folder` gave for `name`."""
    if folder != user_path(name):
        from_hub(pinned(name, folder), lambda repo, commit: _download(repo, commit, patterns, True))
