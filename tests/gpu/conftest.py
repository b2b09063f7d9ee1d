from functools import partial

import pytest
import torch

from gpu_support import DEVICE


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    """A rehearsal traces every graph, but generates no code, since a CPU's is not a GPU's."""
    torch.compiler.reset()
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
