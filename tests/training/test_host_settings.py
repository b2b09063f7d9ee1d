"""What a run changes in its process, the garbage collector and the CUDA allocator, it restores."""

import gc
from types import SimpleNamespace

import pytest
import torch

from pretrainer.parallel import device
from pretrainer.training.garbage_collection import aligned_garbage_collection


def test_ranks_collect_all_garbage_only_at_the_same_steps(monkeypatch):
    collections, before = [], gc.get_threshold()
    monkeypatch.setattr(gc, "collect", lambda: collections.append(step))
    with pytest.raises(KeyboardInterrupt), aligned_garbage_collection(2) as after_step:
        assert gc.isenabled() and gc.get_threshold()[:2] == before[:2]
        assert gc.get_threshold()[2] > 10**9 or not before[2]  # some Pythons have no third
        for step in range(700, 2500):
            after_step(step)
        raise KeyboardInterrupt
    assert collections == [1000, 2000]
    assert gc.get_threshold() == before


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("a server", [True]),
        ("a virtual GPU", [True, False]),
        ("WSL", []),
        ("Jetson", []),
        ("PYTORCH_ALLOC_CONF", []),
        ("PYTORCH_CUDA_ALLOC_CONF", []),
    ],
)
def test_segments_expand_only_where_that_is_safe(case, expected, monkeypatch):
    def allocate(*args, **kwargs):
        if case == "a virtual GPU":
            raise RuntimeError("CUDA driver error: operation not supported")

    def configure(text):
        values.append({"expandable_segments:True": True, "expandable_segments:False": False}[text])

    values = []
    for name in device.ALLOCATOR_VARIABLES:
        monkeypatch.setenv(name, "max_split_size_mb:128" if name == case else "")
    monkeypatch.setattr(device, "sys", SimpleNamespace(platform="linux"))
    release = "6.6.87.2-microsoft-standard-WSL2" if case == "WSL" else "6.8.0-generic"
    monkeypatch.setattr(device.platform, "release", lambda: release)
    properties = SimpleNamespace(is_integrated=case == "Jetson")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", configure)
    monkeypatch.setattr(torch, "empty", allocate)
    with device.expandable_segments(torch.device("cuda")):
        assert values == expected
    assert values == ([*expected, False] if expected else [])
