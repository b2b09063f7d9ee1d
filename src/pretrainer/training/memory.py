"""The memory that the fullest rank of a layout needs, in bytes."""

from dataclasses import dataclass, replace

from pretrainer.nn.config import Architecture
from pretrainer.nn.loss import CHUNK_LOGITS
from pretrainer.optim.muon import LARGEST_STACK
from pretrainer.parallel.config import RankLayout

RUNTIME = {"cpu": 0.35e9, "gpu": 2e9}  # the libraries; on a GPU, its context and NCCL's buffers
HEAP_HOLES = 1.2  # what fp32 activations take of a CPU's heap, over their own size, as measured


@dataclass(frozen=True)
class Footprint:
    shape: Architecture
    layout: RankLayout
    optimizer: str
    precision: str
    cpu: bool

    @property
    def _layers(self) -> int:
        return self.shape.layers + self.shape.decoder_layers

    @property
    def _stage(self) -> float:
        """The share of the layers that one stage has."""
        return -(-self._layers // self.layout.pipeline) / self._layers

    @property
    def _blocks(self) -> float:
        """Entries of this rank's blocks, before sharding."""
        return self.shape.block_weights * self._stage / self.layout.tensor

    @property
    def _tables(self) -> float:
        tables = self.shape.weights - self.shape.block_weights
        return tables / 2 if self.layout.pipeline > 1 and not self.shape.tie_embeddings else tables

    def _saved(self, blocks: float, tables: float) -> float:
        """fp32 weights, and the optimizer's moments."""
        moments = {"muon": (1, 2), "adafactor": (0, 0)}.get(self.optimizer, (2, 2))
        trained = self.shape.trained_shares
        return 4 * (blocks * (1 + moments[0] * trained[0]) + tables * (1 + moments[1] * trained[1]))

    @property
    def checkpoint(self) -> float:
        """Of all ranks together."""
        return self._saved(self.shape.block_weights, self.shape.weights - self.shape.block_weights)

    @property
    def snapshot(self) -> float:
        """The copy on the host that a save in the background works from."""
        return self._saved(self._blocks, self._tables) / self.layout.shards

    @property
    def gradients(self) -> float:
        blocks, tables = self.shape.trained_shares
        return 4 * (self._blocks * blocks + self._tables * tables) / self.layout.shards

    @property
    def state(self) -> float:
        return self.snapshot + self.gradients

    @property
    def resting(self) -> float:
        """What is on the device throughout."""
        return RUNTIME["cpu" if self.cpu else "gpu"] + self.state * (
            self.cpu or not self.layout.offload
        )

    @property
    def passing(self) -> float:
        """What a pass needs beside its activations: logits, and gathered weights and gradients."""
        head = 4 * self.shape.output_size * (self.shape.head_input or 0)
        needed: float = 2 * head + 12 * CHUNK_LOGITS["cpu" if self.cpu else "accelerator"]
        if self.layout.sharded:
            block = self._blocks / (self._layers * self._stage)
            needed += 4 * self._tables + block * (14 if self.precision == "bf16" else 24)
        return needed

    def activations(self, examples: int, length: float, recompute: bool) -> float:
        """Kept for the backward pass. A pipeline's first stage has a micro-batch for each stage."""
        shape, layout = self.shape, self.layout
        if shape.second:  # as if all went through the larger stream
            streams = (replace(self, shape=x) for x in (shape.replace(second=None), shape.second))
            return max(x.activations(examples, length, recompute) for x in streams)
        inner = (8 * shape.width + (4 if shape.gated else 2) * shape.ffn_width) / layout.tensor
        full = 4 * HEAP_HOLES if self.cpu else 4
        block = (6 * shape.width + inner) * (full if self.precision == "fp32" else 3)
        layers = max(shape.layers, 1.5 * shape.decoder_layers) * self._stage * layout.pipeline
        once = block + 16 * shape.output_size * bool(shape.foreign)  # whose logits exist whole
        return examples * length * (once + layers * (4 * shape.width if recompute else block))

    @property
    def stepping(self) -> float:
        """What is needed once the activations are gone: to scatter the tables, or for Muon."""
        largest = self.shape.width * self.shape.ffn_width
        stack = max(largest, min(LARGEST_STACK, self._blocks / self.layout.data / 3))
        return max(12 * self._tables * self.layout.sharded, 20 * stack * (self.optimizer == "muon"))

    def peak(
        self, examples: int, length: float, recompute: bool, accumulates: bool, background: bool
    ) -> dict[str, float]:
        """Return the parts of the highest total."""
        activations = self.activations(examples, length, recompute)
        runtime = RUNTIME["cpu" if self.cpu else "gpu"]
        held = self.resting - runtime
        # A step's only pass trades activations for gradients.
        traded = min(self.gradients, activations) if held and not accumulates else 0
        return {
            "weights and optimizer": held - traded,
            "activations": activations,
            "buffers": max(self.passing, self.stepping + traded - activations),
            "copy for saving": self.snapshot * (background and self.cpu),
            "runtime": runtime,
        }
