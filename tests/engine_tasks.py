"""Tasks for the engine's tests. Workers import this module, so it imports nothing large."""

import os
import signal
from pathlib import Path

from pretrainer.core.errors import UserError


def square(folder, task):
    """Return the square of a number. A name instead of a number says how to fail."""
    if task == "refuse":
        raise UserError("a.txt, line 3: this is wrong. Correct it.")
    if task == "die" or (task == "die once" and not Path(folder, "died").exists()):
        Path(folder, "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return task if isinstance(task, str) else task * task


def process_id(_):
    return os.getpid()
