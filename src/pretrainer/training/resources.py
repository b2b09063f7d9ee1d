"""Estimates of a run's time, memory and disk, and the choices of speed that follow from them."""

import math
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch

from pretrainer.core.config import chosen
from pretrainer.core.console import byte_size, notice, quantity
from pretrainer.core.errors import UserError
from pretrainer.nn.config import Architecture, Workload
from pretrainer.objectives.batches import Batches
from pretrainer.parallel.config import RankLayout, divisors, lay_out
from pretrainer.training.config import Config
from pretrainer.training.machine import Machine
from pretrainer.training.memory import Footprint

# Seconds of training that repay a cold compilation of about 40. It saves an eighth of an fp32
# step, and more where faster products leave the other operations a larger part.
COMPILE_FROM = {"fp32": 300, "bf16": 100, "fp16": 100}
COMPILE_FILL = 0.85  # compiled code pads to one shape, so emptier examples run faster without
# More rows make products no faster and fall out of the cache. A large model gains little beyond
# the first number, so it gets only as many as keep its activations within CPU_ACTIVATIONS.
CPU_MICRO_TOKENS, CPU_ACTIVATIONS = (1024, 2560), 1e9
GPU_MICRO_TOKENS = 65536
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
        cpu = self.device.type == "cpu"
        return Footprint(shape, self.layout, str(config.optim.name), self.precision, cpu)

    def _micro_batch(self, config: Config, most: float) -> int:
        train, stages = config.train, self.layout.pipeline
        own = -(-int(train.batch_size) // self.layout.data)
        if stages > 1:  # equal ones, and enough of them to keep the stages busy
            most = chosen(train.micro_batch_size, min(most, own / (4 * stages)))
            return max(n for n in divisors(own) if n == 1 or n <= min(most, own / stages))
        even = max(n for n in divisors(own) if n == 1 or n <= most)
        return min(
            own, chosen(train.micro_batch_size, even if even >= min(most, own) / 2 else int(most))
        )

    def choose_speed(self, config: Config, shape: Architecture, batches: Batches) -> Config:
        """Fill in the keys that change speed and rounding, but not the result."""
        train, work, longest = config.train, batches.work, batches.longest
        cpu, footprint = self.device.type == "cpu", self.footprint(config, shape)
        room = 0.85 * self.memory - footprint.resting - footprint.passing
        least = footprint.activations(chosen(train.micro_batch_size, 1), longest, False)
        recompute = chosen(train.activation_checkpointing, least > room)
        fitting = CPU_ACTIVATIONS / footprint.activations(1, 1, recompute)
        fewest, usual = CPU_MICRO_TOKENS
        most = (min(max(fitting, fewest), usual) if cpu else GPU_MICRO_TOKENS) / work.tokens
        if batches.objective.compares:  # in several parts, each would go forward twice
            most = math.inf
        most = min(most, room / footprint.activations(1, longest, recompute)) // 1
        seconds = (train.steps or 0) * int(train.batch_size) * self.seconds_for(shape, work)
        worth = self.device.type != "mps" and seconds >= COMPILE_FROM[self.precision]
        worth &= work.tokens >= COMPILE_FILL * longest and shape.encoder == "transformer"
        worth &= not (cpu and "relative" in shape.positions)  # its backward pass compiles badly
        worth &= not (self.native and self.precision == "fp32")  # little is left to fuse
        worth &= not shape.foreign  # nobody knows whether it compiles
        return config.replace(
            train=train.replace(
                micro_batch_size=self._micro_batch(config, most),
                activation_checkpointing=recompute,
                compile=chosen(train.compile, worth),
            )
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

    def require_disk(self, config: Config, shape: Architecture, out: Path, kept: int) -> None:
        """`kept` checkpoints are on the disk already."""
        one, free = self.footprint(config, shape).checkpoint, shutil.disk_usage(out).free
        if free < one:
            raise UserError(
                f"out: {out} has {byte_size(free)} free, and one checkpoint needs "
                f"{byte_size(one)}. Free some space, or name a folder on another disk."
            )
        if free < (peak := one * (config.checkpoint.keep + 1 - kept)):
            notice(
                f"Warning: checkpoints will need up to {byte_size(peak)}, and {out} has "
                f"{byte_size(free)} free. Free some space, or lower checkpoint.keep."
            )
