"""The commands as functions. Each returns what its command prints with `--json`.

Imports are inside the functions, so that a mistake is reported before torch has loaded.
"""

import os
from typing import Any

from pretrainer.core.errors import UserError

Name = str | os.PathLike[str]


def reading_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Return `given`, unless it has a key of `data` that does not say how to read a file."""
    from pretrainer.data.config import DataConfig, Reading

    for key in given.keys() & DataConfig.model_fields.keys() - Reading.model_fields.keys():
        raise UserError(f"data.{key}: this takes only the data.* keys that say how to read.")
    return given
