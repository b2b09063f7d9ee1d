"""Estimates of a run's time, memory and disk, and the choices of speed that follow from them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from pretrainer.core.config import chosen
from pretrainer.core.console import byte_size, notice, quantity
from pretrainer.core.errors import UserError
from pretrainer.nn.config import Architecture, Kernels, Workload
from pretrainer.nn.loss import CHUNK_LOGITS
from pretrainer.objectives.batches import Batches
from pretrainer.parallel.device import total_memory
from pretrainer.training.config import Config
from pretrainer.training.machine import Machine

# Seconds of training that repay a cold compilation of about 40. It saves an eighth of an fp32
# step, and more where faster products leave the other operations a larger part.
COMPILE_FROM = {"fp32": 300, "bf16": 100, "fp16": 100}
COMPILE_FILL = 0.85  # compiled code pads to one shape, so emptier examples run faster without
CPU_MICRO_TOKENS = 2560  # more rows make products no faster and fall out of the cache
GPU_MICRO_TOKENS = 65536
LONGEST_PRODUCTS = 1024  # beyond this length attention needs the fused kernel's linear memory


def state_bytes(shape: Architecture) -> int:
    """Weights, gradients and two moments in fp32; Muon's single moment leaves some slack."""
    return 16 * shape.weights


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    machine: Machine
    precision: str

    def seconds_for(self, shape: Architecture, work: Workload) -> float:
        """A rough time for one example. A budget in minutes is then timed on real steps."""
        if self.device.type == "cpu":
            share = 0.6 if self.precision == "fp32" else 0.35
        else:
            share = 0.45 * min(1, shape.width / 1024)  # narrow products leave a GPU idle
        return shape.flops(work) / (share * self.machine.peak(self.precision))

    def holds(self, shape: Architecture) -> bool:
        return state_bytes(shape) <= 0.6 * total_memory(self.device)

    def _activation_bytes(self, shape: Architecture, recompute: bool) -> float:
        """Per token, kept for the backward pass."""
        block = (14 * shape.width + 4 * shape.ffn_width) * (4 if self.precision == "fp32" else 3)
        return block + max(shape.layers, 1.5 * shape.decoder_layers) * (
            4 * shape.width if recompute else block
        )

    def choose_speed(self, config: Config, shape: Architecture, batches: Batches) -> Config:
        """Fill in the keys that change speed and rounding, but not the result."""
        train, work, longest = config.train, batches.work, batches.longest
        batch, cpu = int(train.batch_size), self.device.type == "cpu"
        room = 0.75 * total_memory(self.device) - state_bytes(shape)
        room -= 16 * CHUNK_LOGITS["cpu" if cpu else "accelerator"]
        least = chosen(train.micro_batch_size, 1) * longest * self._activation_bytes(shape, False)
        recompute = chosen(train.activation_checkpointing, least > room)
        most = (CPU_MICRO_TOKENS if cpu else GPU_MICRO_TOKENS) / work.tokens
        most = min(most, room / self._activation_bytes(shape, recompute) / longest) // 1
        even = max(n for n in range(1, batch + 1) if n == 1 or (n <= most and batch % n == 0))
        micro = even if even >= min(most, batch) / 2 else int(most)
        seconds = (train.steps or 0) * batch * self.seconds_for(shape, work)
        worth = self.device.type != "mps" and seconds >= COMPILE_FROM[self.precision]
        worth &= work.tokens >= COMPILE_FILL * longest and shape.encoder == "transformer"
        worth &= not (cpu and "relative" in shape.positions)  # its backward pass compiles badly
        return config.replace(
            train=train.replace(
                micro_batch_size=min(batch, chosen(train.micro_batch_size, micro)),
                activation_checkpointing=recompute,
                compile=chosen(train.compile, worth),
            )
        )

    def require_room(self, config: Config, shape: Architecture, out: Path, kept: int) -> None:
        """Refuse a run that cannot fit. `kept` checkpoints are on the disk already."""
        memory = total_memory(self.device)
        if (needed := 12 * shape.weights) > memory:
            raise UserError(
                f"model: {quantity(shape.weights)} parameters need at least {byte_size(needed)} to "
                f"train, and this {self.device.type} has {byte_size(memory)}. "
                "Choose a smaller model.size, model.layers or model.width."
            )
        moments = 2 * shape.weights - (shape.block_weights if config.optim.name == "muon" else 0)
        one, free = 4 * (shape.weights + moments), shutil.disk_usage(out).free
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


def choose_kernels(config: Config, shape: Architecture, device: str, matmul: str) -> Kernels:
    compiled, attention = config.train.compile is True, "sdpa"
    unfused = shape.dropout or "relative" in shape.positions  # the CPU's kernel takes neither
    if (compiled or unfused) and device == "cpu" and int(config.data.seq_len) <= LONGEST_PRODUCTS:
        attention = "products"
    plain = not (shape.dropout or shape.biased or shape.residual_attention)
    if compiled and device == "cuda" and config.data.isolate_documents and plain:
        attention = "flex"
    return Kernels.parse(
        {
            "matmul": matmul if config.train.precision == "fp32" else "torch",
            "attention": attention,
            "loss": "chunked",
            "compile": compiled,
            "recompute": config.train.activation_checkpointing,
        }
    )
