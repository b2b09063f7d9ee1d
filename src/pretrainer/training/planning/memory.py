"""The memory that the fullest rank of a layout needs, in bytes."""

from dataclasses import dataclass, replace

from pretrainer.models.parallelize import gathered_dtype
from pretrainer.nn.config import Architecture
from pretrainer.nn.loss import CHUNK_LOGITS
from pretrainer.optim.muon import LARGEST_STACK
from pretrainer.parallel.config import RankLayout

RUNTIME = {"cpu": 0.35e9, "gpu": 2e9}  # the libraries; on a GPU, its context and NCCL's buffers
HEAP_HOLES = 1.4  # what activations take of a CPU's heap, over their own size, as measured


@dataclass(frozen=True)
class Footprint:
    shape: Architecture
    layout: RankLayout
    optimizer: str
    precision: str
    cpu: bool
    compiled: bool = False
    native: bool = False  # whether the kernels in C are used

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
    def optimizer_state(self) -> float:
        return self.snapshot - 4 * (self._blocks + self._tables) / self.layout.shards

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
    def gathered(self) -> float:
        """FSDP's all-gathered weights, and its gradients before their reduce-scatter."""
        if not self.layout.sharded:
            return 0
        block = self._blocks / (self._layers * self._stage)
        return 4 * self._tables + block * (14 if self.precision == "bf16" else 24)

    def passing(self, recompute: bool) -> float:
        """What a pass needs whatever its micro-batch: logits, and copies of the weights."""
        head = 4 * self.shape.output_size * (self.shape.head_input or 0)
        needed = 2 * head + 12 * CHUNK_LOGITS["cpu" if self.cpu else "accelerator"] + self.gathered
        gathered_narrow = self.layout.sharded and gathered_dtype(self.shape, self.precision)
        if self.precision != "fp32" and not (recompute or gathered_narrow):
            needed += 2 * self._blocks * self.layout.pipeline  # autocast's, kept for the backward
        return needed

    def block_activations(self, cross_attention: bool = False) -> float:
        """Return the bytes that one block saves for the backward pass, for each token.

        The tests hold this count to within 15% of a trace of the block.
        """
        shape, ways = self.shape, self.layout.tensor
        value = 4 if self.precision == "fp32" else 2
        attentions = 2 if cross_attention else 1
        queries_and_keys = (shape.heads + shape.kv_heads) * shape.head_width / ways
        attention = 2 * queries_and_keys * value  # with the values and the output
        fused = self.compiled or self.native  # which recomputes the gate's activation
        ffn = ((3 if fused else 4) if shape.gated else 2) * shape.ffn_width * value / ways
        norms = 4 * (attentions + 1)  # each saves the residual stream, which is fp32
        head_norms = value if fused else 4 + (value if shape.qk_gain else 0)
        if shape.foreign:  # the norms of `transformers` save their outputs too
            norms *= 2
        elif self.compiled and shape.norm_position == "pre":  # it saves just what a branch adds
            norms = 4 + attentions * value
        elif self.cpu and not fused and shape.norm == "plain_rms" and value == 4:
            norms = head_norms = 0  # these save their outputs, which the next layer saves anyway
        if shape.qk_norm:
            attention += queries_and_keys * head_norms
        inputs = attentions + 1  # of the linear layers, each of which autocast gives its own copy
        if self.precision != "fp32" and not self.compiled:
            inputs = 3 * attentions + (2 if shape.gated else 1)
        masks = attentions + 1 if shape.dropout else 0
        return attentions * attention + ffn + (norms + inputs * value + masks) * shape.width

    def activations(self, examples: int, length: float, recompute: bool) -> float:
        """Kept for the backward pass. A pipeline's first stage has a micro-batch for each stage."""
        shape = self.shape
        if shape.second:  # as if all went through the larger stream
            streams = (replace(self, shape=x) for x in (shape.replace(second=None), shape.second))
            return max(x.activations(examples, length, recompute) for x in streams)
        block = self.block_activations()
        if recompute:
            kept = max(shape.layers, shape.decoder_layers) * 4.0 * shape.width
        else:  # a token goes through the encoder or through the decoder
            kept = max(shape.layers * block, shape.decoder_layers * self.block_activations(True))
        # The block in its backward pass has gradients too. A `transformers` model has whole logits.
        working = block + (16 * shape.output_size if shape.foreign else 0)
        each = working + kept * self._stage * self.layout.pipeline
        return examples * length * each * (HEAP_HOLES if self.cpu else 1)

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
        # A step's only pass trades activations for gradients. On a CPU, FSDP's gradients are not
        # on the heap, so they cannot take the activations' place.
        trades = held and not accumulates and not (self.cpu and self.layout.sharded)
        traded = min(self.gradients, activations) if trades else 0
        return {
            "weights and optimizer": held - traded,
            "activations": activations,
            "buffers": max(self.passing(recompute), self.stepping + traded - activations),
            "copy for saving": self.snapshot * (background and self.cpu),
            "runtime": runtime,
        }
