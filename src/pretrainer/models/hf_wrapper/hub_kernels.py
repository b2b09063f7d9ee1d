"""Keeping `transformers` from downloading kernels, which are code, and running them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


def _unavailable(name: str, *arguments: Any, **options: Any) -> None:
    raise FileNotFoundError(f"Pretrainer does not download the kernel {name}")


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Make the Hub's kernels seem absent, so that a class takes its PyTorch code.

    GPT-Neo asks for one as it is imported, and RWKV, YOSO and MRA as they are built on a GPU.
    None of them heeds `USE_HUB_KERNELS`.
    """
    if find_spec("kernels") is None:
        yield
        return
    with (
        patch("transformers.integrations.hub_kernels.get_kernel_hub", _unavailable, create=True),
        patch("kernels.get_kernel", _unavailable),
    ):
        yield
