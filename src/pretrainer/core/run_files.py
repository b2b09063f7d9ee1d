"""The names of the files that a run writes in `out`, which may also hold the user's files."""

import re
from collections.abc import Collection

LOCK = ".lock"
LEASE = ".lease"  # a folder that replaces the lock on an object store
OBJECTS = "objects"  # copies of the data and the models that were passed from Python
TRIAL_LOGS = "logs"  # in a sweep's folder, the subfolder with a log for each trial
# The two names that `prepare --save` writes in its folder.
CORPUS_MANIFEST, CORPUS_SHARDS = "pretrainer-corpus.json", "pretrainer-shards"

# A run may overwrite these files and folders, so a new run refuses a folder that has any of them.
_OWNED = (
    r"run\.json|config\.yaml|metrics\.jsonl|report\.html|checkpoints|weights"
    r"|model|model-(?:old|step-\d+)(?:-\d+)?"
)
# A run adds these files to folders that it may share with the user, and overwrites nothing there.
_ADDED = (
    r"tensorboard/events\.out\.tfevents\.[^/]+",
    r"wandb/(?:(?:offline-)?run-\d+_\d+-[^/]+|latest-run|debug[\w.-]*\.log)",
    r"profile/steps-\d+-\d+-rank-\d+\.json\.gz",
    r"flight-recorder/rank-\d+\.json",
    rf"{OBJECTS}/[0-9a-f]{{32}}",
)
_RUN_FILE = re.compile(rf"(?:{_OWNED}|{'|'.join(_ADDED)}|\{LOCK}|\{LEASE})(?:/.*)?", re.DOTALL)
_LEFTOVER = re.compile(
    rf"(?:\.partial-)+(?:{_OWNED}|(?:damaged-)?step-\d+|upload|shared|rehearsal)(?:-[0-9a-f]{{8}})+"
)


def is_run_folder(names: Collection[str]) -> bool:
    """Return whether a folder with these file names is a run's `out`."""
    return "run.json" in names and "config.yaml" in names


def is_run_file(path: str) -> bool:
    """Return whether a run, and not the user, wrote the file or folder at `path`.

    `path` is relative to the run's `out`, with `/` as the separator.
    """
    return bool(_RUN_FILE.fullmatch(path)) or is_leftover(path.partition("/")[0])


def is_owned(name: str) -> bool:
    """Return whether a run would overwrite the file or folder `name` in its `out`."""
    return bool(re.fullmatch(_OWNED, name))


def is_leftover(name: str) -> bool:
    """Return whether `name` is a temporary file or folder that a killed run left behind."""
    return bool(_LEFTOVER.fullmatch(name))
