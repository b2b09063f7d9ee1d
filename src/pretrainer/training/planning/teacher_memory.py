"""Estimates the memory, in bytes, that a frozen teacher takes on each rank."""

from dataclasses import dataclass

from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_block_parameters, count_parameters
from pretrainer.parallel.config import ParallelDims


@dataclass(frozen=True)
class TeacherFootprint:
    """The teacher's part of a `Footprint`. Without a teacher, every size is 0."""

    arch: Architecture | None
    dims: ParallelDims
    itemsize: int  # of its matrices and of its matmuls

    @property
    def weights(self) -> float:
        """All of its weights, before FSDP shards them."""
        return self.itemsize * count_parameters(self.arch) if self.arch else 0

    @property
    def shard(self) -> float:
        return self.weights / self.dims.dp_shard

    @property
    def gathered(self) -> float:
        """What FSDP holds whole: the embeddings, the head, a block, and the next one twice."""
        if not self.arch or not self.dims.sharded:
            return 0
        blocks = self.itemsize * count_block_parameters(self.arch)
        return self.weights - blocks + 3 * blocks / self.arch.layers

    def outputs(self, tokens: float) -> float:
        """Return the size of its last states, in fp32 and cast, which the student's loss reads."""
        return tokens * (4 + self.itemsize) * self.arch.hidden_size if self.arch else 0

    def working(self, tokens: float) -> float:
        """Return the peak of its forward pass, which is in one feed-forward layer."""
        if not self.arch:
            return 0
        return tokens * (
            4 * self.itemsize * self.arch.ffn.intermediate_size * max(1, self.arch.moe.top_k)
            + 16 * self.arch.hidden_size
        )
