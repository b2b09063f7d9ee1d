"""Starts every process as a fork of one that has done the imports, which makes a kill cheap."""

import atexit
import gc
import importlib
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from .observer import observe_phases, observe_ranks
from .phases import CURATION_FUNCTIONS, TRAINING_FUNCTIONS

# The commands import these only when they need them.
COMMAND_IMPORTS = ["pretrainer.cli.main", "pretrainer.cli.commands", "filelock", "pyarrow"]
TRAINING_IMPORTS = [
    "pretrainer.training.branch.plan",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]


def end_with(work: Callable[[], Any]) -> NoReturn:
    """Do `work` in a fork, and end as the interpreter would, without returning to the caller."""
    status = 1
    try:
        status = work()
    except SystemExit as leaving:
        status = leaving.code
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            atexit._run_exitfuncs()
        os._exit(status or 0)


def _fork_for_exec(path: str, words: Sequence[str], kept: Sequence[int]) -> int:
    """Stand in for multiprocessing's `python -c CODE`, with the descriptors that an exec leaves."""
    if process := os.fork():
        return process
    atexit._clear()
    with open(os.devnull) as nothing:  # in place of each, since objects here still name them
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *kept}:
            os.dup2(nothing.fileno(), descriptor)
    code, *arguments = words[words.index("-c") + 1 :]
    sys.argv = ["-c", *arguments]
    end_with(lambda: exec(code, {}))


def warm_up(training: bool, curation: bool) -> None:
    """Import all that the commands do, and wrap their phases. This process must never compute."""
    for name in COMMAND_IMPORTS:
        importlib.import_module(name)
    if training:
        from pretrainer.training.launch import PRELOAD

        for name in [*PRELOAD, *TRAINING_IMPORTS]:
            importlib.import_module(name)
        observe_phases("pretrainer.training", TRAINING_FUNCTIONS)
        observe_ranks()
    if curation:
        observe_phases("pretrainer.curation", CURATION_FUNCTIONS)
    multiprocessing.util.spawnv_passfds = _fork_for_exec
    assert threading.active_count() == 1
    gc.freeze()
