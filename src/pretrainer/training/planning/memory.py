"""The memory that the fullest rank of a layout needs, in bytes."""

from dataclasses import dataclass, replace

from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_block_parameters, count_parameters, trainable_fractions
from pretrainer.models.parallelize import gathered_dtype
from pretrainer.nn.loss import CHUNK_LOGITS
from pretrainer.optim.muon import LARGEST_STACK
from pretrainer.parallel.config import ParallelDims

RUNTIME = {"cpu": 0.35e9, "gpu": 2e9}  # the libraries; on a GPU, its context and NCCL's buffers
HEAP_HOLES = 1.4  # what activations take of a CPU's heap, over their own size, as measured


@dataclass(frozen=True)
class Footprint:
    arch: Architecture
    layout: ParallelDims
    optimizer: str
    precision: str
    cpu: bool
    compiled: bool = False
    native: bool = False  # whether the kernels in C are used

    @property
    def _layers(self) -> int:
        return self.arch.layers + self.arch.decoder_layers

    @property
    def _stage(self) -> float:
        """The share of the layers that one stage has."""
        return -(-self._layers // self.layout.pp) / self._layers

    @property
    def _blocks(self) -> float:
        """Entries of this rank's blocks, before sharding."""
        return count_block_parameters(self.arch) * self._stage / self.layout.tp

    @property
    def _tables(self) -> float:
        tables = count_parameters(self.arch) - count_block_parameters(self.arch)
        return tables / 2 if self.layout.pp > 1 and not self.arch.head.tied else tables

    def _saved(self, blocks: float, tables: float) -> float:
        """fp32 weights, and the optimizer's moments."""
        moments = {"muon": (1, 2), "adafactor": (0, 0)}.get(self.optimizer, (2, 2))
        trained = trainable_fractions(self.arch)
        return 4 * (blocks * (1 + moments[0] * trained[0]) + tables * (1 + moments[1] * trained[1]))

    @property
    def checkpoint(self) -> float:
        """Of all ranks together."""
        return self._saved(
            count_block_parameters(self.arch),
            count_parameters(self.arch) - count_block_parameters(self.arch),
        )

    @property
    def snapshot(self) -> float:
        """The copy on the host that a save in the background works from."""
        return self._saved(self._blocks, self._tables) / self.layout.dp_shard

    @property
    def gradients(self) -> float:
        blocks, tables = trainable_fractions(self.arch)
        return 4 * (self._blocks * blocks + self._tables * tables) / self.layout.dp_shard

    @property
    def optimizer_state(self) -> float:
        return self.snapshot - 4 * (self._blocks + self._tables) / self.layout.dp_shard

    @property
    def state(self) -> float:
        return self.snapshot + self.gradients

    @property
    def static(self) -> float:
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

    def forward_buffers(self, recompute: bool) -> float:
        """What a pass needs whatever its micro-batch: logits, and copies of the weights."""
        head = 4 * self.arch.output_size * (self.arch.head_input_size or 0)
        needed = 2 * head + 12 * CHUNK_LOGITS["cpu" if self.cpu else "accelerator"] + self.gathered
        gathered_narrow = self.layout.sharded and gathered_dtype(self.arch, self.precision)
        if self.precision != "fp32" and not (recompute or gathered_narrow):
            needed += 2 * self._blocks * self.layout.pp  # autocast's, kept for the backward
        return needed

    def block_activations(self, cross_attention: bool = False) -> float:
        """Return the bytes that one block saves for the backward pass, for each token.

        The tests hold this count to within 15% of a trace of the block.
        """
        arch, ways = self.arch, self.layout.tp
        value = 4 if self.precision == "fp32" else 2
        attentions = 2 if cross_attention else 1
        queries_and_keys = (
            (arch.attention.num_heads + arch.attention.num_kv_heads)
            * arch.attention.head_dim
            / ways
        )
        attention = 2 * queries_and_keys * value  # with the values and the output
        fused = self.compiled or self.native  # which recomputes the gate's activation
        ffn = (
            ((3 if fused else 4) if arch.ffn.gated else 2)
            * arch.ffn.intermediate_size
            * value
            / ways
        )
        norms = 4 * (attentions + 1)  # each saves the residual stream, which is fp32
        head_norms = value if fused else 4 + (value if arch.attention.qk_norm_weight else 0)
        if arch.hf_model:  # the norms of `transformers` save their outputs too
            norms *= 2
        elif self.compiled and arch.norm.position == "pre":  # it saves just what a branch adds
            norms = 4 + attentions * value
        elif self.cpu and not fused and arch.norm.kind == "plain_rms" and value == 4:
            norms = head_norms = 0  # these save their outputs, which the next layer saves anyway
        if arch.attention.qk_norm:
            attention += queries_and_keys * head_norms
        inputs = attentions + 1  # of the linear layers, each of which autocast gives its own copy
        if self.precision != "fp32" and not self.compiled:
            inputs = 3 * attentions + (2 if arch.ffn.gated else 1)
        masks = attentions + 1 if arch.dropout else 0
        return attentions * attention + ffn + (norms + inputs * value + masks) * arch.hidden_size

    def activations(self, examples: int, length: float, recompute: bool) -> float:
        """Kept for the backward pass. A pipeline's first stage has a micro-batch for each stage."""
        arch = self.arch
        if arch.second:  # as if all went through the larger stream
            streams = (
                replace(self, arch=x) for x in (arch.with_settings(second=None), arch.second)
            )
            return max(x.activations(examples, length, recompute) for x in streams)
        block = self.block_activations()
        if recompute:
            kept = max(arch.layers, arch.decoder_layers) * 4.0 * arch.hidden_size
        else:  # a token goes through the encoder or through the decoder
            kept = max(arch.layers * block, arch.decoder_layers * self.block_activations(True))
        # The block in its backward pass has gradients too. A `transformers` model has whole logits.
        working = block + (16 * arch.output_size if arch.hf_model else 0)
        each = working + kept * self._stage * self.layout.pp
        return examples * length * each * (HEAP_HOLES if self.cpu else 1)

    @property
    def optimizer_buffers(self) -> float:
        """What is needed once the activations are gone: to scatter the tables, or for Muon."""
        largest = self.arch.hidden_size * self.arch.ffn.intermediate_size
        stack = max(largest, min(LARGEST_STACK, self._blocks / self.layout.dp / 3))
        return max(12 * self._tables * self.layout.sharded, 20 * stack * (self.optimizer == "muon"))

    def peak(
        self, examples: int, length: float, recompute: bool, accumulates: bool, background: bool
    ) -> dict[str, float]:
        """Return the parts of the highest total."""
        activations = self.activations(examples, length, recompute)
        runtime = RUNTIME["cpu" if self.cpu else "gpu"]
        held = self.static - runtime
        # A step's only pass trades activations for gradients. On a CPU, FSDP's gradients are not
        # on the heap, so they cannot take the activations' place.
        trades = held and not accumulates and not (self.cpu and self.layout.sharded)
        traded = min(self.gradients, activations) if trades else 0
        return {
            "weights and optimizer": held - traded,
            "activations": activations,
            "buffers": max(
                self.forward_buffers(recompute), self.optimizer_buffers + traded - activations
            ),
            "copy for saving": self.snapshot * (background and self.cpu),
            "runtime": runtime,
        }
