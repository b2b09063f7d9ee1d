"""The `parallel` section, and the layout of the ranks that follows from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from pretrainer.core.config import Auto, Count, Section
from pretrainer.core.errors import UserError


class ParallelConfig(Section):
    processes: Count = 1
    """Ranks to start on this machine, unless a launcher has started them."""
    shard: bool | Auto = "auto"
    """Divide weights and optimizer state among the data-parallel ranks."""
    replicas: Count = 1
    """Groups of ranks that each shard a copy of their own."""
    tensor: Count = 1
    """Ranks that divide each block."""
    pipeline: Count = 1
    """Ranks that divide the layers."""
    offload: bool = False
    """Keep the shards and run the optimizer on the host."""
    timeout: float = Field(default=600, ge=1)
    """Seconds without progress after which a rank counts as hung."""

    @model_validator(mode="after")
    def _sharded_where_needed(self) -> Self:
        if self.shard is False and (self.offload or self.replicas > 1):
            key = "offload" if self.offload else "replicas"
            raise ValueError(f"parallel.{key} is a way of sharding. Remove parallel.shard=false.")
        return self


@dataclass(frozen=True)
class ParallelDims:
    """The ranks as a grid. Its last axes vary fastest, so they stay within a machine."""

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    offload: bool = False

    @property
    def dp(self) -> int:
        """The ranks that read different examples."""
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.tp

    @property
    def sharded(self) -> bool:
        return self.dp_shard > 1 or self.offload

    @property
    def split(self) -> bool:
        """Whether no rank has the whole model at hand."""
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
        words = {
            "replicas": self.dp_replicate,
            "shards": self.dp_shard,
            "tensor-parallel": self.tp,
            "pipeline stages": self.pp,
        }
        parts = " x ".join(f"{count} {name}" for name, count in words.items() if count > 1)
        return (parts or "1 process") + ", offloaded" * self.offload


def nearest(wanted: int, choices: Iterable[int]) -> str:
    """Return the choices on either side of `wanted`."""
    options = sorted(choices)
    near = [*[x for x in options if x < wanted][-1:], *[x for x in options if x >= wanted][:1]]
    return " or ".join(map(str, near))


def divisors(number: int) -> list[int]:
    small = [x for x in range(1, int(number**0.5) + 1) if number % x == 0]
    return sorted({*small, *(number // x for x in small)})


def multiples_near(wanted: int, unit: int) -> str:
    return nearest(wanted, (x * unit for x in (wanted // unit, wanted // unit + 1) if x))


def build_parallel_dims(config: ParallelConfig, ranks: int, large: bool = False) -> ParallelDims:
    """`large` says whether the model is worth sharding, where the config leaves that open."""
    left, whole = ranks, config.tensor * config.pipeline * config.replicas
    for key in ("tensor", "pipeline", "replicas"):
        if left % (count := getattr(config, key)):
            rest = f"{ranks} rank{'s' * (ranks > 1)}"
            rest = rest if left == ranks else f"the {left} groups that {rest} leave"
            raise UserError(
                f"parallel.{key}: {count} does not divide {rest}. Set it to "
                f"{nearest(count, divisors(left))}, or run {multiples_near(ranks, whole)} ranks "
                "with parallel.processes or your launcher."
            )
        left //= count
    implied = large or config.offload or config.replicas > 1
    shards = left if (implied if config.shard == "auto" else config.shard) else 1
    replicas = left * config.replicas // shards
    return ParallelDims(config.pipeline, replicas, shards, config.tensor, config.offload)
