"""Shortens work that most commands repeat. The test process and the fork server import it.

A command in a new interpreter does that work in full, and so does a test with `no_shortcuts`.
"""

import os
import threading
from functools import cache
from pathlib import Path

from pretrainer.cli import parser
from pretrainer.core.files import atomic, value_digest
from pretrainer.data.media import image_tokenizer
from pretrainer.nn.linear import matmul_backend_available
from pretrainer.training.planning import device_profile
from pretrainer.training.report import samples

ORIGINALS = {}


def _replace(module, name, value):
    ORIGINALS[module, name] = getattr(module, name)
    setattr(module, name, value)


def _measure_cpu_once(name):
    """Time the CPU's matmuls once a session, and not again for each empty cache or `doctor`."""
    key = value_digest(name, matmul_backend_available("native"))
    path = Path(os.environ["TEST_CPU_PROFILES"], key)
    if not path.exists():
        measured = ORIGINALS[device_profile, "_measure_cpu"](name)
        with atomic(path) as temporary:
            temporary.write_text(measured.model_dump_json())
    return device_profile.DeviceProfile.model_validate_json(path.read_text())


@cache
def _parser_of(thread):
    """Return a thread's own parser, since argparse changes a parser while it parses."""
    return ORIGINALS[parser, "build_parser"]()


_replace(device_profile, "_measure_cpu", _measure_cpu_once)
_replace(parser, "build_parser", lambda: _parser_of(threading.get_ident()))
_replace(samples, "SAMPLING", samples.SAMPLING.replace(max_new_tokens=4))
_replace(samples, "GREEDY", samples.GREEDY.replace(max_new_tokens=4))
_replace(image_tokenizer, "BATCH_PATCHES", 128)
_replace(image_tokenizer, "MAX_AUTO_STEPS", 10)
