"""Runs commands on the simulated GPU, in separate processes because installing it is permanent."""

import gc
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from multiprocessing import get_context

import torch

from pretrainer.parallel import spawn
from pretrainer.training import launch
from pretrainer.training.load_config import load_config

import simulated_gpu
from simulated_gpu import state
from support import command


def _start():
    simulated_gpu.install()
    gc.freeze()


def _observed(hooks, work):
    """Return the result of `work`, its number of steps on the device, and their host syncs."""
    state.steps, state.hooks = 0, hooks
    state.waits.clear()
    return work(), state.steps, dict(state.waits)


def _command(folder, environment, args, hooks):
    os.chdir(folder)
    os.environ.update(environment)
    return _observed(hooks, partial(command, *args))


@contextmanager
def one_device():
    """Yield a function like `command`. Its `hooks` see each operation on the device."""
    spawn.start_fork_server(launch.PRELOAD)
    with ProcessPoolExecutor(1, get_context("forkserver"), _start) as pool:

        def run(*args, hooks=()):
            return pool.submit(_command, os.getcwd(), dict(os.environ), args, hooks).result()

        yield run


def _rank(args, hooks, rank_info, *rest):
    _start()
    with redirect_stderr(log := StringIO()):
        work = partial(
            launch._train_in_process_group, load_config(None, args), (), rank_info, *rest
        )
        _, steps, waits = _observed(hooks.get(rank_info.rank, ()), work)
    assert steps and not waits, f"rank {rank_info.rank} took {steps} steps, and waited: {waits}"
    return log.getvalue()


def several_devices(count, args, hooks=None):
    """Train on real ranks over gloo, each with a device of its own, and return rank 0's log."""
    work = partial(_rank, list(map(str, args[1:])), hooks or {})
    return spawn.run_ranks(work, count, launch.PRELOAD, needs_main=False)


def out_of_memory_above(limit, op, args, kwargs):
    """A hook for a device that runs out of memory once it embeds more than `limit` examples."""
    if op is torch.ops.aten.embedding.default and len(args[1]) > limit:
        raise torch.OutOfMemoryError("The simulated GPU is out of memory.")


def needs_checkpointing(op, args, kwargs):
    """A hook for a device on which a training block fits only under activation checkpointing."""
    frame, names = sys._getframe(), set()
    while op is torch.ops.aten.mm.default and (frame := frame.f_back):
        names.add(frame.f_code.co_name)
    training = state.in_step or "_fit_to_device" in names
    if training and "compute" in names and not {"checkpoint", "backward"} & names:
        raise torch.OutOfMemoryError("The simulated GPU is out of memory.")


def require_fp32_gates(op, args, kwargs):
    """A hook that fails if a recurrent layer's sigmoids run in less than fp32."""
    if getattr(op, "overloadpacket", op) in (torch.ops.aten.sigmoid, torch.ops.aten.tanh):
        assert args[0].dtype == torch.float32, f"{op} in {args[0].dtype}"


def reads_a_value(op, args, kwargs):
    """A hook that causes a host sync in each step, to show that one is detected."""
    if op is torch.ops.aten.embedding.default:
        args[1].max().item()


def require_prefetched_replays(op, args, kwargs):
    """A hook that fails if a step after the first pins a batch or launches the model's kernels."""
    if state.in_step and state.steps > 1 and not state.capturing:
        assert op is not torch.ops.aten.embedding.default
        assert op != "pin_memory" or threading.current_thread() is not threading.main_thread()
