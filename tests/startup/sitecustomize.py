"""Saves time in every Python process that a test starts. conftest.py puts it on PYTHONPATH."""

import atexit
import gc
import os

gc.set_threshold(100_000)  # a full collection walks all of torch and transformers
atexit.register(gc.freeze)  # and so do those at the exit
os.fsync = lambda descriptor: None  # no test cuts the power
