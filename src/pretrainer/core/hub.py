"""Finding a folder that may be local or on the Hugging Face Hub."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import user_path

T = TypeVar("T")

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".safetensors")
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def require_hub_name(name: str) -> None:
    """Refuse a name that is not here, unless it may be a model's."""
    # `runs/typo` is a mistyped folder, not a model by the user `runs`.
    if (
        not HUB_NAME.fullmatch(name)
        or ("/" in name and user_path(name).parent.is_dir())
        or name.endswith(_FILE_ENDINGS)
    ):
        raise UserError(f"{name or 'An empty name'} does not exist. Check the path.")


def public_name(name: str) -> str:
    """Return a Hub name as it is, and of a path or a URL only the end, which tells no secret."""
    on_hub = name.startswith("hf://") or (HUB_NAME.fullmatch(name) and not user_path(name).exists())
    if on_hub:
        return name
    parts = re.split(
        r"[/\\]", re.split("[?#]", name)[0].rstrip("/") if "://" in name else os.path.abspath(name)
    )
    return parts[-2] if parts[-1] == "model" and len(parts) > 1 else parts[-1].rpartition("@")[2]


def cached_name(folder: Path) -> str | None:
    """Return the Hub name of a folder in the Hub client's cache."""
    found = re.search(r"(?:^|/)models--([^/]+)/snapshots/\w+$", folder.as_posix())
    return found[1].replace("--", "/") if found else None


def not_given(name: str, error: Exception) -> PretrainerError:
    from huggingface_hub import errors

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
    statuses = [x.response.status_code for x in causes if isinstance(x, errors.HfHubHTTPError)]
    answered = any(status < 500 and status != 429 for status in statuses)
    if not answered and not isinstance(error, errors.HFValidationError):
        return UserError(
            f"{name} is not a folder here, nor whole in the cache, and the Hugging Face Hub cannot "
            f"be reached: {first_line(error.__cause__ or error)}. Check the network, HF_ENDPOINT "
            "and HF_HUB_OFFLINE, or name a folder that holds a copy."
        )
    return UserError(
        f"{name} is not a folder here, and the Hugging Face Hub did not give it: "
        f"{first_line(error)}. Check the name, and `hf auth login` for a private model."
    )


def at_head(name: str, ask: Callable[[str | None], T]) -> T:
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
    try:
        return at_head(name, lambda commit: _download(name, commit, patterns, False))
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        raise not_given(name, error) from None


def fetch_more(name: str, folder: Path, patterns: Sequence[str]) -> None:
    """Add files of the same commit to the `folder` that `fetch_folder` gave for `name`."""
    if folder != user_path(name):
        try:
            _download(name, folder.name, patterns, True)
        except Exception as error:
            raise not_given(name, error) from None
