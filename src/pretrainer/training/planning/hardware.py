"""Describes the devices that a run trains on, and estimates their speed."""

from dataclasses import dataclass

import torch

from pretrainer.core.config import value_or
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import (
    Workload,
    count_flops,
    count_inactive_parameters,
    count_teacher_flops,
)
from pretrainer.nn.native import library
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.device import DTYPES, pick_device, total_memory
from pretrainer.training.config import TrainConfig
from pretrainer.training.planning.device_profile import DeviceProfile, profile
from pretrainer.training.planning.gpu_specs import datasheet_flops

# A mixture's speed over that of a dense model with its active parameters. The CPU's is measured.
# The GPU's lies between what OLMoE (0.63) and nanochat (0.76) report.
EXPERT_EFFICIENCY = {"cpu": 0.8, "gpu": 0.7}


@dataclass(frozen=True)
class Hardware:
    """One rank's device, and the number of ranks."""

    device: torch.device
    profile: DeviceProfile
    precision: str  # of the forward and backward passes
    memory: float  # bytes of the GPU, or of this rank's share of a CPU's memory
    host_memory: float  # bytes of this rank's share
    world_size: int = 1
    local_size: int = 1  # the ranks on this machine
    native: bool = False  # whether every rank has the kernels in C for this precision
    from_datasheet: bool = False  # whether the profile's speeds are the maker's, and not measured


def find_hardware(train: TrainConfig, comm: Comm = SINGLE_PROCESS) -> Hardware:
    """Measure the device. Every rank uses rank 0's measurements, so that all choose alike."""
    device = pick_device(train.device, "train.device")
    cpu = torch.device("cpu")
    measured, memory, host_memory = comm.broadcast_object(
        lambda: [
            profile(device).model_dump(),
            total_memory(device) / (comm.local_size if device == cpu else 1),
            total_memory(cpu) / comm.local_size,
        ]
    )
    measured = DeviceProfile.parse(measured)
    precision = value_or(train.precision, measured.precision)
    native = device == cpu and all(map(library.available, (torch.float32, DTYPES[precision])))
    native = all(comm.all_gather_object(native))
    return Hardware(
        device, measured, precision, memory, host_memory, comm.size, comm.local_size, native
    )


def device_label(hardware: Hardware, dims: ParallelDims) -> str:
    """Name the device and the parallel layout. A resume keeps its speed settings if these match."""
    name = hardware.profile.name
    return name if dims == ParallelDims() else f"{name}; {dims}"


def peak_flops(hardware: Hardware) -> tuple[float, str]:
    """Return one rank's peak FLOP/s, which is MFU's denominator, and where the figure is from."""
    if hardware.device.type == "cuda" and (
        flops := datasheet_flops(hardware.profile.name, hardware.precision)
    ):
        return flops, "the maker's dense peak"
    return hardware.profile.peak(hardware.precision), "the measured matmul peak"


def _expected_flops(hardware: Hardware, arch: Architecture) -> float:
    """Return the FLOP/s that all ranks together can be expected to reach on a model."""
    if hardware.device.type == "cpu":
        mfu = 0.6 if hardware.precision == "fp32" else 0.35
    else:
        # Fitted on an H100. In a narrow model, the kernels between the matmuls take longer.
        mfu = 0.85 * arch.hidden_size / (arch.hidden_size + 580)
        if hardware.from_datasheet:
            mfu *= 0.78  # what a large matmul reaches
    if arch.moe.num_experts or count_inactive_parameters(arch):
        mfu *= EXPERT_EFFICIENCY["cpu" if hardware.device.type == "cpu" else "gpu"]
    return mfu * hardware.profile.peak(hardware.precision) * hardware.world_size


def seconds_per_example(hardware: Hardware, arch: Architecture, work: Workload) -> float:
    """Estimate the training time per example, when all ranks work. The estimate is rough."""
    seconds = count_flops(arch, work._replace(teacher=None)) / _expected_flops(hardware, arch)
    if work.teacher:
        seconds += count_teacher_flops(work) / _expected_flops(hardware, work.teacher)
    return seconds
