"""Stops `transformers` from downloading kernels from the Hub, since they are executable code."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


def _unavailable(name: str, *arguments: Any, **options: Any) -> None:
    raise FileNotFoundError(f"Pretrainer does not download the kernel {name}")


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Make Hub kernels seem unavailable, so that a class falls back to its PyTorch code.

    GPT-Neo requests one on import, and RWKV, YOSO and MRA when they are built on a GPU. None of
    them respects `USE_HUB_KERNELS`.
    """
    if find_spec("kernels") is None:
        yield
        return
    with (
        patch("transformers.integrations.hub_kernels.get_kernel_hub", _unavailable, create=True),
        patch("kernels.get_kernel", _unavailable),
    ):
        yield
