"""Imported by the fork server, so that no trial has to import `transformers` for its export.

That import is most of a tiny trial's cost. It may initialise a GPU's driver, which a forked process
cannot use, so it is left to the trials wherever there is a GPU.
"""

import importlib
import sys
from contextlib import suppress

import torch

MODULES = ("modeling_utils", "models.auto.modeling_auto", "models.auto.tokenization_auto")

if sys.platform == "linux" and not torch.cuda.device_count():  # this count initialises nothing
    with suppress(Exception):  # an error would end the server, whereas a trial reports it
        for module in MODULES:
            importlib.import_module(f"transformers.{module}")
