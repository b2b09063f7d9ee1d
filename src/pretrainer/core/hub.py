"""Finding a folder that may be local or on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import user_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".safetensors")


def require_hub_name(name: str) -> None:
    """Refuse a name that is not here, unless it may be a model's."""
    # `runs/typo` is a mistyped folder, not a model by the user `runs`.
    if (
        not _HUB_NAME.fullmatch(name)
        or ("/" in name and user_path(name).parent.is_dir())
        or name.endswith(_FILE_ENDINGS)
    ):
        raise UserError(f"{name or 'An empty name'} does not exist. Check the path.")


def not_given(name: str, error: Exception) -> UserError:
    return UserError(
        f"{name} is not a folder here, and the Hugging Face Hub did not give it: "
        f"{first_line(error)}. Check the name, and `hf auth login` for a private model."
    )


def fetch_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return `name` if it is a folder; else download that model's top-level files that match."""
    path = user_path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds it.")
    require_hub_name(name)
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        raise not_given(name, error) from None
    return Path(str(found))
