"""The `parallel` config section, and the parallel dimensions that follow from it."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from pretrainer.core.config import Auto, Count, Section, value_or

FSDP_KEYS = ("keep_gathered", "defer_reduce")  # each saves traffic, and takes memory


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
    expert: Count = 1
    """The expert-parallel size: the number of ranks among which each layer's experts are divided.
    They are data-parallel or tensor-parallel ranks, so this takes no further ranks."""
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
    `dp_replicate * dp_shard`. Nor is `ep`: for the experts' weights, a pipeline stage's ranks are
    arranged anew, as `expert_replicate * expert_shard * ep`.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    offload: bool = False
    cp: int = 1
    pp_chunks: int = 1  # the pipeline stages on each rank
    ep: int = 1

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
        return self.sharded or self.pp * self.tp * self.cp * self.ep > 1

    @property
    def ranks_per_copy(self) -> int:
        """The number of a stage's first ranks that hold all of its weights, and so save them."""
        return max(self.dp_shard * self.tp, self.ep)

    @property
    def has_expert_mesh(self) -> bool:
        """Whether any experts are placed otherwise than their block's other weights.

        Tensor parallelism does not split an expert. Its ranks have different tokens, so to the
        experts they are data-parallel ranks.
        """
        return self.ep * self.tp > 1

    @property
    def expert_shard(self) -> int:
        """The number of ranks over which FSDP shards one expert-parallel rank's experts."""
        return self.dp_shard * self.tp // self.ep if self.sharded else 1

    @property
    def expert_replicate(self) -> int:
        return self.world_size // (self.pp * self.expert_shard * self.ep)

    def as_config_keys(self) -> dict[str, int | bool]:
        """Return the sizes under the names that `plan --json` shows."""
        return {
            "pipeline": self.pp,
            "replicas": self.dp_replicate,
            "shards": self.dp_shard,
            "tensor": self.tp,
            "context": self.cp,
            "expert": self.ep,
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
        if self.ep > 1:
            text += f", with the experts divided among {self.ep} ranks"
        return f"{text}, offloaded" if self.offload else text


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def build_parallel_dims(config: ParallelConfig, ranks: int, large: bool = False) -> ParallelDims:
    """Divide `ranks` among the parallel dimensions, which must divide them.

    `large` says whether the model is big enough for `parallel.shard=auto` to choose FSDP. So does
    any other kind of parallelism, whose replicas would pay for FSDP's copies even with one shard.
    """
    remaining, left_over = divmod(ranks, config.tensor * config.pipeline * config.replicas)
    assert not left_over, "the layout has not been checked"
    combined = (
        config.tensor * config.context * config.pipeline * config.replicas * config.expert > 1
    )
    use_fsdp = value_or(config.shard, large or config.offload or combined)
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
        ep=config.expert,
    )
