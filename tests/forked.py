"""Runs the command in a forked process, which a test may kill or restrict.

The process comes from the server that forks the ranks, so it does not have to import torch.
"""

import os
import pkgutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

from pretrainer.cli.main import main
from pretrainer.parallel import spawn
from pretrainer.training.launch import PRELOAD

from support import Result


def _child_main(args, setup, environment, output_dir):
    os.environ.clear()
    os.environ.update(environment)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # the server blocks it
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(output_dir / name, os.O_WRONLY | os.O_CREAT), descriptor)
    if setup:
        setup()
    sys.exit(main(args))


@contextmanager
def forked_process(args, setup=None):
    """Start the command after the picklable `setup`. Yield its process and its output's folder."""
    spawn.start_fork_server(PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        process = get_context("forkserver").Process(
            target=_child_main, args=(args, setup, dict(os.environ), Path(folder))
        )
        process.start()
        try:
            yield process, Path(folder)
        finally:
            process.kill()
            process.join()


def forked_command(args, setup):
    """Run the picklable `setup`, then the command, in a new process. Signal N gives status -N."""
    with forked_process(args, setup) as (process, folder):
        process.join()
        out, err = ((folder / name).read_text(encoding="utf-8") for name in ("out", "err"))
    return Result(process.exitcode, out, err)


def keep_remote_code_in(folder):
    """Set HF_MODULES_CACHE, which `transformers` has read when the fork server imported it."""
    from transformers import dynamic_module_utils

    dynamic_module_utils.HF_MODULES_CACHE = os.path.abspath(folder)


def signal_before_call(owner_name, function_name, call_number, signal_number):
    """Patch a function, so that this process gets a signal just before the given call of it."""
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, function_name)
    calls = 0

    def counted(*args, **kwargs):
        nonlocal calls
        calls += 1
        if calls == call_number:
            os.kill(os.getpid(), signal_number)
        return original(*args, **kwargs)

    setattr(owner, function_name, counted)
