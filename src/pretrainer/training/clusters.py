"""The machines that `plan` can be told about."""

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
