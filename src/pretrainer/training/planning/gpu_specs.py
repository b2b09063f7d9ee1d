"""The machines that `plan` can be told about."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, PositiveFloat

from pretrainer.core.config import Count, Section
from pretrainer.core.errors import suggest


class Gpu(NamedTuple):
    gigabytes: float
    teraflops: float  # its maker's dense figure, in `precision`
    precision: str = "bf16"


GPUS = {
    "v100": Gpu(32, 125, "fp16"),
    "a100-40": Gpu(40, 312),
    "a100": Gpu(80, 312),
    "l40s": Gpu(48, 362),
    "rtx4090": Gpu(24, 165),
    "h100": Gpu(80, 989),
    "h200": Gpu(141, 989),
    "b200": Gpu(180, 2250),
}


# The dense TFLOP/s of cards that share a model number with one above, but not its speed.
_VARIANTS = {
    ("h100", "pcie"): 756,
    ("h100", "nvl"): 835,
    ("h200", "nvl"): 835,
    ("v100", "pcie"): 112,
}


def stated_flops(device_name: str, precision: str) -> float | None:
    """Return the maker's peak FLOP/s for a card as CUDA names it, or None if that is not known."""
    words = set(re.split(r"[ -]", device_name.lower().replace("rtx ", "rtx")))
    model = next((name for name in GPUS if name in words), None)
    if model is None or words & {"mig", "laptop", "d"}:  # a slice of a card, or a slower card
        return None
    if precision not in ("fp16", GPUS[model].precision):
        return None
    variant = next((x for names, x in _VARIANTS.items() if words >= set(names)), None)
    return (variant or GPUS[model].teraflops) * 1e12


def _known(name: str) -> str:
    if (name := name.lower()) not in GPUS:
        raise ValueError(
            f"{name!r} is not known. {suggest(name, GPUS)} For any other, name the nearest and "
            "give --memory and --teraflops."
        )
    return name


class Cluster(Section):
    """Without a `gpu`, it is this machine, or H100s if the config wants CUDA and there is none."""

    devices: Count | None = None
    gpu: Annotated[str, AfterValidator(_known)] | None = None
    per_node: Count = 8
    memory: PositiveFloat | None = None  # GB of each device
    teraflops: PositiveFloat | None = None
