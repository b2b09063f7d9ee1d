"""Saves time in every Python process that a test starts. conftest.py puts it on PYTHONPATH."""

import atexit
import gc
import os
import sys
from contextlib import suppress

gc.set_threshold(100_000)  # a full collection walks all of torch and transformers
atexit.register(gc.freeze)  # and so do those at the exit
os.fsync = lambda descriptor: None  # no test cuts the power

# When ranks outnumber the cores, gloo's network thread preempts the holder of a lock, and then
# spins on that lock. Under this policy, which the ranks inherit, a waking thread preempts none.
if sys.platform == "linux" and "multiprocessing.forkserver" in sys.orig_argv[-1]:
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
