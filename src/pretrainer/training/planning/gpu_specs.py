"""Datasheet figures of common GPUs, for `pretrainer plan` and for MFU."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, PositiveFloat

from pretrainer.core.config import Count, Section
from pretrainer.core.errors import suggest


class GpuSpec(NamedTuple):
    gigabytes: float
    teraflops: float  # the datasheet's dense peak, in `precision`
    precision: Literal["bf16", "fp16"] = "bf16"
    float8: bool = True


GPUS = {
    "v100": GpuSpec(32, 125, "fp16", float8=False),
    "a100-40": GpuSpec(40, 312, float8=False),
    "a100": GpuSpec(80, 312, float8=False),
    "l40s": GpuSpec(48, 362),
    "rtx4090": GpuSpec(24, 165),
    "h100": GpuSpec(80, 989),
    "h200": GpuSpec(141, 989),
    "b200": GpuSpec(180, 2250),
}


# The dense TFLOP/s of cards that share a model number with one above, but not its speed.
_VARIANTS = {
    ("h100", "pcie"): 756,
    ("h100", "nvl"): 835,
    ("h200", "nvl"): 835,
    ("v100", "pcie"): 112,
}


def datasheet_flops(device_name: str, precision: str) -> float | None:
    """Return the peak FLOP/s of a GPU, given its CUDA device name, or None if it is unknown."""
    words = set(re.split(r"[ -]", device_name.lower().replace("rtx ", "rtx")))
    model = next((name for name in GPUS if name in words), None)
    if model is None or words & {"mig", "laptop", "d"}:  # a slice of a card, or a slower card
        return None
    if precision not in ("fp16", GPUS[model].precision):
        return None
    variant = next((x for names, x in _VARIANTS.items() if words >= set(names)), None)
    return (variant or GPUS[model].teraflops) * 1e12


def _check_gpu_name(name: str) -> str:
    if (name := name.lower()) not in GPUS:
        raise ValueError(
            f"{name!r} is not known. {suggest(name, GPUS)} For any other, name the nearest and "
            "give --memory and --teraflops."
        )
    return name


class Cluster(Section):
    """The cluster that `plan` estimates a run for.

    Without a `gpu`, it is this machine, or H100s if the config asks for CUDA and there is none.
    """

    devices: Count | None = None
    gpu: Annotated[str, AfterValidator(_check_gpu_name)] | None = None
    per_node: Count = 8
    memory: PositiveFloat | None = None  # GB of each device
    teraflops: PositiveFloat | None = None
