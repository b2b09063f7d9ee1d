from functools import partial

import pytest
import torch

from gpu_support import DEVICE


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    """Reset the compiler. On a CPU, only trace, since CPU kernels say nothing about a GPU's."""
    torch.compiler.reset()
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
