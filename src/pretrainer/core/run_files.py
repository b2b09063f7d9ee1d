"""The names that a run writes in its `out`, which may hold its user's files too."""

import re
from collections.abc import Collection

LOCK = ".lock"
LEASE = ".lease"  # a folder, which stands in for the lock on an object store

# A run owns these files and folders whole. It does not begin in a folder that has one of them.
_OWNED = (
    r"run\.json|config\.yaml|metrics\.jsonl|report\.html|checkpoints|weights"
    r"|model|model-(?:old|step-\d+)(?:-\d+)?"
)
# It only adds files to these folders, and overwrites none.
_ADDED = (
    r"tensorboard/events\.out\.tfevents\.[^/]+",
    r"wandb/(?:(?:offline-)?run-\d+_\d+-[^/]+|latest-run|debug[\w.-]*\.log)",
    r"profile/steps-\d+-\d+-rank-\d+\.json\.gz",
    r"flight-recorder/rank-\d+\.json",
)
_RUN_FILE = re.compile(rf"(?:{_OWNED}|{'|'.join(_ADDED)}|\{LOCK}|\{LEASE})(?:/.*)?", re.DOTALL)
_LEFTOVER = re.compile(
    rf"(?:\.partial-)+(?:{_OWNED}|(?:damaged-)?step-\d+|upload|shared|rehearsal)(?:-[0-9a-f]{{8}})+"
)


def is_run_folder(names: Collection[str]) -> bool:
    """Tell from the names of a folder's files whether it is a run's `out`."""
    return "run.json" in names and "config.yaml" in names


def is_run_file(path: str) -> bool:
    """Tell whether a run wrote the file or folder at `path`, which is relative to its `out`.

    The parts of `path` are joined by `/`. Whatever else lies in `out` is the user's.
    """
    return bool(_RUN_FILE.fullmatch(path)) or is_leftover(path.partition("/")[0])


def is_owned(name: str) -> bool:
    """Tell whether a run would take over the entry of its `out` that has this name."""
    return bool(re.fullmatch(_OWNED, name))


def is_leftover(name: str) -> bool:
    """Tell whether `name` is that of a file or folder that a killed run did not finish."""
    return bool(_LEFTOVER.fullmatch(name))
