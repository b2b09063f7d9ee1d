"""The `parallel` config section, and the parallel dimensions that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.core.errors import UserError


class ParallelConfig(Section):
    processes: Count = 1
    """The number of ranks to start on this machine, unless a launcher has started them."""
    shard: bool | Auto = "auto"
    """Whether to shard weights and optimizer state with FSDP. `false` uses DDP."""
    replicas: Count = 1
    """The number of HSDP replicas. Each is a group of ranks that shards one copy of the model."""
    tensor: Count = 1
    """The tensor-parallel size: the number of ranks that split each Transformer block."""
    pipeline: Count = 1
    """The pipeline-parallel size: the number of stages that the layers are split into."""
    offload: bool = False
    """Whether to offload the FSDP shards and the optimizer step to the CPU."""
    timeout: float = Field(default=600, ge=1)
    """The number of seconds without progress after which a rank counts as hung."""

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.shard is False and (self.offload or self.replicas > 1):
            key = "offload" if self.offload else "replicas"
            raise ValueError(f"parallel.{key} is a way of sharding. Remove parallel.shard=false.")
        return self


@dataclass(frozen=True)
class ParallelDims:
    """The size of each parallel dimension.

    The last dimensions vary fastest over the ranks, so their groups stay within a machine.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    offload: bool = False

    @property
    def dp(self) -> int:
        """The data-parallel size: the number of ranks that read different examples."""
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.tp

    @property
    def sharded(self) -> bool:
        """Whether the model is wrapped in FSDP."""
        return self.dp_shard > 1 or self.offload

    @property
    def splits_model(self) -> bool:
        """Whether FSDP, tensor or pipeline parallelism leaves no rank with the whole model."""
        return self.sharded or self.pp * self.tp > 1

    def as_config_keys(self) -> dict[str, int | bool]:
        """Return the sizes under the names that `plan --json` shows."""
        return {
            "pipeline": self.pp,
            "replicas": self.dp_replicate,
            "shards": self.dp_shard,
            "tensor": self.tp,
            "offload": self.offload,
        }

    def __str__(self) -> str:
        """Describe the dimensions. run.json stores this text, and resuming compares it."""
        sizes = {
            "replicas": self.dp_replicate,
            "shards": self.dp_shard,
            "tensor-parallel": self.tp,
            "pipeline stages": self.pp,
        }
        parts = [f"{size} {name}" for name, size in sizes.items() if size > 1]
        text = " x ".join(parts) or "1 process"
        return f"{text}, offloaded" if self.offload else text


def format_nearest(target: int, choices: Iterable[int]) -> str:
    """Format the closest choices on either side of `target`, such as "2 or 4"."""
    options = sorted(choices)
    below = [option for option in options if option < target]
    above = [option for option in options if option >= target]
    return " or ".join(map(str, below[-1:] + above[:1]))


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def format_multiples(target: int, unit: int) -> str:
    """Format the positive multiples of `unit` on either side of `target`, such as "8 or 16"."""
    below = target // unit * unit
    return format_nearest(target, [below, below + unit] if below else [unit])


def build_parallel_dims(config: ParallelConfig, ranks: int, large: bool = False) -> ParallelDims:
    """Divide `ranks` among the parallel dimensions, or raise an error if they do not divide.

    `large` says whether the model is big enough for `parallel.shard=auto` to choose FSDP.
    """
    remaining = ranks
    for key in ("tensor", "pipeline", "replicas"):
        size = getattr(config, key)
        if remaining % size:
            available = "1 rank" if ranks == 1 else f"{ranks} ranks"
            if remaining != ranks:
                available = f"the {remaining} groups that {available} leave"
            unit = config.tensor * config.pipeline * config.replicas
            raise UserError(
                f"parallel.{key}: {size} does not divide {available}. Set it to "
                f"{format_nearest(size, divisors(remaining))}, or run "
                f"{format_multiples(ranks, unit)} ranks with parallel.processes or your launcher."
            )
        remaining //= size
    use_fsdp = value_or(config.shard, large or config.offload or config.replicas > 1)
    dp_shard = remaining if use_fsdp else 1
    dp_replicate = remaining * config.replicas // dp_shard
    return ParallelDims(config.pipeline, dp_replicate, dp_shard, config.tensor, config.offload)
