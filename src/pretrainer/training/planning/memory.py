"""Estimates the memory, in bytes, of the rank that needs the most."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import (
    count_block_parameters,
    count_expert_parameters,
    count_parameters,
    kept_matmul_outputs,
    trainable_fractions,
)
from pretrainer.models.parallel_plan import gathered_dtype, stage_layers
from pretrainer.nn.loss import CHUNK_LOGITS, gpu_matmul_rows
from pretrainer.optim.muon import MAX_STACK_ELEMENTS
from pretrainer.parallel.config import ParallelDims
from pretrainer.training.config import Config, Recompute
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.teacher_memory import TeacherFootprint

RUNTIME = {"cpu": 0.35e9, "gpu": 2e9}  # the libraries; on a GPU, its context and NCCL's buffers
HEAP_OVERHEAD = 1.4  # the heap that activations take on a CPU, over their size, as measured
# The optimizer's moments per block parameter and per embedding parameter. AdamW has (2, 2).
MOMENTS = {"muon": (1, 2), "adafactor": (0, 0)}


class Step(NamedTuple):
    """How a rank runs its share of an optimizer step, as far as that affects memory and time."""

    micro_batch_size: int
    length: float  # the tokens of the longest example
    micro_batches: int = 1
    recompute: Recompute = False
    keep_gathered: bool = False
    defer_reduce: bool = False

    @property
    def tokens(self) -> float:
        return self.micro_batch_size * self.length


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
    device_memory: float = math.inf  # which bounds the loss's matmuls on a GPU
    teacher_arch: Architecture | None = None

    @property
    def teacher(self) -> TeacherFootprint:
        return TeacherFootprint(self.teacher_arch, self.dims, self.itemsize)

    @property
    def _layers(self) -> int:
        return self.arch.layers + self.arch.decoder_layers

    @property
    def itemsize(self) -> int:
        """The bytes of one number in a matmul."""
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def local_layers(self) -> int:
        """The most layers that a rank of the pipeline has."""
        pp, stages = self.dims.pp, self.dims.num_stages
        sizes = [len(stage_layers(self._layers, stage, stages)) for stage in range(stages)]
        return max(sum(sizes[rank::pp]) for rank in range(pp))

    @property
    def stage_fraction(self) -> float:
        return self.local_layers / self._layers

    @property
    def _experts(self) -> float:
        """The number of parameters in this rank's experts, before FSDP shards them."""
        return count_expert_parameters(self.arch) * self.stage_fraction / self.dims.ep

    @property
    def _blocks(self) -> float:
        """The number of parameters in this rank's blocks, before FSDP shards them."""
        others = count_block_parameters(self.arch) - count_expert_parameters(self.arch)
        return others * self.stage_fraction / self.dims.tp + self._experts

    @property
    def _shards(self) -> tuple[float, float]:
        """The numbers of block and of embedding parameters that this rank holds between steps."""
        dims, experts = self.dims, self._experts
        blocks = (self._blocks - experts) / dims.dp_shard + experts / dims.expert_shard
        return blocks, self._embeddings / dims.dp_shard

    @property
    def expert_fraction(self) -> float:
        """The experts' share of this rank's unsharded parameters."""
        return self._experts / (self._blocks + self._embeddings)

    @property
    def _embeddings(self) -> float:
        embeddings = count_parameters(self.arch) - count_block_parameters(self.arch)
        if self.dims.pp > 1 and not self.arch.head.tied:
            return embeddings / 2 / self.dims.tp
        return embeddings / self.dims.tp

    def _weight_bytes(self, blocks: float, embeddings: float) -> float:
        """Return the bytes of these parameters. Frozen ones keep the pretrained model's dtype."""
        if self.arch.frozen_dtype == "fp32":
            return 4 * (blocks + embeddings)
        adapters, embeddings_trained = trainable_fractions(self.arch)
        return blocks * (2 + 4 * adapters) + embeddings * (4 if embeddings_trained else 2)

    def _stored_bytes(self, blocks: float, embeddings: float) -> float:
        """Return the bytes of the weights and the optimizer's moments for these parameters."""
        block_moments, embedding_moments = MOMENTS.get(self.optimizer, (2, 2))
        blocks_trained, embeddings_trained = trainable_fractions(self.arch)
        return self._weight_bytes(blocks, embeddings) + 4 * (
            blocks * block_moments * blocks_trained
            + embeddings * embedding_moments * embeddings_trained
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
        return self._stored_bytes(*self._shards)

    def _gradient_bytes(self, blocks: float, embeddings: float) -> float:
        blocks_trained, embeddings_trained = trainable_fractions(self.arch)
        return 4 * (blocks * blocks_trained + embeddings * embeddings_trained)

    @property
    def unsharded_gradients(self) -> float:
        return self._gradient_bytes(self._blocks, self._embeddings)

    @property
    def gradients(self) -> float:
        return self._gradient_bytes(*self._shards)

    @property
    def optimizer_state(self) -> float:
        return self.snapshot - self._weight_bytes(*self._shards)

    @property
    def state(self) -> float:
        """This rank's weights, gradients and optimizer state, and its share of any teacher."""
        return self.snapshot + self.gradients + self.teacher.shard

    @property
    def static(self) -> float:
        """The memory that stays allocated on the device for the whole run."""
        state_on_device = self.cpu or not self.dims.offload
        return RUNTIME["cpu" if self.cpu else "gpu"] + (self.state if state_on_device else 0)

    @property
    def _gathered_itemsize(self) -> int:
        frozen_in_16_bits = self.arch.frozen_dtype != "fp32"
        return 2 if frozen_in_16_bits or gathered_dtype(self.arch, self.precision) else 4

    @property
    def _root(self) -> float:
        """The parameters of FSDP's root unit, which are whole and fp32 throughout a step."""
        return self._embeddings if self.arch.head.tied or self.arch.hf_model else 0

    @property
    def unsharded_weights(self) -> float:
        """The bytes that FSDP all-gathers for one pass through this rank's part of the model."""
        units = self._blocks + self._embeddings - self._root
        return self._gathered_itemsize * units + 4 * self._root

    def sync_buffers(self, step: Step) -> float:
        """Return the memory of DDP's buckets, or of FSDP's unsharded weights and gradients."""
        if self.dims.uses_ddp:
            return self.gradients
        if not self.dims.uses_fsdp:
            return 0
        itemsize, block = self._gathered_itemsize, self._blocks / self.local_layers
        blocks_trained, embeddings_trained = trainable_fractions(self.arch)
        # A block runs while the next one is all-gathered into a buffer. Its gradients are copied
        # into another buffer, while the last block's are still reduce-scattered.
        weights = itemsize * 3 * block + 4 * self._root
        if step.keep_gathered:
            weights = itemsize * block + self.unsharded_weights
        gradients = (itemsize + 4) * block * blocks_trained
        if not step.defer_reduce:
            return weights + gradients + 4 * self._root * embeddings_trained
        # The sharded gradients appear only as the unsharded ones are freed.
        on_device = self.cpu or not self.dims.offload
        return weights + gradients + self.unsharded_gradients - (self.gradients if on_device else 0)

    def _in_flight(self, step: Step) -> float:
        """Return how many micro-batches' activations this rank's layers hold at once."""
        pp, chunks = self.dims.pp, self.dims.pp_chunks
        if chunks == 1:
            return pp
        # PyTorch's interleaved schedule runs this many stages before the first backward pass.
        per_round = step.micro_batches // max(1, step.micro_batches // pp)
        return min(step.micro_batches, ((chunks - 1) * per_round + 2 * pp - 1) / chunks)

    def weight_copies(self, step: Step) -> float:
        """Return the memory of autocast's copies of the weights, which the backward pass needs."""
        gathered_in_bf16 = self.dims.uses_fsdp and self._gathered_itemsize == 2
        frozen_in_16_bits = self.arch.frozen_dtype != "fp32"
        if self.precision == "fp32" or step.recompute or gathered_in_bf16 or frozen_in_16_bits:
            return 0
        return 2 * (self._blocks - self._experts) * self._in_flight(step)

    def _loss_buffers(self, step: Step) -> float:
        """The head's gradient and a chunk of logits. `activations` has those of a split head."""
        head = 4 * self.arch.output_vocab_size * (self.arch.head_input_size or 0) / self.dims.tp
        chunk = 12 * CHUNK_LOGITS["cpu" if self.cpu else "accelerator"]
        if self.teacher_arch and not self.native:  # both models' probabilities
            chunk *= 3
        classes = self.arch.output_vocab_size
        if self.cpu or self.dims.tp > 1 or self.arch.hf_model or not classes:
            return 2 * head + chunk
        rows = gpu_matmul_rows(classes, self.itemsize, self.device_memory)
        logits = self.itemsize * classes * min(rows, step.tokens / self.dims.cp)
        # Compiled code writes the logits' gradient beside them.
        return 2 * head + logits + (max(logits, chunk) if self.compiled else chunk)

    def _pipeline_buffers(self, step: Step) -> float:
        """Return the memory in which stages receive states and gradients, for every micro-batch."""
        dims = self.dims
        if dims.pp == 1:
            return 0
        buffers = 2 * dims.pp_chunks - (1 if dims.pp == 2 else 0)  # the ends have one neighbour
        states = 4 * step.tokens * self.arch.hidden_size / dims.sequence_shards
        return buffers * step.micro_batches * states

    def forward_buffers(self, step: Step) -> float:
        """Return the memory that the passes need beside their activations."""
        for_ranks = self.sync_buffers(step) + self._pipeline_buffers(step) + self.teacher.gathered
        return self._loss_buffers(step) + self.weight_copies(step) + for_ranks

    @property
    def queries_and_keys(self) -> float:
        """The features of a token's queries and keys on this rank, which may repeat key heads."""
        attention, shards = self.arch.attention, self.dims.sequence_shards
        kv_heads = math.lcm(attention.num_kv_heads, shards)
        return (attention.num_heads + kv_heads) * attention.head_dim / shards

    def block_activations(self, cross_attention: bool = False) -> float:
        """Return the bytes that one block saves for the backward pass, for each token.

        The tests check that this is within 15% of a trace of the block.
        """
        arch, dims, itemsize = self.arch, self.dims, self.itemsize
        attentions = 2 if cross_attention else 1
        attention = 2 * self.queries_and_keys * itemsize  # with the values and the output
        fused = self.compiled or self.native  # which recomputes the gate's activation
        ffn = ((3 if fused else 4) if arch.ffn.gated else 2) * arch.ffn.intermediate_size * itemsize
        norms = 4 * (attentions + 1)  # each saves the residual stream, which is fp32
        head_norms = itemsize if fused else 4 + (itemsize if arch.attention.qk_norm_weight else 0)
        if arch.hf_model:  # the norms of `transformers` save their outputs too
            norms *= 2
        elif self.compiled and arch.norm.position == "pre":  # only each branch's output is saved
            norms = 4 + attentions * itemsize
        elif self.cpu and not fused and arch.norm.kind == "plain_rms" and itemsize == 4:
            norms = head_norms = 0  # these save their outputs, which the next layer saves anyway
        if arch.attention.qk_norm:
            attention += self.queries_and_keys * head_norms
        inputs, ffn_inputs = attentions, 1  # of the linear layers
        if dims.tp > 1:  # they are all-gathered once for a module, and saved whole
            inputs, ffn_inputs = attentions * dims.tp, dims.tp
        elif self.precision != "fp32" and not self.compiled:  # autocast makes a copy for each
            inputs, ffn_inputs = 3 * attentions, 2 if arch.ffn.gated else 1
        ffn += ffn_inputs * itemsize * arch.hidden_size
        sparse = len(arch.sparse_layers) / arch.layers
        mean_ffn = (1 - sparse) * ffn + sparse * self._expert_activations
        masks = attentions + 1 if arch.dropout else 0
        others = mean_ffn + (norms + inputs * itemsize + masks) * arch.hidden_size
        if dims.cp > 1:  # attention's output is saved again after its all-to-all
            others += self._query_size * itemsize
        return attentions * attention + others / dims.sequence_shards

    @property
    def _expert_activations(self) -> float:
        """The bytes that a mixture of experts saves for a token, with those of its router."""
        moe, hidden = self.arch.moe, self.arch.hidden_size
        fused = self.native or (self.compiled and not self.dims.has_expert_mesh)
        each = (3 if fused else 4) * moe.intermediate_size + 2 * hidden  # with inputs and outputs
        return moe.top_k * each * self.itemsize + 4 * hidden + 8 * moe.num_experts

    @property
    def _query_size(self) -> int:
        return self.arch.attention.num_heads * self.arch.attention.head_dim

    def kept_activations(self, recompute: Recompute, cross_attention: bool = False) -> float:
        """Return the bytes that a block holds between the two passes, for each token."""
        arch, dims = self.arch, self.dims
        if not recompute:
            return self.block_activations(cross_attention)
        features = 0
        if recompute == "selective":
            features = kept_matmul_outputs(arch) + self._query_size  # with attention's output
            if arch.moe.num_experts:  # with the fp32 input of the experts' own checkpoint
                features += 4 * arch.hidden_size // self.itemsize
            elif cross_attention:
                features = 2 * features - arch.hidden_size
            if self.compiled and arch.norm.position == "pre":  # nothing reads the last output
                features -= arch.hidden_size
            if self.compiled and dims.cp > 1:
                features += self._query_size
        return (4 * arch.hidden_size + features * self.itemsize) / dims.sequence_shards

    def activations(self, step: Step) -> float:
        """Return the bytes that the micro-batches in flight save for the backward pass."""
        arch, dims = self.arch, self.dims
        if arch.second:  # count a dual encoder as if every token went through the larger tower
            towers = (replace(self, arch=x) for x in (arch.with_settings(second=None), arch.second))
            return max(x.activations(step) for x in towers)
        kept = max(  # a token goes through the encoder or through the decoder
            arch.layers * self.kept_activations(step.recompute),
            arch.decoder_layers * self.kept_activations(step.recompute, cross_attention=True),
        )
        working = self.block_activations()  # the block in its backward pass has gradients too
        if arch.hf_model:  # it has whole logits
            working += 16 * arch.output_vocab_size
        elif dims.tp > 1:  # a rank's logits, and their gradient
            logits = 2 * self.itemsize * arch.output_vocab_size / dims.tp
            working = max(working, (logits + 8 * arch.hidden_size) / dims.cp)
        per_token = working + kept * self.stage_fraction * self._in_flight(step)
        # A teacher runs before the model does, and leaves only its outputs.
        total = step.tokens * per_token + self.teacher.outputs(step.tokens)
        return max(total, self.teacher.working(step.tokens)) * (HEAP_OVERHEAD if self.cpu else 1)

    def beyond_proxy(self, step: Step) -> float:
        """Return how much more memory a step's passes need than those of training/proxy_model.py.

        The proxy splits each sequence as context parallelism does, and has no pipeline.
        """
        proxy = replace(self, dims=ParallelDims(cp=self.dims.sequence_shards), teacher_arch=None)
        in_proxy = proxy.activations(step) + proxy._loss_buffers(step)
        if self.arch.hf_model:  # whose proxy has fp32 weights
            in_proxy += proxy.weight_copies(step)
        return self.activations(step) + self.forward_buffers(step) - in_proxy

    @property
    def optimizer_buffers(self) -> float:
        """The memory to reduce-scatter the embeddings or to run Muon, after the backward pass."""
        largest = self.arch.hidden_size * self.arch.ffn.intermediate_size
        moe = self.arch.moe
        if moe.num_experts % (self.dims.expert_shard * self.dims.ep):  # one rank assembles them
            largest = self.arch.hidden_size * moe.intermediate_size * moe.num_experts // 3
        share = self._blocks / (self.dims.dp * self.dims.cp)
        stack = max(largest, min(MAX_STACK_ELEMENTS, share / 3))
        reduce_scatter = 0.0
        if self.dims.uses_fsdp:  # the root's weights and gradients, or one untied matrix's
            reduce_scatter = 12 * self._root or 4 * self._embeddings
        return max(reduce_scatter, 20 * stack if self.optimizer == "muon" else 0)

    def needed(self, step: Step) -> float:
        """Return an upper estimate of the peak memory, as if no gradient reused an activation's."""
        return self.static + self.forward_buffers(step) + self.activations(step)

    def peak(self, step: Step, background: bool = False) -> dict[str, float]:
        """Return the components of the peak memory, under the names that `plan --json` prints."""
        activations = self.activations(step)
        runtime = RUNTIME["cpu" if self.cpu else "gpu"]
        teacher = self.teacher.shard if self.static > runtime else 0
        resident = self.static - runtime - teacher
        # Without gradient accumulation, gradients reuse the memory of freed activations. On a CPU,
        # FSDP's gradients are not on the heap, so they cannot.
        reuses = resident and step.micro_batches == 1 and not (self.cpu and self.dims.uses_fsdp)
        reused = min(self.gradients, activations) if reuses else 0
        return {
            "weights_and_optimizer": resident - reused,
            **({"teacher": teacher} if self.teacher_arch else {}),
            "activations": activations,
            "buffers": max(
                self.forward_buffers(step), self.optimizer_buffers + reused - activations
            ),
            "copy_for_saving": self.snapshot if background and self.cpu else 0,
            "runtime": runtime,
        }


def estimate_footprint(
    config: Config,
    arch: Architecture,
    hardware: Hardware,
    dims: ParallelDims,
    teacher: Architecture | None = None,
) -> Footprint:
    return Footprint(
        arch,
        dims,
        config.optim.name,
        hardware.precision,
        cpu=hardware.device.type == "cpu",
        compiled=config.train.compile is True,
        native=hardware.native and not arch.hf_model,
        device_memory=hardware.memory,
        teacher_arch=teacher,
    )


def adamw_state_bytes(arch: Architecture, teacher: Architecture | None = None) -> float:
    """Return the bytes of the whole model's weights, gradients and AdamW moments, and a teacher.

    That is 16 per trained parameter and 2 or 4 per frozen one. The model's size and its sharding go
    by this figure, so that they do not depend on the optimizer.
    """
    return Footprint(arch, ParallelDims(), "adamw", "bf16", cpu=False, teacher_arch=teacher).state
