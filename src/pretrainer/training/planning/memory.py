"""Estimates the memory, in bytes, of the rank that needs the most."""

from dataclasses import dataclass, replace

from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_block_parameters, count_parameters, trainable_fractions
from pretrainer.models.parallel_plan import gathered_dtype
from pretrainer.nn.loss import CHUNK_LOGITS
from pretrainer.optim.muon import MAX_STACK_ELEMENTS
from pretrainer.parallel.config import ParallelDims
from pretrainer.training.config import Config
from pretrainer.training.planning.hardware import Hardware

RUNTIME = {"cpu": 0.35e9, "gpu": 2e9}  # the libraries; on a GPU, its context and NCCL's buffers
HEAP_OVERHEAD = 1.4  # the heap that activations take on a CPU, over their size, as measured
# The optimizer's moments per block parameter and per embedding parameter. AdamW has (2, 2).
MOMENTS = {"muon": (1, 2), "adafactor": (0, 0)}


@dataclass(frozen=True)
class Footprint:
    """One rank's memory for a model, by component. "Embeddings" include the output head."""

    arch: Architecture
    dims: ParallelDims
    optimizer: str
    precision: str
    cpu: bool
    compiled: bool = False
    native: bool = False  # whether the kernels in C are used

    @property
    def _layers(self) -> int:
        return self.arch.layers + self.arch.decoder_layers

    @property
    def _stage_fraction(self) -> float:
        """The fraction of the layers that the largest pipeline stage has."""
        return -(-self._layers // self.dims.pp) / self._layers

    @property
    def _blocks(self) -> float:
        """The number of parameters in this rank's blocks, before FSDP shards them."""
        return count_block_parameters(self.arch) * self._stage_fraction / self.dims.tp

    @property
    def _embeddings(self) -> float:
        embeddings = count_parameters(self.arch) - count_block_parameters(self.arch)
        return embeddings / 2 if self.dims.pp > 1 and not self.arch.head.tied else embeddings

    def _stored_bytes(self, blocks: float, embeddings: float) -> float:
        """Return the bytes of the fp32 weights and the optimizer's moments for these parameters."""
        block_moments, embedding_moments = MOMENTS.get(self.optimizer, (2, 2))
        blocks_trained, embeddings_trained = trainable_fractions(self.arch)
        return 4 * (
            blocks * (1 + block_moments * blocks_trained)
            + embeddings * (1 + embedding_moments * embeddings_trained)
        )

    @property
    def checkpoint(self) -> float:
        """The size of a checkpoint, over all ranks."""
        return self._stored_bytes(
            count_block_parameters(self.arch),
            count_parameters(self.arch) - count_block_parameters(self.arch),
        )

    @property
    def snapshot(self) -> float:
        """This rank's part of a checkpoint, which a background save copies to the host."""
        return self._stored_bytes(self._blocks, self._embeddings) / self.dims.dp_shard

    @property
    def gradients(self) -> float:
        blocks, embeddings = trainable_fractions(self.arch)
        return 4 * (self._blocks * blocks + self._embeddings * embeddings) / self.dims.dp_shard

    @property
    def optimizer_state(self) -> float:
        return self.snapshot - 4 * (self._blocks + self._embeddings) / self.dims.dp_shard

    @property
    def state(self) -> float:
        """This rank's weights, gradients and optimizer state."""
        return self.snapshot + self.gradients

    @property
    def static(self) -> float:
        """The memory that stays allocated on the device for the whole run."""
        state_on_device = self.cpu or not self.dims.offload
        return RUNTIME["cpu" if self.cpu else "gpu"] + (self.state if state_on_device else 0)

    @property
    def gathered(self) -> float:
        """FSDP's all-gathered weights, and its gradients before their reduce-scatter."""
        if not self.dims.sharded:
            return 0
        block = self._blocks / (self._layers * self._stage_fraction)
        return 4 * self._embeddings + block * (14 if self.precision == "bf16" else 24)

    def forward_buffers(self, recompute: bool) -> float:
        """Return the memory for logits and weight copies, which no micro-batch size changes."""
        head = 4 * self.arch.output_vocab_size * (self.arch.head_input_size or 0)
        needed = 2 * head + 12 * CHUNK_LOGITS["cpu" if self.cpu else "accelerator"] + self.gathered
        gathered_in_bf16 = self.dims.sharded and gathered_dtype(self.arch, self.precision)
        if self.precision != "fp32" and not (recompute or gathered_in_bf16):
            needed += 2 * self._blocks * self.dims.pp  # autocast's copies, kept for backward
        return needed

    def block_activations(self, cross_attention: bool = False) -> float:
        """Return the bytes that one block saves for the backward pass, for each token.

        The tests check that this is within 15% of a trace of the block.
        """
        arch, tp = self.arch, self.dims.tp
        itemsize = 4 if self.precision == "fp32" else 2
        attentions = 2 if cross_attention else 1
        queries_and_keys = (
            (arch.attention.num_heads + arch.attention.num_kv_heads) * arch.attention.head_dim / tp
        )
        attention = 2 * queries_and_keys * itemsize  # with the values and the output
        fused = self.compiled or self.native  # which recomputes the gate's activation
        ffn = (
            ((3 if fused else 4) if arch.ffn.gated else 2)
            * arch.ffn.intermediate_size
            * itemsize
            / tp
        )
        norms = 4 * (attentions + 1)  # each saves the residual stream, which is fp32
        head_norms = itemsize if fused else 4 + (itemsize if arch.attention.qk_norm_weight else 0)
        if arch.hf_model:  # the norms of `transformers` save their outputs too
            norms *= 2
        elif self.compiled and arch.norm.position == "pre":  # only each branch's output is saved
            norms = 4 + attentions * itemsize
        elif self.cpu and not fused and arch.norm.kind == "plain_rms" and itemsize == 4:
            norms = head_norms = 0  # these save their outputs, which the next layer saves anyway
        if arch.attention.qk_norm:
            attention += queries_and_keys * head_norms
        inputs = attentions + 1  # of the linear layers, each of which autocast gives its own copy
        if self.precision != "fp32" and not self.compiled:
            inputs = 3 * attentions + (2 if arch.ffn.gated else 1)
        masks = attentions + 1 if arch.dropout else 0
        return attentions * attention + ffn + (norms + inputs * itemsize + masks) * arch.hidden_size

    def activations(self, examples: int, length: float, recompute: bool) -> float:
        """Return the bytes that a micro-batch saves for the backward pass.

        The first stage of a pipeline holds one micro-batch for each stage.
        """
        arch = self.arch
        if arch.second:  # count a dual encoder as if every token went through the larger tower
            towers = (replace(self, arch=x) for x in (arch.with_settings(second=None), arch.second))
            return max(x.activations(examples, length, recompute) for x in towers)
        block = self.block_activations()
        if recompute:
            kept = max(arch.layers, arch.decoder_layers) * 4.0 * arch.hidden_size
        else:  # a token goes through the encoder or through the decoder
            kept = max(arch.layers * block, arch.decoder_layers * self.block_activations(True))
        # The block in its backward pass has gradients too. A `transformers` model has whole logits.
        working = block + (16 * arch.output_vocab_size if arch.hf_model else 0)
        per_token = working + kept * self._stage_fraction * self.dims.pp
        return examples * length * per_token * (HEAP_OVERHEAD if self.cpu else 1)

    @property
    def optimizer_buffers(self) -> float:
        """The memory to reduce-scatter the embeddings or to run Muon, after the backward pass."""
        largest = self.arch.hidden_size * self.arch.ffn.intermediate_size
        stack = max(largest, min(MAX_STACK_ELEMENTS, self._blocks / self.dims.dp / 3))
        reduce_scatter = 12 * self._embeddings if self.dims.sharded else 0
        return max(reduce_scatter, 20 * stack if self.optimizer == "muon" else 0)

    def peak(
        self, examples: int, length: float, recompute: bool, accumulates: bool, background: bool
    ) -> dict[str, float]:
        """Return the components of the peak memory, under the names that `plan --json` prints."""
        activations = self.activations(examples, length, recompute)
        runtime = RUNTIME["cpu" if self.cpu else "gpu"]
        resident = self.static - runtime
        # Without gradient accumulation, gradients reuse the memory of freed activations. On a CPU,
        # FSDP's gradients are not on the heap, so they cannot.
        reuses = resident and not accumulates and not (self.cpu and self.dims.sharded)
        reused = min(self.gradients, activations) if reuses else 0
        return {
            "weights_and_optimizer": resident - reused,
            "activations": activations,
            "buffers": max(
                self.forward_buffers(recompute), self.optimizer_buffers + reused - activations
            ),
            "copy_for_saving": self.snapshot if background and self.cpu else 0,
            "runtime": runtime,
        }


def estimate_footprint(
    config: Config, arch: Architecture, hardware: Hardware, dims: ParallelDims
) -> Footprint:
    return Footprint(
        arch,
        dims,
        config.optim.name,
        hardware.precision,
        cpu=hardware.device.type == "cpu",
        compiled=config.train.compile is True,
        native=hardware.native and not arch.hf_model,
    )


def adamw_state_bytes(arch: Architecture) -> float:
    """Return the bytes of the whole model's weights, gradients and AdamW moments.

    That is 16 per trained parameter and 4 per frozen one. The model's size and its sharding go by
    this figure, so that they do not depend on the optimizer.
    """
    return Footprint(arch, ParallelDims(), "adamw", "fp32", cpu=False).state
