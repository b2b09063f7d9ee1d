"""References to data, models and tokenizers that were passed as Python objects.

Such an object is written to the cache once, and the config then holds `python://DIGEST/NAME` in its
place. The digest comes from the content, and the name is for messages and model cards. A digest of
the form `A-B` has a second part, for files whose change does not make the object another one.
"""

import re
import sys
from pathlib import Path

from pretrainer.core.cache_usage import use_entry
from pretrainer.core.errors import UserError
from pretrainer.core.files import cache_folder, read_versioned, value_digest

SCHEME = "python://"
CACHE_FOLDER = "objects"
MANIFEST, VERSION = "pretrainer-object.json", 1
_REFERENCE = re.compile(rf"{SCHEME}(?P<identity>[0-9a-f]{{16}})(-[0-9a-f]{{8}})?/[\w.-]+")


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Return whether `value` is of one of a module's classes, without importing the module."""
    loaded = sys.modules.get(module)  # it may also be the user's own `datasets.py`
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def is_dataset_dict(value: object) -> bool:
    """Return whether a value holds the splits of a dataset, although it is a `dict`."""
    return is_instance(value, "datasets", "DatasetDict", "IterableDatasetDict")


def has_columns(value: object) -> bool:
    """Return whether a value is a DataFrame, a dataset or an Arrow table."""
    return any(hasattr(type(value), name) for name in ("column_names", "columns"))


def is_reference(path: object) -> bool:
    return isinstance(path, str) and path.startswith(SCHEME)


def is_same_object(first: object, second: object) -> bool:
    """Return whether two config values are references to equal objects."""
    one, other = (_REFERENCE.fullmatch(str(value)) for value in (first, second))
    return bool(one and other and one["identity"] == other["identity"])


def entry_key(reference: str) -> str:
    """Return the name of the folder that holds an object's files."""
    return value_digest(reference.removeprefix(SCHEME).partition("/")[0])


def object_folder(reference: str) -> Path:
    """Return the cache's copy of an object, and protect it from pruning until the command ends."""
    folder = cache_folder(CACHE_FOLDER).absolute() / entry_key(reference)
    use_entry(folder, f"storing {reference}")
    if not folder.is_dir():
        raise UserError(
            f"{reference} was passed as a Python object, and the cache has no copy of it. Pass the "
            "object from Python again."
        )
    read_versioned(folder / MANIFEST, "object", VERSION)  # refuses a newer format
    return folder


def line_unit(file_name: str) -> str:
    """Return the word for a line of a file in messages, which is "row" for an object's copy."""
    return "row" if is_reference(file_name) else "line"
