"""Estimates of a run's time and memory, and the choices of speed that follow from them."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from pretrainer.core.config import value_or
from pretrainer.core.console import byte_size, quantity
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import Workload, count_flops, count_parameters
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.parallel.config import ParallelDims, build_parallel_dims, divisors
from pretrainer.training.config import Config
from pretrainer.training.planning.device_profile import Machine
from pretrainer.training.planning.gpu_specs import stated_flops
from pretrainer.training.planning.memory import Footprint

# Seconds of training that repay a cold compilation of about 40. It saves an eighth of an fp32
# step, and more where faster products leave the other operations a larger part.
COMPILE_FROM = {"fp32": 300, "bf16": 100, "fp16": 100}
COMPILE_FILL = 0.85  # compiled code pads to one shape, so emptier examples run faster without
# More rows make products no faster and fall out of the cache. A large model gains little beyond
# the first number, so it gets only as many as keep its activations within CPU_ACTIVATIONS.
CPU_MICRO_TOKENS, CPU_ACTIVATIONS = (1024, 2560), 1e9
GPU_MICRO_TOKENS = 65536
USABLE_MEMORY = 0.85  # the share of a device that `auto` plans to fill
WORTH_SHARDING = 0.25  # the share of a device's memory that the weights and their state take
BACKGROUND_FROM = 2**26  # bytes of a checkpoint; a smaller one is written in a moment


@dataclass(frozen=True)
class Hardware:
    """One rank's device, and the layout of all of them."""

    device: torch.device
    machine: Machine
    precision: str
    memory: float  # of the device, or this rank's share of it
    host_memory: float  # this rank's share
    dims: ParallelDims = field(default_factory=ParallelDims)
    native: bool = False  # whether every rank has the kernels in C, in this precision

    @property
    def name(self) -> str:
        """A run keeps its choices of speed while this stays the same."""
        return self.machine.name + (f"; {self.dims}" if self.dims != ParallelDims() else "")

    def seconds_for(self, arch: Architecture, work: Workload) -> float:
        """A rough time for one example. A budget in minutes is then timed on real steps."""
        if self.device.type == "cpu":
            share = 0.6 if self.precision == "fp32" else 0.35
        else:
            share = 0.45 * min(1, arch.hidden_size / 1024)  # narrow products leave a GPU idle
        return count_flops(arch, work) / (
            share * self.machine.peak(self.precision) * self.dims.world_size
        )

    def holds(self, arch: Architecture) -> bool:
        return 16 * count_parameters(arch) <= 0.6 * self.memory * self.dims.world_size

    def laid_out(self, config: Config, arch: Architecture) -> Self:
        """Settle `parallel.shard=auto`, now that the model is known."""
        layout = self.dims
        large = 16 * count_parameters(arch) / (layout.tp * layout.pp) > WORTH_SHARDING * self.memory
        return replace(self, dims=build_parallel_dims(config.parallel, layout.world_size, large))

    def footprint(self, config: Config, arch: Architecture) -> Footprint:
        cpu, compiled = self.device.type == "cpu", config.train.compile is True
        native = self.native and not arch.hf_model
        optimizer = str(config.optim.name)
        return Footprint(arch, self.dims, optimizer, self.precision, cpu, compiled, native)

    def peak_flops(self) -> tuple[float, str]:
        """Return the FLOP/s of one rank that MFU is a share of, and where that figure is from."""
        if self.device.type == "cuda" and (
            stated := stated_flops(self.machine.name, self.precision)
        ):
            return stated, "the maker's dense peak"
        return self.machine.peak(self.precision), "the measured matmul peak"

    def micro_batch(self, config: Config, most: float) -> int:
        """Return the user's micro-batch size, or one of up to `most` that splits a step evenly."""
        train, stages = config.train, self.dims.pp
        own = -(-int(train.batch_size) // self.dims.dp)
        if stages > 1:  # equal ones, and enough of them to keep the stages busy
            most = value_or(train.micro_batch_size, min(most, own / (4 * stages)))
            return max(n for n in divisors(own) if n == 1 or n <= min(most, own / stages))
        even = max(n for n in divisors(own) if n == 1 or n <= most)
        return min(
            own, value_or(train.micro_batch_size, even if even >= min(most, own) / 2 else int(most))
        )

    def _worth_compiling(self, config: Config, arch: Architecture, batches: BatchSampler) -> bool:
        if self.device.type == "mps" or arch.encoder != "transformer":
            return False
        if arch.hf_model:  # nobody knows whether it compiles
            return False
        if self.device.type == "cpu" and "relative" in arch.positions.kinds:
            return False  # its backward pass compiles badly
        if self.native and self.precision == "fp32":
            return False  # little is left to fuse
        train, work = config.train, batches.work
        seconds = (train.steps or 0) * int(train.batch_size) * self.seconds_for(arch, work)
        filled = work.tokens >= COMPILE_FILL * batches.longest
        return filled and seconds >= COMPILE_FROM[self.precision]

    def choose_speed(self, config: Config, arch: Architecture, batches: BatchSampler) -> Config:
        """Fill in the keys that change speed and rounding, but not the result."""
        compiled = value_or(config.train.compile, self._worth_compiling(config, arch, batches))
        train, longest = config.train.replace(compile=compiled), batches.longest
        footprint = self.footprint(config.replace(train=train), arch)

        def examples_that_fit(recompute: bool) -> float:
            room = (
                USABLE_MEMORY * self.memory
                - footprint.static
                - footprint.forward_buffers(recompute)
            )
            return room / footprint.activations(1, longest, recompute)

        too_large = examples_that_fit(False) < value_or(train.micro_batch_size, 1)
        recompute = value_or(train.activation_checkpointing, too_large)
        tokens: float = GPU_MICRO_TOKENS
        if footprint.cpu:
            fitting = CPU_ACTIVATIONS / footprint.activations(1, 1, recompute)
            tokens = min(max(fitting, CPU_MICRO_TOKENS[0]), CPU_MICRO_TOKENS[1])
        if batches.objective.is_contrastive:  # in several parts, each would go forward twice
            tokens = math.inf
        most = min(tokens / batches.work.tokens, examples_that_fit(recompute)) // 1
        size = self.micro_batch(config, most)
        return config.replace(
            train=train.replace(micro_batch_size=size, activation_checkpointing=recompute)
        )

    def saves_in_background(self, config: Config, arch: Architecture) -> bool:
        footprint = self.footprint(config, arch)
        taken = footprint.state if footprint.cpu or self.dims.offload else 0
        fits = taken + footprint.snapshot < 0.5 * self.host_memory
        return value_or(
            config.checkpoint.background, fits and footprint.checkpoint >= BACKGROUND_FROM
        )

    def require_memory(self, config: Config, arch: Architecture) -> None:
        offload, ranks = self.dims.offload, self.dims.world_size
        memory, needed = (
            self.host_memory if offload else self.memory,
            self.footprint(config, arch).state,
        )
        if needed > memory:
            where = (
                f"this {'machine' if offload else self.device.type}" if ranks == 1 else "each rank"
            )
            more = "more ranks with parallel.shard=true, or " * (self.device.type == "cuda")
            raise UserError(
                f"model: {quantity(count_parameters(arch))} parameters need at least {byte_size(needed)} to "
                f"train, and {where} has {byte_size(memory)}. "
                f"Choose {more}a smaller model.size, model.layers or model.width."
            )
