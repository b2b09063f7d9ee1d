"""The Python function behind each command. Each returns what its command prints with `--json`.

Imports are inside the functions, so that a wrong argument is reported before torch has loaded.
"""

import os
from typing import Any

from pretrainer.core.errors import UserError

Name = str | os.PathLike[str]


def check_reading_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Return `given`, after rejecting `data` keys that are not options for reading files."""
    from pretrainer.data.config import DataConfig, Reading

    for key in given:
        if key in DataConfig.model_fields and key not in Reading.model_fields:
            raise UserError(f"data.{key}: this takes only the data.* keys that say how to read.")
    return given
