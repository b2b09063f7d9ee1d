"""Estimates of a run's time and memory, and the choices of speed that follow from them."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from pretrainer.core.config import chosen
from pretrainer.core.console import byte_size, quantity
from pretrainer.core.errors import UserError
from pretrainer.nn.config import Architecture, Workload
from pretrainer.objectives.batch_sampler import Batches
from pretrainer.parallel.config import RankLayout, divisors, lay_out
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
    layout: RankLayout = field(default_factory=RankLayout)
    native: bool = False  # whether every rank has the kernels in C, in this precision

    @property
    def name(self) -> str:
        """A run keeps its choices of speed while this stays the same."""
        return self.machine.name + (f"; {self.layout}" if self.layout != RankLayout() else "")

    def seconds_for(self, shape: Architecture, work: Workload) -> float:
        """A rough time for one example. A budget in minutes is then timed on real steps."""
        if self.device.type == "cpu":
            share = 0.6 if self.precision == "fp32" else 0.35
        else:
            share = 0.45 * min(1, shape.width / 1024)  # narrow products leave a GPU idle
        return shape.flops(work) / (share * self.machine.peak(self.precision) * self.layout.ranks)

    def holds(self, shape: Architecture) -> bool:
        return 16 * shape.weights <= 0.6 * self.memory * self.layout.ranks

    def laid_out(self, config: Config, shape: Architecture) -> Self:
        """Settle `parallel.shard=auto`, now that the model is known."""
        layout = self.layout
        large = (
            16 * shape.weights / (layout.tensor * layout.pipeline) > WORTH_SHARDING * self.memory
        )
        return replace(self, layout=lay_out(config.parallel, layout.ranks, large))

    def footprint(self, config: Config, shape: Architecture) -> Footprint:
        cpu, compiled = self.device.type == "cpu", config.train.compile is True
        native = self.native and not shape.foreign
        optimizer = str(config.optim.name)
        return Footprint(shape, self.layout, optimizer, self.precision, cpu, compiled, native)

    def peak_flops(self) -> tuple[float, str]:
        """Return the FLOP/s of one rank that MFU is a share of, and where that figure is from."""
        if self.device.type == "cuda" and (
            stated := stated_flops(self.machine.name, self.precision)
        ):
            return stated, "the maker's dense peak"
        return self.machine.peak(self.precision), "the measured matmul peak"

    def micro_batch(self, config: Config, most: float) -> int:
        """Return the user's micro-batch size, or one of up to `most` that splits a step evenly."""
        train, stages = config.train, self.layout.pipeline
        own = -(-int(train.batch_size) // self.layout.data)
        if stages > 1:  # equal ones, and enough of them to keep the stages busy
            most = chosen(train.micro_batch_size, min(most, own / (4 * stages)))
            return max(n for n in divisors(own) if n == 1 or n <= min(most, own / stages))
        even = max(n for n in divisors(own) if n == 1 or n <= most)
        return min(
            own, chosen(train.micro_batch_size, even if even >= min(most, own) / 2 else int(most))
        )

    def _worth_compiling(self, config: Config, shape: Architecture, batches: Batches) -> bool:
        if self.device.type == "mps" or shape.encoder != "transformer":
            return False
        if shape.foreign:  # nobody knows whether it compiles
            return False
        if self.device.type == "cpu" and "relative" in shape.positions:
            return False  # its backward pass compiles badly
        if self.native and self.precision == "fp32":
            return False  # little is left to fuse
        train, work = config.train, batches.work
        seconds = (train.steps or 0) * int(train.batch_size) * self.seconds_for(shape, work)
        filled = work.tokens >= COMPILE_FILL * batches.longest
        return filled and seconds >= COMPILE_FROM[self.precision]

    def choose_speed(self, config: Config, shape: Architecture, batches: Batches) -> Config:
        """Fill in the keys that change speed and rounding, but not the result."""
        compiled = chosen(config.train.compile, self._worth_compiling(config, shape, batches))
        train, longest = config.train.replace(compile=compiled), batches.longest
        footprint = self.footprint(config.replace(train=train), shape)

        def examples_that_fit(recompute: bool) -> float:
            room = USABLE_MEMORY * self.memory - footprint.resting - footprint.passing(recompute)
            return room / footprint.activations(1, longest, recompute)

        too_large = examples_that_fit(False) < chosen(train.micro_batch_size, 1)
        recompute = chosen(train.activation_checkpointing, too_large)
        tokens: float = GPU_MICRO_TOKENS
        if footprint.cpu:
            fitting = CPU_ACTIVATIONS / footprint.activations(1, 1, recompute)
            tokens = min(max(fitting, CPU_MICRO_TOKENS[0]), CPU_MICRO_TOKENS[1])
        if batches.objective.compares:  # in several parts, each would go forward twice
            tokens = math.inf
        most = min(tokens / batches.work.tokens, examples_that_fit(recompute)) // 1
        size = self.micro_batch(config, most)
        return config.replace(
            train=train.replace(micro_batch_size=size, activation_checkpointing=recompute)
        )

    def saves_in_background(self, config: Config, shape: Architecture) -> bool:
        footprint = self.footprint(config, shape)
        taken = footprint.state if footprint.cpu or self.layout.offload else 0
        fits = taken + footprint.snapshot < 0.5 * self.host_memory
        return chosen(
            config.checkpoint.background, fits and footprint.checkpoint >= BACKGROUND_FROM
        )

    def require_memory(self, config: Config, shape: Architecture) -> None:
        offload, ranks = self.layout.offload, self.layout.ranks
        memory, needed = (
            self.host_memory if offload else self.memory,
            self.footprint(config, shape).state,
        )
        if needed > memory:
            where = (
                f"this {'machine' if offload else self.device.type}" if ranks == 1 else "each rank"
            )
            more = "more ranks with parallel.shard=true, or " * (self.device.type == "cuda")
            raise UserError(
                f"model: {quantity(shape.weights)} parameters need at least {byte_size(needed)} to "
                f"train, and {where} has {byte_size(memory)}. "
                f"Choose {more}a smaller model.size, model.layers or model.width."
            )
