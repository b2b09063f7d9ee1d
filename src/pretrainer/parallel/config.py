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
    context: Count = 1
    """The context-parallel size: the number of ranks that split each sequence."""
    pipeline: Count = 1
    """The pipeline-parallel size: the number of ranks that the layers are split among."""
    pipeline_chunks: Count | Auto = "auto"
    """The number of pipeline stages on each rank. 1 is the 1F1B schedule, and more interleave."""
    keep_gathered: bool | Auto = "auto"
    """Whether FSDP all-gathers the weights once per optimizer step, instead of twice per
    micro-batch. That takes the memory of the unsharded weights."""
    defer_reduce: bool | Auto = "auto"
    """Whether FSDP reduce-scatters the gradients once per optimizer step, instead of once per
    micro-batch. That takes the memory of the unsharded fp32 gradients."""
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

    The ranks of a context-parallel group read the same examples, but they hold the weights as any
    other data-parallel ranks do. So `cp` is not a further factor of the world size: it divides
    `dp_replicate * dp_shard`.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    offload: bool = False
    cp: int = 1
    pp_chunks: int = 1  # the pipeline stages on each rank

    @property
    def dp(self) -> int:
        """The data-parallel size: the number of ranks that read different examples."""
        return self.dp_replicate * self.dp_shard // self.cp

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def sharded(self) -> bool:
        """Whether FSDP shards or offloads the weights."""
        return self.dp_shard > 1 or self.offload

    @property
    def uses_fsdp(self) -> bool:
        """Whether the model is wrapped in FSDP, which also serves the replicas of a split model."""
        return self.sharded or (self.splits_model and self.dp_replicate > 1)

    @property
    def uses_ddp(self) -> bool:
        return self.dp_replicate > 1 and not self.splits_model

    @property
    def num_stages(self) -> int:
        return self.pp * self.pp_chunks

    @property
    def sequence_shards(self) -> int:
        """The number of ranks among which a sequence's hidden states are split between blocks."""
        return self.cp * self.tp

    @property
    def splits_model(self) -> bool:
        """Whether a forward pass needs other ranks, which is so in every layout but DDP."""
        return self.sharded or self.pp * self.tp * self.cp > 1

    def as_config_keys(self) -> dict[str, int | bool]:
        """Return the sizes under the names that `plan --json` shows."""
        return {
            "pipeline": self.pp,
            "replicas": self.dp_replicate,
            "shards": self.dp_shard,
            "tensor": self.tp,
            "context": self.cp,
            "pipeline_chunks": self.pp_chunks,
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
        if self.pp_chunks > 1:
            text += f", interleaved in {self.pp_chunks} chunks"
        if self.cp > 1:
            text += f", with {self.cp} context-parallel ranks to a sequence"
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
    weight_ranks = remaining * config.replicas
    if weight_ranks % config.context:
        raise UserError(
            f"parallel.context: {config.context} does not divide the {weight_ranks} ranks that are "
            f"left for it. Set it to {format_nearest(config.context, divisors(weight_ranks))}."
        )
    use_fsdp = value_or(config.shard, large or config.offload or config.replicas > 1)
    dp_shard = remaining if use_fsdp else 1
    dp_replicate = remaining * config.replicas // dp_shard
    return ParallelDims(
        pp=config.pipeline,
        dp_replicate=dp_replicate,
        dp_shard=dp_shard,
        tp=config.tensor,
        offload=config.offload,
        cp=config.context,
        pp_chunks=value_or(config.pipeline_chunks, 1),
    )
